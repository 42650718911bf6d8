"""Spaces, masks and actions as Python environments have them. This needs no JAX, and no given release of Gymnasium."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.errors import ContractError, suggest

MASK_KEY = "action_mask"
# The attributes from which each kind of space is built again, in the order of its constructor's arguments.
_ARGUMENTS = {
    "Box": ("low", "high", "shape", "dtype"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "dtype", "start"),
    "MultiBinary": ("n",),
    "Sequence": ("stack",),
    "Dict": (),
    "Tuple": (),
}


class Index(int):
    """A Discrete action. Some environments expect an `int`, and others the NumPy integer of `sample()`."""

    __slots__ = ()

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.int64(int(self)), name)

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


def is_a(thing: object, class_name: str) -> bool:
    """`isinstance` for a class of any library or release, which need not be imported."""
    return any(base.__name__ == class_name for base in type(thing).__mro__)


def mask_in(obs: object, info: object = None, path: str | None = None) -> Any:
    """The mask that comes with an observation: in it, or else in its info. None if there is none.

    With a `path`, which is `env.mask`, the mask has to be there.
    """
    if path is not None:
        return _entry_at(path, obs if path.startswith("obs.") else info)
    if isinstance(obs, dict) and MASK_KEY in obs:
        return obs[MASK_KEY]
    return info.get(MASK_KEY) if isinstance(info, dict) else None


def _entry_at(path: str, value: Any) -> Any:
    for key in path.split(".")[1:]:
        items = enumerate(value) if isinstance(value, tuple) else value.items() if isinstance(value, Mapping) else ()
        entries = {str(name): entry for name, entry in items}
        if key not in entries:
            raise ContractError(
                f"env.mask is {path}, but there is no '{key}'. {suggest(key, entries) if entries else ''}".strip()
            )
        value = entries[key]
    return value


def without_envelope(space: Any, obs: object) -> Any:
    """PettingZoo's tutorial sends `{"observation": ..., "action_mask": ...}`, and declares only the first."""
    if isinstance(obs, dict) and len(obs) == 2 and MASK_KEY in obs:
        (key,) = obs.keys() - {MASK_KEY}
        return obs if is_a(space, "Dict") and key in space.spaces else obs[key]
    return obs


def describe_space(space: Any) -> tuple[str, dict[str, Any]]:
    """A space of gym, or of any release of Gymnasium, as the name and the arguments of one that `build_space` makes."""
    kind = next((kind for kind in _ARGUMENTS if is_a(space, kind)), None)
    if kind is None:
        if getattr(getattr(space, "dtype", None), "kind", "") == "U":  # such as MiniGrid's mission
            return "Text", {"max_length": 1}
        raise ContractError(f"A {type(space).__name__} is not one of the spaces {', '.join(_ARGUMENTS)}.")
    arguments = {name: getattr(space, name) for name in _ARGUMENTS[kind] if hasattr(space, name)}
    if kind == "Dict":
        arguments["spaces"] = {key: describe_space(part) for key, part in space.spaces.items()}
    elif kind == "Tuple":
        arguments["spaces"] = [describe_space(part) for part in space.spaces]
    elif kind == "Sequence":
        arguments["space"] = describe_space(space.feature_space)
    return kind, arguments


def build_space(description: tuple[str, dict[str, Any]]) -> Any:
    from gymnasium import spaces

    kind, arguments = description
    if kind == "Dict":
        return spaces.Dict({key: build_space(part) for key, part in arguments["spaces"].items()})
    if kind == "Tuple":
        return spaces.Tuple(map(build_space, arguments["spaces"]))
    if kind == "Sequence":
        arguments = {**arguments, "space": build_space(arguments["space"])}
    return getattr(spaces, kind)(**arguments)
