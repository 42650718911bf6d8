"""Which adapter a Python environment needs. This goes by its attributes and behaviour, not by its base class."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxrl.envs.adapters.as_parallel import RllibWorld, TupleWorld
from jaxrl.envs.adapters.gymnasium import GymnasiumWorld
from jaxrl.envs.adapters.pettingzoo import AGENT_LISTS, AecWorld, ParallelWorld
from jaxrl.envs.adapters.world import World, unpack
from jaxrl.errors import ContractError, users_code
from jaxrl.slots.plain import is_a, without_envelope


def is_python(env: object) -> bool:
    """JAX libraries use the same attribute names, so rule those out first."""
    declares = any(hasattr(env, name) for name in ("action_space", "action_spaces", "get_action_space"))
    return declares and all(callable(getattr(env, name, None)) for name in ("reset", "step"))


def is_rllib_class(kind: object) -> bool:
    """Checked without importing Ray. JaxMARL has a class of the same name."""
    bases = getattr(kind, "__mro__", ())
    return any(base.__name__ == "MultiAgentEnv" and not base.__module__.startswith("jaxmarl") for base in bases)


def adapter_for(env: Any, seed: int) -> type[World]:
    if not takes_seed(env):
        raise ContractError(f"{type(env).__name__}.reset must take a seed, as reset(self, seed=None, options=None).")
    actions = getattr(env, "action_space", None)
    if callable(actions):
        return AecWorld if hasattr(env, "last") and hasattr(env, "observe") else ParallelWorld
    if actions is None or is_rllib_class(type(env)):
        return RllibWorld
    with users_code():
        return _adapter_by_trial(env, seed)


def _adapter_by_trial(env: Any, seed: int) -> type[World]:
    """The spaces of several agents look like those of one agent that has several parts. Only the data can tell."""
    obs_space: Any = getattr(env, "observation_space", None)
    actions = env.action_space
    have_same_keys = _keys_of(obs_space) and _keys_of(obs_space) == _keys_of(actions)
    if not have_same_keys and not any(hasattr(env, name) for name in AGENT_LISTS):
        return GymnasiumWorld
    obs = without_envelope(obs_space, unpack(env.reset(seed=seed), "reset", "obs, info")[0])
    if isinstance(obs, Mapping) and not (is_a(obs_space, "Dict") and obs_space.spaces.keys() <= obs.keys()):
        return RllibWorld
    if not have_same_keys:
        return GymnasiumWorld
    actions.seed(seed)
    try:
        reward = env.step(actions.sample())[1]
    except Exception:  # a mask may have forbidden that action. Any other error will be raised again later
        return TupleWorld if hasattr(getattr(env, "unwrapped", env), "n_agents") else GymnasiumWorld
    if isinstance(reward, Mapping):
        return RllibWorld
    return TupleWorld if is_a(actions, "Tuple") and np.size(reward) == len(actions) > 1 else GymnasiumWorld


def _keys_of(space: Any) -> set[str | int]:
    if is_a(space, "Dict"):
        return set(space.spaces)
    return set(range(len(space))) if is_a(space, "Tuple") else set()


def takes_seed(env: Any) -> bool:
    try:
        signature_of(env.reset).bind(seed=0)
    except TypeError:
        return False
    return True


def signature_of(function: Callable[..., object]) -> inspect.Signature:
    """A function written in C may have none, and is then taken to accept anything."""
    try:
        return inspect.signature(function)
    except ValueError:
        return inspect.signature(lambda *args, **kwargs: None)
