"""The final config: the requested one, plus the keys that follow the world and the device.

The rules fill in only keys that are unset, and a run's `config.yaml` sets every key. So resolving that file changes
nothing, and a run that is opened from it equals the run that wrote it.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jaxrl.config.origins import keys_from, revised
from jaxrl.config.schema import Config
from jaxrl.envs.registry import open_worlds
from jaxrl.envs.worlds import Worlds
from jaxrl.errors import ConfigError
from jaxrl.launch import rules
from jaxrl.launch.request import DRAWN
from jaxrl.metrics.display import say
from jaxrl.runtime import cluster
from jaxrl.slots.spec import Spaces

_DEVICE, _WORLD, _SCENE = "Chosen for this device", "Chosen for this world and budget", "Chosen for this scene"


@contextmanager
def resolve(
    config: Config, env: object = None, known: Mapping[str, Spaces] | None = None, run_dir: Path | None = None
) -> Iterator[tuple[Config, Worlds]]:
    """Open the worlds, and yield the final config together with them. They follow it, and have not started yet.

    The arguments are those of `open_worlds`.
    """
    if config.env.num_envs < (processes := cluster.process_count()):
        raise ConfigError(f"env.num_envs counts the worlds of all {processes} processes, so it must be at least that.")
    with ExitStack() as stack:
        with cluster.propagate_errors():
            worlds = stack.enter_context(open_worlds(_share_of(config), env, known, run_dir=run_dir))
        spaces = {
            f"{field} of '{name}'": repr(getattr(group, field))
            for name, group in worlds.spec.groups.items()
            for field in ("observation_space", "action_space", "world_state_size")
        }
        cluster.check_equal("spaces", {"the groups": list(worlds.spec.groups)} | spaces)
        config = apply_rules(config, rules.WorldProbe(worlds, config))
        # Each process steps its share of Python worlds. JAX worlds are sharded later, over all the devices.
        worlds.configure(_share_of(config) if worlds.is_python else config)
        yield config, worlds


def apply_rules(config: Config, probe: rules.WorldProbe) -> Config:
    config = revised(config, rules.with_sizes(config, probe), _DEVICE)
    config = revised(config, rules.with_world_keys(config, probe), _WORLD)
    config = revised(config, rules.with_overlap(config, probe.worlds), _WORLD)
    config = revised(config, rules.with_precision(config), _DEVICE)
    return revised(config, probe.worlds.choose_keys(config), _SCENE)


def say_choices(config: Config) -> None:
    for origin in (DRAWN, _DEVICE, _WORLD, _SCENE):
        if chosen := [f"{key}={value}" for key, value in keys_from(config, origin).items() if value is not None]:
            say(f"{origin}: {' '.join(chosen)}")


def _share_of(config: Config) -> Config:
    return config.with_keys({"env.num_envs": cluster.share_of(config.env.num_envs)})
