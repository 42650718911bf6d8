"""What a script has registered with Gymnasium and PettingZoo. A worker does not run the script, so it is told."""

import copy
import importlib
import pickle
import sys
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle

_REGISTRIES = [("gymnasium", "registry"), ("pettingzoo", "parallel_registry"), ("pettingzoo", "aec_registry")]
Registration = tuple[str, str, str, bytes]  # the library, its registry, the id, and the pickled spec


def registrations() -> list[Registration]:
    found = []
    for library, registry in _REGISTRIES:
        for env_id, spec in getattr(sys.modules.get(library), registry, {}).items():
            with suppress(Exception):  # it is most likely one that this run never makes
                found.append((library, registry, env_id, cloudpickle.dumps(_lazy(portable(spec)))))
    return found


def register(registrations: list[Registration]) -> None:
    warnings.filterwarnings("ignore", ".*Overriding environment")  # a package registers its own when it is imported
    for library, registry, env_id, spec in registrations:
        with suppress(Exception):
            getattr(importlib.import_module(library), registry)[env_id] = pickle.loads(spec)


def portable(spec: Any) -> Any:
    """An entry point in the script itself travels as the class, since a worker has another `__main__`."""
    module, _, name = str(spec.entry_point).partition(":")
    return _with_entry(spec, getattr(sys.modules[module], name)) if module == "__main__" else spec


def _lazy(spec: Any) -> Any:
    """So that a worker imports only the packages of what it makes."""
    is_class = callable(spec.entry_point)
    return _with_entry(spec, partial(_load_and_call, cloudpickle.dumps(spec.entry_point))) if is_class else spec


def _load_and_call(entry_point: bytes, /, **kwargs: Any) -> Any:
    return pickle.loads(entry_point)(**kwargs)


def _with_entry(spec: Any, entry_point: Any) -> Any:
    spec = copy.copy(spec)
    vars(spec)["entry_point"] = entry_point
    return spec
