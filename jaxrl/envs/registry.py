"""From `env.id`, or an object, to an environment that the trainer can run."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl.config.load import Source, load_config
from jaxrl.config.schema import Config
from jaxrl.config.validate import mistake_at
from jaxrl.envs import gymnax, jaxmarl
from jaxrl.envs.arena import Arena
from jaxrl.envs.walk import Walk
from jaxrl.errors import ConfigError, ContractError, suggest, users_code
from jaxrl.slots.contract import SlotEnv

BUILT_IN: dict[str, Callable[..., SlotEnv]] = {"arena": Arena, "walk": Walk}
LIBRARIES = {"jaxmarl": jaxmarl.factory, "gymnax": gymnax.factory}
OBJECT = "object"  # stands in a saved config for an environment that was passed from Python


def config_and_env(source: Source, env: Any, overrides: Mapping[str, Any]) -> tuple[Config, Any]:
    """Sort out the `env=` of the Python API: an id and a section are config, and anything else is an object."""
    if env is None:
        return load_config(source, overrides), None
    if isinstance(env, str | Mapping):
        return load_config(source, {"env": env, **overrides}), None
    name = getattr(env, "__name__", type(env).__name__)
    return load_config(source, {**overrides, "env.id": f"{OBJECT}:{name}"}), env


def make_env(config: Config, env: Any = None) -> SlotEnv:
    """The environment that `config` names, or else `env`: an environment, or a factory of one."""
    if env is None:
        try:
            env = _find_factory(config.env.id)
        except ConfigError as error:
            raise mistake_at(config, ("env", "id"), str(error)) from None
    if callable(env):
        _check_kwargs(env, config)
        with users_code():
            env = env(**config.env.kwargs)
    return _adapt(env, config)


def _adapt(env: Any, config: Config) -> SlotEnv:
    if isinstance(env, SlotEnv):
        return env
    if _is_instance(env, "jaxmarl.environments.multi_agent_env", "MultiAgentEnv"):
        return jaxmarl.adapt(env, config)
    pair = env if isinstance(env, tuple) and len(env) == 2 else (env, None)  # gymnax.make gives (env, params)
    if _is_instance(pair[0], "gymnax.environments.environment", "Environment"):
        return gymnax.GymnaxWorld(*pair)
    raise ContractError(
        f"{config.env.id} gave a {type(env).__name__}, which is not a jaxrl.SlotEnv, or a JaxMARL or gymnax "
        "environment."
    )


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the library: if it is not loaded, nothing is an instance of its classes."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _find_factory(env_id: str) -> Any:
    kind, _, name = env_id.partition(":")
    if env_id in BUILT_IN:
        return BUILT_IN[env_id]
    if kind in LIBRARIES:
        return LIBRARIES[kind](name)
    if kind == OBJECT:
        raise ConfigError(f"the world was the Python object {name}. Pass it again, as env=, from Python.")
    if env_id.endswith(".py"):
        raise ConfigError(f"env.id needs the factory's name too, as in {env_id}:make")
    if not name:
        options = [*BUILT_IN, *(f"{library}:NAME" for library in LIBRARIES), "FILE.py:factory"]
        raise ConfigError(f"there is no environment '{env_id}'. {suggest(env_id, options)}")
    where, _, name = env_id.rpartition(":")
    module = _import_file(Path(where)) if where.endswith(".py") else _import_module(where)
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise ConfigError(f"{where} has no '{name}'. {suggest(name, own)}")
    return getattr(module, name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        beside = [str(file) for file in path.parent.glob("*.py")]
        raise ConfigError(f"there is no file {path}. {suggest(path, beside) if beside else ''}".strip())
    path = path.resolve()
    # Not the file's own name: a game called random.py must not replace that module.
    name = f"_jaxrl_env_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _make_importable(path.parent)
    with users_code():
        spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    _make_importable(Path.cwd())
    try:
        with users_code():
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and something that it imports is not
        raise ConfigError(f"there is no module or kind of environment '{name}'. {suggest(name, LIBRARIES)}") from None


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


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
