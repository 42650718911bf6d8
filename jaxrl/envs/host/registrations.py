"""What a script has registered with Gymnasium and PettingZoo. Workers do not run the script, so it is sent to them."""

import importlib
import pickle
import sys
import warnings
from contextlib import suppress
from functools import partial

import cloudpickle
from gymnasium.envs.registration import EnvSpec

from jaxrl.envs.adapters.gymnasium import portable, with_entry

_REGISTRIES = [("gymnasium", "registry"), ("pettingzoo", "parallel_registry"), ("pettingzoo", "aec_registry")]
Registration = tuple[str, str, str, bytes]  # the library, its registry, the id, and the pickled spec


def registrations() -> list[Registration]:
    found = []
    for library, registry in _REGISTRIES:
        for env_id, spec in getattr(sys.modules.get(library), registry, {}).items():
            with suppress(Exception):  # a spec that cannot be pickled is most likely one that this run never uses
                found.append((library, registry, env_id, cloudpickle.dumps(_lazy(portable(spec)))))
    return found


def register(registrations: list[Registration]) -> None:
    warnings.filterwarnings("ignore", ".*Overriding environment")  # a package registers its ids again on import
    for library, registry, env_id, spec in registrations:
        with suppress(Exception):
            getattr(importlib.import_module(library), registry)[env_id] = pickle.loads(spec)


def _lazy(spec: EnvSpec) -> EnvSpec:
    """Defer unpickling the entry point, so that a worker imports only the packages that it needs."""
    is_class = callable(spec.entry_point)
    return with_entry(spec, partial(_load_and_call, cloudpickle.dumps(spec.entry_point))) if is_class else spec


def _load_and_call(entry_point: bytes, /, **kwargs: object) -> object:
    return pickle.loads(entry_point)(**kwargs)
