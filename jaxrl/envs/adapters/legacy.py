"""Environments of gym before 0.26 and of PettingZoo before 1.23, whose `reset` and `step` give fewer values."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from typing import Any

from jaxrl.envs.adapters.recognition import signature_of, takes_seed
from jaxrl.envs.adapters.vector import is_vector
from jaxrl.errors import import_extra

_PETTINGZOO_WITH_INFOS = [1, 23]


def as_gymnasium(env: Any) -> Any:
    """Convert an environment of gym, so that Gymnasium's wrappers take it. Any other is returned unchanged."""
    if not _is_from("gym", env) or _is_from("gymnasium", env):
        return env
    shimmy = import_extra("shimmy.openai_gym_compatibility", "shimmy")
    return (shimmy.GymV26CompatibilityV0 if takes_seed(env.unwrapped) else shimmy.GymV21CompatibilityV0)(env=env)


def with_current_api(env: Any) -> Any:
    """For a simulator's own interpreter, which has no shimmy, and whose wrappers are as old as its environment."""
    release = re.findall(r"\d+", getattr(sys.modules.get("pettingzoo"), "__version__", ""))
    is_old_zoo = _is_from("pettingzoo", env) and list(map(int, release)) < _PETTINGZOO_WITH_INFOS
    return _CurrentApi(env) if is_old_zoo or (_is_from("gym", env) and not is_vector(env)) else env


def _is_from(package: str, env: object) -> bool:
    return any(base.__module__.partition(".")[0] == package for base in type(env).__mro__)


class _CurrentApi:
    def __init__(self, env: Any) -> None:
        self.env, self._inner = env, getattr(env, "unwrapped", env)
        is_named = "seed" in signature_of(self._inner.reset).parameters
        self._takes_seed = is_named or (takes_seed(self._inner) and not hasattr(env, "seed"))

    def __getattr__(self, name: str) -> Any:
        if name in ("terminations", "truncations") and not hasattr(self.env, name):  # of a turn-based game
            return self.env.dones if name == "terminations" else {}
        return getattr(self.env, name)

    def reset(self, seed: int | None = None) -> Any:
        if not self._takes_seed and seed is not None:
            self.env.seed(seed)
        result = self.env.reset(seed=seed) if self._takes_seed else self.env.reset()
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        return result if has_info and self._takes_seed else (result, {})

    def step(self, action: object) -> Any:
        result = self.env.step(action)
        if not isinstance(result, tuple) or len(result) != 4:
            return result
        obs, reward, done, info = result
        if isinstance(done, Mapping):
            return obs, reward, done, {}, info
        is_cut = isinstance(info, Mapping) and info.get("TimeLimit.truncated", False)
        return obs, reward, False if is_cut else done, is_cut, info

    def render(self) -> object:
        takes_mode = "mode" in signature_of(self._inner.render).parameters
        return self.env.render(mode="rgb_array") if takes_mode else self.env.render()
