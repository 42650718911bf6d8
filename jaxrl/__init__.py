"""Recurrent PPO in JAX for worlds where agents die, respawn, wait their turn or run out of time.

The names in `__all__` are the whole public API. Everything in the subpackages is internal.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from jaxrl.errors import ConfigError, ContractError, JaxrlError

if TYPE_CHECKING:
    from jaxrl.api.check import check as check
    from jaxrl.api.clone import clone as clone
    from jaxrl.api.evaluate import compare as compare
    from jaxrl.api.evaluate import evaluate as evaluate
    from jaxrl.api.play import play as play
    from jaxrl.api.plot import plot as plot
    from jaxrl.api.record import record as record
    from jaxrl.api.sweep import sweep as sweep
    from jaxrl.api.train import Run as Run
    from jaxrl.api.train import train as train
    from jaxrl.exports.export import export as export
    from jaxrl.exports.policy import Policy as Policy
    from jaxrl.exports.policy import load_policy as load_policy
    from jaxrl.signals.signal import Signal as Signal
    from jaxrl.slots.contract import SlotEnv as SlotEnv
    from jaxrl.slots.contract import TimeStep as TimeStep
    from jaxrl.training.hooks.base import Hook as Hook

# As it starts, JAX would claim 75% of a GPU, and squeeze the Unity players and renderers that share it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Imported on first use, so that `--help` and a mistake in the config do not wait for JAX to load.
_HOMES = {
    "Hook": "training.hooks.base",
    "Policy": "exports.policy",
    "Run": "api.train",
    "Signal": "signals.signal",
    "SlotEnv": "slots.contract",
    "TimeStep": "slots.contract",
    "check": "api.check",
    "clone": "api.clone",
    "compare": "api.evaluate",
    "evaluate": "api.evaluate",
    "export": "exports.export",
    "load_policy": "exports.policy",
    "play": "api.play",
    "plot": "api.plot",
    "record": "api.record",
    "sweep": "api.sweep",
    "train": "api.train",
}
__all__ = ["ConfigError", "ContractError", "JaxrlError"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxrl' has no attribute '{name}'")
    importlib.import_module("jaxrl.versions").check_jax_and_flax()
    return getattr(importlib.import_module(f"jaxrl.{_HOMES[name]}"), name)


def __dir__() -> "list[str]":
    return __all__
