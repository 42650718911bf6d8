"""From `env.id`, or an object, to worlds that the trainer can run."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import VectorEnv

from jaxrl.config.load import NOT_SAVED, ConfigSource, load_config
from jaxrl.config.references import resolve
from jaxrl.config.schema import Config
from jaxrl.config.unity import UNITY
from jaxrl.config.validate import mistake_at
from jaxrl.envs.builtin.ecosystem import Ecosystem
from jaxrl.envs.builtin.team_arena import arena
from jaxrl.envs.builtin.walk import Walk
from jaxrl.envs.host import gymnasium, pettingzoo
from jaxrl.envs.host.factory import open_host_worlds
from jaxrl.envs.host.recipe import adapter_for
from jaxrl.envs.jax import gymnax, jaxmarl
from jaxrl.envs.jax.worlds import JaxWorlds
from jaxrl.envs.naming import Spaces
from jaxrl.envs.worlds import Worlds
from jaxrl.errors import ConfigError, ContractError, import_extra, suggest, users_code
from jaxrl.slots.contract import SlotEnv

BUILT_IN: dict[str, Callable[..., SlotEnv]] = {"arena": arena, "ecosystem": Ecosystem, "walk": Walk}
LIBRARIES = {
    "jaxmarl": jaxmarl.factory,
    "gymnax": gymnax.factory,
    "gymnasium": gymnasium.factory,
    "pettingzoo": pettingzoo.factory,
}
OBJECT = "object"  # stands in a saved config for an environment that was passed from Python
_JAXMARL = ("jaxmarl.environments.multi_agent_env", "MultiAgentEnv")
_GYMNAX = ("gymnax.environments.environment", "Environment")


def config_and_env(source: ConfigSource, env: Any, overrides: Mapping[str, Any]) -> tuple[Config, Any]:
    """Sort out the `env=` of the Python API: an id and a section are config, and anything else is an object."""
    if env is None:
        return load_config(source, overrides), None
    if isinstance(env, str | Mapping):
        return load_config(source, {"env": env, **overrides}), None
    name = getattr(env, "__name__", type(env).__name__)
    return load_config(source, {**overrides, "env.id": f"{OBJECT}:{name}"}), env


@contextmanager
def open_worlds(
    config: Config, env: Any = None, known: Mapping[str, Spaces] | None = None, rendered: bool = False
) -> Iterator[Worlds]:
    """The worlds that `config` names, or else those of `env`: an environment, or a factory of one.

    `known` holds the groups of a stored run. A host world keeps their names, even for those that appear late.
    `rendered` asks a Python environment for pictures, if its factory takes a `render_mode`.
    """
    if env is None and config.env.id.startswith(UNITY):
        unity = import_extra("jaxrl.envs.unity.factory", "grpcio protobuf onnx onnxruntime")
        with closing(unity.open_scenes(config, known or {})) as scenes:
            yield scenes
        return
    try:
        given = _find(config.env.id) if env is None else env
    except ConfigError as error:
        raise mistake_at(config, ("env", "id"), str(error)) from None
    made, factory = given, None
    if callable(given):
        from_file = env is None and ".py:" in config.env.id
        made, factory = _call(given, config), _InFile(config.env.id, given) if from_file else given
        if rendered and _is_python(made):
            made, config = _rendering(made, given, config)
    if isinstance(made, VectorEnv) or _is_python(made):
        with closing(open_host_worlds(made, factory, config, known or {})) as worlds:
            yield worlds
    else:
        with users_code():  # an adapter looks at a first reset
            slot_env = _as_slot_env(made, config)
        yield JaxWorlds(slot_env, config)


@dataclass
class _InFile:
    """A factory from a file, which no worker could import by name. It travels as its reference instead."""

    reference: str
    factory: Callable[..., Any]

    def __call__(self, **kwargs: Any) -> Any:
        return self.factory(**kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve, (self.reference,)


def _rendering(made: Any, factory: Callable[..., Any], config: Config) -> tuple[Any, Config]:
    drawing = config.with_env(kwargs=config.env.kwargs | {"render_mode": "rgb_array"})
    try:
        remade = _call(factory, drawing)
    except ConfigError:  # it takes no such argument, and may draw all the same
        return made, config
    with users_code():
        getattr(made, "close", lambda: None)()
    return remade, drawing


def _is_python(env: Any) -> bool:
    """JaxMARL's and gymnax's have the same methods as PettingZoo's."""
    is_jax = isinstance(env, SlotEnv) or _is_instance(env, *_JAXMARL) or _is_instance(env, *_GYMNAX)
    return adapter_for(env) is not None and not is_jax


def _as_slot_env(env: Any, config: Config) -> SlotEnv:
    if isinstance(env, SlotEnv):
        return env
    if _is_instance(env, *_JAXMARL):
        return jaxmarl.adapt(env, config)
    pair = env if isinstance(env, tuple) and len(env) == 2 else (env, None)  # gymnax.make gives (env, params)
    if _is_instance(pair[0], *_GYMNAX):
        return gymnax.GymnaxWorld(*pair)
    raise ContractError(
        f"{config.env.id} gave a {type(env).__name__}, which is not a jaxrl.SlotEnv, nor a Gymnasium, PettingZoo, "
        "JaxMARL or gymnax environment."
    )


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the library: if it is not loaded, nothing is an instance of its classes."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _find(env_id: str) -> Any:
    kind, _, name = env_id.partition(":")
    if env_id.lower() in BUILT_IN:
        return BUILT_IN[env_id.lower()]
    if kind in LIBRARIES:
        return LIBRARIES[kind](name)
    if kind == OBJECT:
        raise ConfigError(f"the world was the Python object {name}. Pass it again, as env=, from Python.")
    if env_id.endswith(".py"):
        raise ConfigError(f"env.id needs the factory's name too, as in {env_id}:make")
    if not name:
        options = [*BUILT_IN, *(f"{library}:{env_id}" for library in LIBRARIES), "unity:PATH", "FILE.py:factory"]
        advice = suggest(env_id, BUILT_IN)
        advice = advice if advice.endswith("?") else f"Choose from: {', '.join(options)}."
        raise ConfigError(f"there is no environment '{env_id}'. {advice}")
    return resolve(env_id, [*LIBRARIES, "unity"])


def _call(factory: Callable[..., Any], config: Config) -> Any:
    for key, value in config.env.kwargs.items():
        if NOT_SAVED in repr(value):
            raise ConfigError(
                f"env.kwargs.{key} held a Python object, which a run cannot save. Pass it again, from Python."
            )
    _check_kwargs(factory, config)
    try:
        with users_code():
            return factory(**config.env.kwargs)
    except TypeError as error:
        # Where constructors hand **kwargs on to each other, only calling them shows what they take.
        for key in config.env.kwargs:
            if f"unexpected keyword argument '{key}'" in str(error):
                raise mistake_at(config, ("env", "kwargs", key), f"{config.env.id} takes no '{key}'.") from None
        raise


def _check_kwargs(factory: Callable[..., Any], config: Config) -> None:
    try:
        signature = inspect.signature(factory)
    except ValueError:  # written in C
        return
    parameters = signature.parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in config.env.kwargs:
            if key not in parameters:
                advice = suggest(key, parameters) if parameters else "It takes none."
                raise mistake_at(config, ("env", "kwargs", key), f"{config.env.id} takes no '{key}'. {advice}")
    try:
        signature.bind(**config.env.kwargs)
    except TypeError as error:
        raise ConfigError(f"env.kwargs does not fit {config.env.id}: {error}.") from None
