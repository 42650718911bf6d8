"""The entries of `env.wrappers`."""

import sys
from collections.abc import Callable, Mapping
from typing import Any


def read_wrappers(value: Any) -> list[Any]:
    """Each becomes a name, or a dict of one name with its arguments."""
    entries = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [_read(entry) for entry in renamed(entries, _reference)]


def renamed(entries: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(entries, Mapping):
        return {change(name): kwargs for name, kwargs in entries.items()}
    return [renamed(entry, change) for entry in entries] if isinstance(entries, list | tuple) else change(entries)


def _read(entry: Any) -> Any:
    pairs = list(entry.items()) if isinstance(entry, Mapping) else [(entry, None)]
    name, kwargs = pairs[0] if len(pairs) == 1 else (None, None)
    if not (callable(name) or (isinstance(name, str) and ":" in name)) or not isinstance(kwargs, Mapping | None):
        raise ValueError(
            "must list wrappers, each written like gymnasium.wrappers:FlattenObservation or "
            "{gymnasium.wrappers:TimeLimit: {max_episode_steps: 200}}"
        )
    return {name: dict(kwargs)} if kwargs else name


def _reference(wrapper: Any) -> Any:
    """A class that can be imported is saved with the run by its name."""
    module, name = getattr(wrapper, "__module__", ""), getattr(wrapper, "__qualname__", "")
    is_importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is wrapper
    return f"{module}:{name}" if callable(wrapper) and is_importable else wrapper
