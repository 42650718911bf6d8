"""Recurrent PPO in JAX for worlds where agents die, respawn, wait their turn or run out of time.

The names in `__all__` are the whole public API. Everything in the subpackages is internal.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from jaxrl.errors import ConfigError, ContractError, JaxrlError

if TYPE_CHECKING:
    from jaxrl.commands.check import check
    from jaxrl.commands.clone import clone
    from jaxrl.commands.compare import compare
    from jaxrl.commands.evaluate import evaluate
    from jaxrl.commands.plot import plot
    from jaxrl.commands.record import record
    from jaxrl.commands.sweep import sweep
    from jaxrl.commands.train import Run, train
    from jaxrl.deploy.exports.export import export
    from jaxrl.deploy.policy import Policy, load_policy
    from jaxrl.deploy.video import play
    from jaxrl.signals.signal import Signal
    from jaxrl.slots.contract import SlotEnv, TimeStep
    from jaxrl.training.hook import Hook

__all__ = [
    "ConfigError",
    "ContractError",
    "Hook",
    "JaxrlError",
    "Policy",
    "Run",
    "Signal",
    "SlotEnv",
    "TimeStep",
    "check",
    "clone",
    "compare",
    "evaluate",
    "export",
    "load_policy",
    "play",
    "plot",
    "record",
    "sweep",
    "train",
]

# As it starts, JAX would claim 75% of a GPU, and squeeze the Unity players and renderers that share it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Imported on first use, so that `--help` and a mistake in the config do not wait for JAX to load.
_HOMES = {
    "Hook": "training.hook",
    "Policy": "deploy.policy",
    "Run": "commands.train",
    "Signal": "signals.signal",
    "SlotEnv": "slots.contract",
    "TimeStep": "slots.contract",
    "check": "commands.check",
    "clone": "commands.clone",
    "compare": "commands.compare",
    "evaluate": "commands.evaluate",
    "export": "deploy.exports.export",
    "load_policy": "deploy.policy",
    "play": "deploy.video",
    "plot": "commands.plot",
    "record": "commands.record",
    "sweep": "commands.sweep",
    "train": "commands.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxrl' has no attribute '{name}'")
    importlib.import_module("jaxrl.versions").check_jax_and_flax()
    return getattr(importlib.import_module(f"jaxrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
