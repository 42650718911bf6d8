"""From one Python environment to all the worlds of a run."""

from collections.abc import Mapping
from typing import Any

from gymnasium.vector import VectorEnv

from jaxrl.config.schema import Config
from jaxrl.envs.declared import check_group_names
from jaxrl.envs.host.gymnasium import VectorSource
from jaxrl.envs.host.layout import first_spec
from jaxrl.envs.host.recipe import Recipe, adapter_for, copier
from jaxrl.envs.host.source import Source
from jaxrl.envs.host.worlds import HostWorlds, LocalWorlds, PooledWorlds
from jaxrl.envs.naming import Spaces
from jaxrl.errors import ConfigError, users_code, warn
from jaxrl.slots.spec import WorldSpec


def open_host_worlds(env: Any, factory: Any, config: Config, known: Mapping[str, Spaces]) -> HostWorlds:
    """`factory` made `env`, or is None if the user did. No world is built until `start`."""
    count, workers = config.env.num_envs, config.env.workers
    if isinstance(env, VectorEnv):
        if workers:
            raise ConfigError("A vectorised environment runs its own worlds. Set env.workers=0, or give a single one.")
        if config.env.params:
            raise ConfigError(
                "A vectorised environment resets itself, so it cannot take env.params. Give a single one."
            )
        source: Source = VectorSource(env)
        return LocalWorlds(_probe(source, config, known), env.num_envs, Recipe(factory, config), source)
    adapter = adapter_for(env)
    assert adapter is not None
    source = Source([adapter(env)])
    if factory is None and count == 1 and not workers:
        return LocalWorlds(_probe(source, config, known), 1, Recipe(None, config), source)
    recipe = Recipe(factory or copier(env), config)  # copied before the probe disturbs it
    spec = _probe(source, config, known)
    if factory is not None:
        with users_code():
            source.close()
    return PooledWorlds(spec, count, recipe) if workers else LocalWorlds(spec, count, recipe)


def _probe(source: Source, config: Config, known: Mapping[str, Spaces]) -> WorldSpec:
    with users_code():
        spec = first_spec(source.worlds[0], config, known)
    awaited = [name for name, group in config.groups.items() if group.agents and name not in spec.groups]
    check_group_names(config, [*spec.groups, *awaited])
    for name in awaited:  # its first agent may come later, or the pattern may be misspelt
        warn(f"No agent so far matches groups.{name}.agents: {', '.join(config.groups[name].agents)}", set())
    return spec
