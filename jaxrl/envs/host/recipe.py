"""Recognising a Python environment, and making more of it, here or in a worker."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import gymnasium

from jaxrl.config.schema import Config
from jaxrl.envs.host.gymnasium import GymnasiumWorld
from jaxrl.envs.host.pettingzoo import AecWorld, ParallelWorld
from jaxrl.envs.host.source import Source, World
from jaxrl.errors import ConfigError, users_code


def adapter_for(env: Any) -> type[World] | None:
    """By what it has, not by what it inherits: many multi-agent environments subclass nothing."""
    if isinstance(env, gymnasium.Env) and isinstance(getattr(env, "action_space", None), gymnasium.Space):
        return GymnasiumWorld
    if all(callable(getattr(env, name, None)) for name in ("reset", "step", "observation_space", "action_space")):
        return AecWorld if hasattr(env, "last") and hasattr(env, "observe") else ParallelWorld
    return None


@dataclass(frozen=True)
class Recipe:
    """`factory` takes `config.env.kwargs` and returns a new environment."""

    factory: Any
    config: Config

    def build(self, count: int) -> Source:
        with users_code():
            envs = [self.factory(**self.config.env.kwargs) for _ in range(count)]
        if len({id(env) for env in envs}) < count:
            raise ConfigError(
                f"{self.config.env.id} returns the same environment every time. Each world needs its own."
            )
        return Source([adapter(env) for env in envs if (adapter := adapter_for(env))])


def copier(env: Any) -> Callable[..., Any]:
    """A factory for an environment that was given ready-made."""
    data = pickled(env, "The environment cannot be copied for each world", "Pass a function that makes one")
    return lambda **ignored: cloudpickle.loads(data)


def pickled(value: Any, problem: str, advice: str) -> bytes:
    """With cloudpickle, which also takes lambdas and what a notebook has defined."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise ConfigError(f"{problem} ({error}). {advice}.") from None
