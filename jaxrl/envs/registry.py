"""From `env.id`, or an object, to worlds that the trainer can run."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import Env
from gymnasium.vector import VectorEnv

from jaxrl.config.load import ConfigSource, load_config, to_data
from jaxrl.config.references import NOT_SAVED
from jaxrl.config.schema import Config
from jaxrl.config.validate import error_at
from jaxrl.config.values import flatten
from jaxrl.envs.adapters.making import PYTHON_LIBRARIES, Maker, find_factory
from jaxrl.envs.adapters.recognition import is_python, signature_of
from jaxrl.envs.adapters.running_statistics import refuse_statistics_in_attributes
from jaxrl.envs.adapters.vector import is_vector
from jaxrl.envs.adapters.world import close_env
from jaxrl.envs.builtin.arena import arena
from jaxrl.envs.builtin.ecosystem import Ecosystem
from jaxrl.envs.builtin.walk import Walk
from jaxrl.envs.host.copies import copier
from jaxrl.envs.host.guest import GuestBatch
from jaxrl.envs.host.recipe import locating_keys
from jaxrl.envs.host.worlds import HostWorlds, open_host_worlds
from jaxrl.envs.jax import jaxmarl, pgx, single_agent
from jaxrl.envs.jax.foreign import refuse_statistics_in_state, wrapper_layers
from jaxrl.envs.jax.worlds import JaxWorlds
from jaxrl.envs.worlds import Worlds
from jaxrl.errors import (
    ConfigError,
    ContractError,
    EnvKeyError,
    JaxrlError,
    import_extra,
    is_from_users_code,
    suggest,
    users_code,
)
from jaxrl.runtime.global_rng import restoring_globals
from jaxrl.slots.contract import SlotEnv
from jaxrl.slots.spec import Spaces

BUILT_IN: dict[str, Callable[..., SlotEnv]] = {"arena": arena, "ecosystem": Ecosystem, "walk": Walk}
_JAX_LIBRARIES = {
    "jaxmarl": jaxmarl.factory,
    "gymnax": single_agent.gymnax_factory,
    "craftax": single_agent.craftax_factory,
    "pgx": pgx.factory,
    "jumanji": single_agent.jumanji_factory,
    "brax": single_agent.brax_factory,
}
LIBRARIES = _JAX_LIBRARIES | PYTHON_LIBRARIES
OBJECT = "object"  # the id, in a saved config, of an environment that was passed from Python
NO_WORLD = "none"  # the id of a run that was cloned from logs alone
_PLAIN = (str, int, float, list, PathLike, type(None))  # left to the config's validation
_OWN_INTERPRETER = (
    "If the simulator needs other releases of NumPy, Gymnasium or Python than jaxrl, install it in an environment of "
    "its own, and add env.python=sim-venv/bin/python."
)
_BATCHES = "runs a batch of worlds, which jaxrl does by itself (env.num_envs)"
_CONVERTS = "converts to another API"
_UNSUPPORTED_WRAPPERS = {
    **dict.fromkeys(("VmapWrapper", "VmapAutoResetWrapper", "DomainRandomizationVmapWrapper", "VecEnv"), _BATCHES),
    **dict.fromkeys(("BatchEnvWrapper", "OptimisticResetVecEnvWrapper", "CTRolloutManager"), _BATCHES),
    **dict.fromkeys(("GymnaxToDmEnvWrapper", "GymnaxToEvoJaxTask", "GymnaxToBraxWrapper"), _CONVERTS),
    **dict.fromkeys(("GymnaxToJaxMARL", "JumanjiToDMEnvWrapper"), _CONVERTS),
}


def config_and_env(source: ConfigSource, env: object, overrides: Mapping[str, object]) -> tuple[Config, object]:
    """Load the config, and return it with the environment object, if any. An id or a dict in `env` is config."""
    if isinstance(source, Config) and not overrides:
        return source, env
    if isinstance(env, str | Mapping):
        env, overrides = None, {"env": env, **overrides}
    (source, in_source), (overrides, in_overrides) = _extract_object(source), _extract_object(overrides)
    if env is not None:
        config = load_config(source, {**overrides, "env.id": _name_of(env)})
    else:
        config = load_config(source, overrides)
        objects = (found for found in (in_overrides, in_source) if found is not None)
        env = next((found for found in objects if _name_of(found) == config.env.id), None)
    if env is not None and not callable(env) and config._is_stored:  # it replaces the run's factory and its arguments
        are_given = any(key.startswith("env.kwargs.") for key in flatten(config._overrides))
        config = config.with_keys({"env.kwargs": config.env.kwargs if are_given else {}})
    return config, env


def _extract_object(data: Any) -> tuple[Any, object]:
    """If `env.id` in `data` is an object, replace it with its name. Returns the new data, and the object or None."""
    for key in ("env.id", "env", "id") if isinstance(data, Mapping) else ():
        if isinstance(value := data.get(key), Mapping):
            value, found = _extract_object(value)
        else:
            value, found = (value, None) if isinstance(value, _PLAIN) else (_name_of(value), value)
        if found is not None:
            return {**data, key: value}, found
    return data, None


def _name_of(env: object) -> str:
    return f"{OBJECT}:{getattr(env, '__name__', type(env).__name__)}"


@contextmanager
def open_worlds(
    config: Config,
    env: object = None,
    known: Mapping[str, Spaces] | None = None,
    rendered: bool = False,
    run_dir: Path | None = None,
) -> Iterator[Worlds]:
    """The worlds that `config` names, or else those of `env`: an environment, or a factory of one.

    `known` holds the groups of a stored run. A host world keeps their names, even for those that appear late.
    `rendered` asks a Python environment for pictures, if its factory takes a `render_mode`. Unity builds write their
    logs into `run_dir`.
    """
    with restoring_globals():
        if env is None and config.is_unity:
            unity = import_extra("jaxrl.envs.unity.worlds", "grpcio protobuf onnx onnxruntime")
            worlds = unity.open_scenes(config, known or {}, run_dir)
        else:
            with locating_keys(config), _suggesting_own_interpreter(config):
                worlds = _open_environment(config, env, known or {}, rendered)
        with closing(worlds):
            yield worlds


def _open_environment(config: Config, env: object, known: Mapping[str, Spaces], rendered: bool) -> Worlds:
    make, ready_made = _maker(config, env)
    if python := config.env.python:
        return open_host_worlds(GuestBatch(python, "probe", make, rendered), make, config, False, known)
    made = make()
    outermost = made[0] if isinstance(made, tuple) else made  # gymnax.make gives (env, params)
    worlds: JaxWorlds | HostWorlds
    if kind := jax_kind(made):
        with users_code():  # an adapter traces a first reset
            slot_env = kind.adapt(config)
        worlds = JaxWorlds(slot_env, config, kind.name)
        refuse_statistics_in_state(outermost, worlds.state_types)
    elif is_python(made):
        refuse_statistics_in_attributes(made)
        if rendered and ready_made is None:
            made, make = make.for_rendering(made)
        if ready_made is not None and not is_vector(made) and (config.env.num_envs > 1 or config.env.workers):
            make = replace(make, factory=copier(ready_made))  # before the probe changes it
        worlds = open_host_worlds(make.probe(made), make, config, ready_made is not None, known)
    else:
        raise ContractError(
            f"{config.env.id} gave a {type(made).__name__}, which is not a jaxrl.SlotEnv, nor an environment of "
            "Gymnasium, PettingZoo, RLlib, gym, JaxMARL, gymnax, Craftax, pgx, Jumanji or Brax."
        )
    worlds.package = type(getattr(outermost, "unwrapped", outermost)).__module__.partition(".")[0]
    return worlds


def is_jax_world(config: Config, env: object) -> bool:
    if config.env.python or (env is None and config.is_unity):
        return False
    with restoring_globals(), locating_keys(config), _suggesting_own_interpreter(config):
        make, ready_made = _maker(config, env)
        if jax_kind(made := make()):
            return True
        if ready_made is None:
            close_env(made)
    return False


@contextmanager
def _suggesting_own_interpreter(config: Config) -> Iterator[None]:
    """For a simulator that is missing, or fails on this NumPy or Gymnasium as it is imported or built."""
    try:
        yield
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        is_clash = isinstance(error, ImportError) or re.search(r"(?i)numpy|np\.|gym", str(error))
        if is_clash and is_from_users_code(error) and not isinstance(error, JaxrlError) and not config.env.python:
            error.add_note(_OWN_INTERPRETER)
        raise


def _maker(config: Config, env: object) -> tuple[Maker, object]:
    """Returns the maker, and the environment itself if it was given ready-made."""
    settings = config.env
    make = Maker(
        settings.id, settings.kwargs, settings.wrappers, settings.mask, config.seed, is_guest=bool(settings.python)
    )
    if settings.python:
        _check_for_guest(config, env)
        return make, None
    given = _find(settings.id) if env is None else env
    if callable(given):
        is_in_file = env is None and ".py:" in settings.id
        return (replace(make, found={settings.id: given}) if is_in_file else replace(make, factory=given)), None
    if settings.kwargs:
        message = f"{settings.id} is built already, so env.kwargs cannot be used. Pass what makes it, or drop them."
        raise error_at(config, ("env", "kwargs"), message)
    return replace(make, factory=lambda: given), given


def _check_for_guest(config: Config, env: object) -> None:
    kind, _, name = config.env.id.partition(":")
    if env is not None or not name or kind in (*_JAX_LIBRARIES, OBJECT):
        message = f"env.python is for a Python environment that env.id names, as in sim.py:make, not {config.env.id}."
        raise error_at(config, ("env", "python"), message)
    if NOT_SAVED in str(to_data([config.env.kwargs, config.env.wrappers])):
        raise ConfigError("With env.python, env.kwargs and env.wrappers can hold only numbers, text, lists and dicts.")


def _find(env_id: str) -> object:
    kind, _, name = env_id.partition(":")
    if env_id.lower() in BUILT_IN:
        return BUILT_IN[env_id.lower()]
    if env_id == NO_WORLD:
        problem = "this run was cloned from a table alone. To play in a world, clone it with env.id naming that."
    elif kind == OBJECT:
        problem = f"the world was the Python object {name}. Pass it again, as env=, from Python."
    elif env_id.endswith(".py"):
        problem = f"env.id needs the factory's name too, as in {env_id}:make"
    elif not name and kind not in LIBRARIES:
        options = [*BUILT_IN, *(f"{library}:{env_id}" for library in LIBRARIES), "unity:PATH", "FILE.py:factory"]
        advice = suggest(env_id, BUILT_IN)
        advice = advice if advice.endswith("?") else f"Choose from: {', '.join(options)}."
        problem = f"there is no environment '{env_id}'. {advice}"
    else:
        return find_factory(env_id, LIBRARIES, ["unity"])
    raise EnvKeyError(problem, ("id",))


class JaxKind(NamedTuple):
    name: str
    adapt: Callable[[Config], SlotEnv]


def jax_kind(made: Any) -> JaxKind | None:
    """The adapter that a JAX environment needs. This goes by its API, so wrappers and look-alikes count."""
    env, params = made if isinstance(made, tuple) and len(made) == 2 else (made, None)  # gymnax.make gives both
    if isinstance(made, SlotEnv):
        return JaxKind("a jaxrl.SlotEnv", lambda _: made)
    if isinstance(env, Env | VectorEnv):
        return None
    _check_wrappers(env)
    if _has(env, "init", "step", "num_players"):
        return JaxKind("a game of pgx", lambda _: pgx.PgxWorld(env))
    if not _reset_takes_key(env):
        return None
    has_spaces = callable(getattr(env, "action_space", None))
    if has_spaces and _has(env, "agents") and not _has(env, "reset_env", "default_params"):
        return JaxKind("a JaxMARL environment", lambda config: jaxmarl.adapt(env, config))
    if has_spaces:
        return JaxKind("a gymnax or Craftax environment", lambda _: single_agent.GymnaxWorld(env, params))
    if _has(env, "action_spec"):
        return JaxKind("a Jumanji environment", lambda _: single_agent.JumanjiWorld(env))
    return JaxKind("a Brax environment", lambda _: single_agent.BraxWorld(env)) if _has(env, "action_size") else None


def _check_wrappers(env: object) -> None:
    for layer in wrapper_layers(env):
        for base in type(layer).__mro__:
            if reason := _UNSUPPORTED_WRAPPERS.get(base.__name__):
                raise ContractError(f"{type(layer).__name__} {reason}. Leave it out, and pass what it wraps.")


def _has(env: object, *names: str) -> bool:
    return all(hasattr(type(env), name) or hasattr(env, name) for name in names)


def _reset_takes_key(env: Any) -> bool:
    """A Python environment's `reset` takes no argument, or a seed."""
    if not _has(env, "reset", "step"):
        return False
    first = next(iter(signature_of(env.reset).parameters.values()), None)
    if first is None or first.name == "seed":
        return False
    return _has(env, "step_env") or (first.kind <= first.POSITIONAL_OR_KEYWORD and first.default is first.empty)
