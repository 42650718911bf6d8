"""Which adapter another library's JAX environment needs. It goes by the API, so wrappers and look-alikes count."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium

from jaxrl.config.schema import Config
from jaxrl.envs.jax import jaxmarl
from jaxrl.envs.jax.brax import BraxWorld
from jaxrl.envs.jax.gymnax import GymnaxWorld
from jaxrl.envs.jax.jumanji import JumanjiWorld
from jaxrl.envs.jax.pgx import PgxWorld
from jaxrl.envs.jax.wrapped import layers
from jaxrl.errors import ContractError
from jaxrl.slots.contract import SlotEnv

_BATCHES = "runs a batch of worlds, which jaxrl does by itself (env.num_envs)"
_CONVERTS = "converts to another API"
_REFUSED = {
    **dict.fromkeys(("VmapWrapper", "VmapAutoResetWrapper", "DomainRandomizationVmapWrapper", "VecEnv"), _BATCHES),
    **dict.fromkeys(("BatchEnvWrapper", "OptimisticResetVecEnvWrapper", "CTRolloutManager"), _BATCHES),
    **dict.fromkeys(("GymnaxToDmEnvWrapper", "GymnaxToEvoJaxTask", "GymnaxToBraxWrapper"), _CONVERTS),
    **dict.fromkeys(("GymnaxToJaxMARL", "JumanjiToDMEnvWrapper"), _CONVERTS),
}


class JaxKind(NamedTuple):
    name: str
    adapt: Callable[[Config], SlotEnv]


def jax_kind(made: Any) -> JaxKind | None:
    env, params = made if isinstance(made, tuple) and len(made) == 2 else (made, None)  # gymnax.make gives both
    if isinstance(made, SlotEnv):
        return JaxKind("a jaxrl.SlotEnv", lambda _: made)
    if isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        return None
    _refuse_wrappers(env)
    if _has(env, "init", "step", "num_players"):
        return JaxKind("a game of pgx", lambda _: PgxWorld(env))
    if not _resets_by_key(env):
        return None
    has_spaces = callable(getattr(env, "action_space", None))
    if has_spaces and _has(env, "agents") and not _has(env, "reset_env", "default_params"):
        return JaxKind("a JaxMARL environment", lambda config: jaxmarl.adapt(env, config))
    if has_spaces:
        return JaxKind("a gymnax or Craftax environment", lambda _: GymnaxWorld(env, params))
    if _has(env, "action_spec"):
        return JaxKind("a Jumanji environment", lambda _: JumanjiWorld(env))
    return JaxKind("a Brax environment", lambda _: BraxWorld(env)) if _has(env, "action_size") else None


def _refuse_wrappers(env: Any) -> None:
    for layer in layers(env):
        for base in type(layer).__mro__:
            if base.__name__ in _REFUSED:
                raise ContractError(
                    f"{type(layer).__name__} {_REFUSED[base.__name__]}. Leave it out, and pass what it wraps."
                )


def _has(env: Any, *names: str) -> bool:
    return all(hasattr(type(env), name) or hasattr(env, name) for name in names)


def _resets_by_key(env: Any) -> bool:
    """A Python environment's `reset` needs nothing, or a seed."""
    if not _has(env, "reset", "step"):
        return False
    try:
        first = next(iter(inspect.signature(env.reset).parameters.values()), None)
    except ValueError:  # written in C
        return False
    if first is None or first.name == "seed":
        return False
    return _has(env, "step_env") or (first.kind <= first.POSITIONAL_OR_KEYWORD and first.default is first.empty)
