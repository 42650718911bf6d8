"""Building environments as a config describes them: the factory, `env.kwargs` and `env.wrappers`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxrl.config.references import NOT_SAVED, import_reference
from jaxrl.envs.adapters import gymnasium, pettingzoo
from jaxrl.envs.adapters.gymnasium import GymnasiumWorld, StackedBatch
from jaxrl.envs.adapters.legacy import as_gymnasium, with_current_api
from jaxrl.envs.adapters.recognition import adapter_for, is_rllib_class, signature_of
from jaxrl.envs.adapters.vector import envpool_factory, is_vector, vector_batch
from jaxrl.envs.adapters.world import World, WorldBatch, close_env
from jaxrl.errors import ConfigError, EnvKeyError, suggest, users_code
from jaxrl.runtime.global_rng import seed_globals

PYTHON_LIBRARIES = {"gymnasium": gymnasium.factory, "pettingzoo": pettingzoo.factory, "envpool": envpool_factory}
_CONFIG_ARGUMENTS = ("config", "env_config", "cfg", "env_cfg", "env_context")  # usual in RLlib's constructors


class EnvContext(dict):
    """RLlib's config dict. An environment may also read its index there, for example to choose a port."""

    worker_index = num_workers = vector_index = 0


def find_factory(
    env_id: str, libraries: Mapping[str, Callable[[str], object]] = PYTHON_LIBRARIES, other_prefixes: Iterable[str] = ()
) -> Any:
    kind, _, name = env_id.partition(":")
    try:
        return libraries[kind](name) if kind in libraries else import_reference(env_id, [*libraries, *other_prefixes])
    except ConfigError as error:
        raise EnvKeyError(str(error), ("id",)) from None


@dataclass
class Maker:
    """Builds and wraps one world's environment. The first five fields are the config's."""

    id: str
    kwargs: Mapping[str, object]
    wrappers: Sequence[Any]
    mask: str | None
    seed: int
    factory: Callable[..., object] | None = None  # or else it is found by `id`
    is_guest: bool = False  # it runs in the interpreter of `env.python`
    found: dict[Hashable, Any] = field(default_factory=dict, repr=False)  # by name, since a lookup runs its file

    def __call__(self, world: int = 0, **more: object) -> Any:
        seed_globals(self.seed, world)
        env = self._build(world, {**self.kwargs, **more})
        return with_current_api(self._wrap(env)) if self.is_guest else self._wrap(as_gymnasium(env))

    def __reduce__(self) -> tuple[type[Maker], tuple[object, ...]]:
        """Another process cannot import what a file defines by its name, so it runs the file."""
        return Maker, (self.id, self.kwargs, self.wrappers, self.mask, self.seed, self.factory, self.is_guest)

    def for_rendering(self, made: object) -> tuple[object, Maker]:
        """Replaces `made` with an environment that draws pictures, if the factory takes a `render_mode`."""
        drawing = replace(self, kwargs={**self.kwargs, "render_mode": "rgb_array"})
        try:
            remade = drawing()
        except ConfigError:  # the environment may render anyway
            return made, self
        close_env(made)
        return remade, drawing

    def probe(self, env: object) -> WorldBatch:
        """A batch of the environment that this has made, with the adapter that it needs."""
        if is_vector(env):
            return self._with_masks(vector_batch(env, self if self.id.startswith("envpool:") else None))
        return self._with_masks(_batch_of(adapter_for(env, self.seed), [env]))

    def build(self, adapter: type[World], worlds: Iterable[int]) -> WorldBatch:
        envs = [self(world) for world in worlds]
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
            raise ConfigError(f"{self.id} returns the same environment every time. Each world needs its own.")
        return self._with_masks(_batch_of(adapter, envs))

    def _with_masks(self, batch: WorldBatch) -> WorldBatch:
        for world in batch.worlds:
            world.mask_path = self.mask
        return batch

    def _build(self, world: int, kwargs: Mapping[str, object]) -> object:
        factory = self.factory or self.found.get(self.id) or self.found.setdefault(self.id, find_factory(self.id))
        if not callable(factory):
            raise EnvKeyError(f"{self.id} is built already. Name a function or class that makes it.", ("id",))
        for key, value in self.kwargs.items():
            _check_was_saved(value, f"env.kwargs.{key}")
            if self.id.startswith("envpool:") and key in ("num_envs", "batch_size", "seed"):
                raise EnvKeyError(f"a pool takes no '{key}', since it follows env.num_envs and seed.", ("kwargs", key))
        if _takes_config_dict(factory, kwargs):
            context = EnvContext(kwargs)
            context.vector_index = world
            with users_code():
                return factory(context)
        return _call(factory, self.id, (), kwargs, "kwargs")

    def _wrap(self, env: object) -> object:
        if self.wrappers and isinstance(env, tuple):  # gymnax.make gives (env, params)
            return (self._wrap(env[0]), *env[1:])
        for entry in self.wrappers:
            _check_was_saved(entry, "env.wrappers")
            ((name, kwargs),) = (entry if isinstance(entry, Mapping) else {entry: {}}).items()
            env = _call(self._wrapper(name), name, (env,), kwargs, "wrappers")
        return env

    def _wrapper(self, name: str | Callable[..., object]) -> Callable[..., object]:
        try:
            self.found[name] = self.found.get(name) or (name if callable(name) else import_reference(name))
        except ConfigError as error:
            raise EnvKeyError(f"env.wrappers: {error}", ("wrappers",)) from None
        return self.found[name]


def _batch_of(adapter: type[World], envs: list[object]) -> WorldBatch:
    with users_code():
        return (StackedBatch if adapter is GymnasiumWorld else WorldBatch)([adapter(env) for env in envs])


def _check_was_saved(value: object, key: str) -> None:
    if NOT_SAVED in repr(value):
        raise ConfigError(f"{key} held a Python object, which a run cannot save. Pass it again, from Python.")


def _takes_config_dict(factory: Callable[..., object], kwargs: Mapping[str, object]) -> bool:
    parameters = signature_of(factory).parameters
    if len(parameters) != 1:
        return False
    (only,) = parameters.values()
    # RLlib passes the dict even if it is empty. Another factory may treat its default of None differently.
    is_needed = bool(kwargs) or only.default is only.empty or is_rllib_class(inspect.unwrap(factory))
    return only.name in _CONFIG_ARGUMENTS and only.name not in kwargs and is_needed


def _call(
    function: Callable[..., object], name: object, args: tuple[object, ...], kwargs: Mapping[str, object], at: str
) -> object:
    """Call `function`, and report bad `kwargs` as config errors. `at` is their key in `env`."""
    signature = signature_of(function)
    takes = list(signature.parameters)[len(args) :]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        for key in (key for key in kwargs if key not in takes):
            advice = suggest(key, takes) if takes else "It takes none."
            raise EnvKeyError(f"{name} takes no '{key}'. {advice}", (at, key))
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ConfigError(f"env.{at} does not fit {name}: {error}.") from None
    try:
        with users_code():
            return function(*args, **kwargs)
    except TypeError as error:
        # If constructors pass **kwargs on to each other, only calling them shows what they accept.
        for key in kwargs:
            if f"unexpected keyword argument '{key}'" in str(error):
                raise EnvKeyError(f"{name} takes no '{key}'.", (at, key)) from None
        raise
