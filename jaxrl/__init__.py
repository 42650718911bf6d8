"""Recurrent PPO in JAX for worlds where agents die, respawn, wait their turn or run out of time.

The names in `__all__` are the whole public API. Everything in the subpackages is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxrl.errors import ConfigError, ContractError, JaxrlError

if TYPE_CHECKING:
    from jaxrl.deploy.evaluate import evaluate
    from jaxrl.deploy.exports.export import export
    from jaxrl.deploy.plots.plot import plot
    from jaxrl.deploy.policy import Policy, load_policy
    from jaxrl.deploy.video import play
    from jaxrl.slots.contract import SlotEnv, TimeStep
    from jaxrl.training.check import check
    from jaxrl.training.sweep import sweep
    from jaxrl.training.train import Run, train

__all__ = [
    "ConfigError",
    "ContractError",
    "JaxrlError",
    "Policy",
    "Run",
    "SlotEnv",
    "TimeStep",
    "check",
    "evaluate",
    "export",
    "load_policy",
    "play",
    "plot",
    "sweep",
    "train",
]

# Imported on first use, so that `--help` and a mistake in the config do not wait for JAX to load.
_HOMES = {
    "Policy": "deploy.policy",
    "Run": "training.train",
    "SlotEnv": "slots.contract",
    "TimeStep": "slots.contract",
    "check": "training.check",
    "evaluate": "deploy.evaluate",
    "export": "deploy.exports.export",
    "load_policy": "deploy.policy",
    "play": "deploy.video",
    "plot": "deploy.plots.plot",
    "sweep": "training.sweep",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxrl' has no attribute '{name}'")
    return getattr(importlib.import_module(f"jaxrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
