"""Which adapter a Python environment needs. It goes by what it has and does, and not by what it inherits."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from jaxrl.envs.host.as_parallel import AGENT_LISTS, RllibWorld, TupleWorld
from jaxrl.envs.host.gymnasium import GymnasiumWorld
from jaxrl.envs.host.pettingzoo import AecWorld, ParallelWorld
from jaxrl.envs.host.source import World, unpack
from jaxrl.errors import ContractError, import_extra, users_code
from jaxrl.slots.single import without_envelope


def is_python(env: Any) -> bool:
    """JAX's libraries have the same names, so ask after those first."""
    declares = any(hasattr(env, name) for name in ("action_space", "action_spaces", "get_action_space"))
    return declares and all(callable(getattr(env, name, None)) for name in ("reset", "step"))


def is_rllibs(kind: Any) -> bool:
    """Without importing Ray. JaxMARL has a class of the same name."""
    bases = getattr(kind, "__mro__", ())
    return any(base.__name__ == "MultiAgentEnv" and not base.__module__.startswith("jaxmarl") for base in bases)


def from_old_gym(env: Any) -> Any:
    """An environment of the package `gym` as one of Gymnasium. Any other is left as it is."""
    is_old = isinstance(env, getattr(sys.modules.get("gym"), "Env", ())) and not isinstance(env, gymnasium.Env)
    if not is_old:
        return env
    shimmy = import_extra("shimmy.openai_gym_compatibility", "shimmy")
    return (shimmy.GymV26CompatibilityV0 if _takes_seed(env.unwrapped) else shimmy.GymV21CompatibilityV0)(env=env)


def adapter_for(env: Any, seed: int) -> type[World]:
    if not _takes_seed(env):
        raise ContractError(f"{type(env).__name__}.reset must take a seed, as reset(self, seed=None, options=None).")
    actions = getattr(env, "action_space", None)
    if callable(actions):
        return AecWorld if hasattr(env, "last") and hasattr(env, "observe") else ParallelWorld
    if actions is None or is_rllibs(type(env)):
        return RllibWorld
    with users_code():
        return _by_trial(env, seed)


def _by_trial(env: Any, seed: int) -> type[World]:
    """The spaces of several agents look like those of one agent that has several parts. Only the data can tell."""
    seen, actions = getattr(env, "observation_space", None), env.action_space
    pairs_up = _entries(seen) and _entries(seen) == _entries(actions)
    if not pairs_up and not any(hasattr(env, name) for name in AGENT_LISTS):
        return GymnasiumWorld
    obs = without_envelope(seen, unpack(env.reset(seed=seed), "reset", "obs, info")[0])
    if isinstance(obs, Mapping) and not (isinstance(seen, spaces.Dict) and seen.spaces.keys() <= obs.keys()):
        return RllibWorld
    if not pairs_up:
        return GymnasiumWorld
    actions.seed(seed)
    try:
        reward = env.step(actions.sample())[1]
    except Exception:  # a mask may have forbidden that action, and any other fault shows again
        return TupleWorld if hasattr(getattr(env, "unwrapped", env), "n_agents") else GymnasiumWorld
    if isinstance(reward, Mapping):
        return RllibWorld
    return TupleWorld if isinstance(actions, spaces.Tuple) and np.size(reward) == len(actions) > 1 else GymnasiumWorld


def _entries(space: Any) -> set[Any]:
    if isinstance(space, spaces.Dict):
        return set(space.spaces)
    return set(range(len(space))) if isinstance(space, spaces.Tuple) else set()


def _takes_seed(env: Any) -> bool:
    try:
        inspect.signature(env.reset).bind(seed=0)
    except TypeError:
        return False
    except ValueError:  # written in C
        pass
    return True
