"""Gymnasium spaces as flat, named parts, and as JSON.

A nested observation becomes `{"obs.position": ..., "obs.items.0": ...}`, and a plain one `{"obs": ...}`.
Parts are matched by key and ordered by name, so the order of a dict's keys never matters.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
from gymnasium import spaces

from jaxrl.errors import ContractError

SIMPLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class PaddedEntities(spaces.Box):
    """`[entity, feature]`, where a row of zeros is padding."""


class Goal(spaces.Box):
    """A part that specifies the task, and so conditions how the policy acts on the rest of the observation."""


_BOXES = {kind.__name__: kind for kind in (PaddedEntities, Goal, spaces.Box)}


def plain_key(key: object) -> Hashable:
    """An equal key of built-in types, which has the same name after it was saved as JSON. There a tuple is a list."""
    if isinstance(key, tuple | list):
        return tuple(map(plain_key, key))
    if isinstance(key, Enum) and key == key.value:
        return key.value
    if isinstance(key, np.generic):
        key = key.item()
    if not isinstance(key, str | int | float | None):
        raise ContractError(f"The key {key!r} of a Dict space cannot be saved. Use text, numbers or tuples of them.")
    return key


def _children(space: spaces.Dict | spaces.Tuple) -> Sequence[tuple[Hashable, spaces.Space]]:
    if isinstance(space, spaces.Dict):
        parts = ((key if type(key) is str else plain_key(key), part) for key, part in space.spaces.items())
        return sorted(parts, key=lambda item: str(item[0]))
    return list(enumerate(space.spaces))


def parts_of(space: spaces.Space, name: str) -> dict[str, spaces.Space]:
    """The spaces at the leaves of `space`, by dotted name."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {name: space}
    parts: dict[str, spaces.Space] = {}
    for key, child in _children(space):
        below = parts_of(child, f"{name}.{key}")
        if repeated := parts.keys() & below.keys():
            raise ContractError(f"two parts of a Dict space are both named {min(repeated)}. Rename one.")
        parts |= below
    return parts


def split(space: spaces.Space, value: Any, name: str) -> dict[str, Any]:
    """The leaves of `value`, named as `parts_of` names them. Keys that the space lacks are left out."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {name: value}
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping):
            raise ContractError(f"{name} is declared as a Dict, but a {type(value).__name__} was sent.")
        if missing := [key for key in space.spaces if key not in value]:
            raise ContractError(f"{name} lacks the declared key '{missing[0]}'; it has {list(value)}.")
    elif not isinstance(value, tuple | list | np.ndarray) or len(value) != len(space):
        raise ContractError(f"{name} is declared as a Tuple of {len(space)} parts, but that is not what was sent.")
    parts: dict[str, object] = {}
    for key, child in _children(space):
        parts |= split(child, value[key], f"{name}.{key}")
    return parts


def join(space: spaces.Space, parts: Mapping[str, object], name: str) -> Any:
    """The inverse of `split`."""
    if isinstance(space, spaces.Dict):
        return {key: join(child, parts, f"{name}.{plain_key(key)}") for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(join(child, parts, f"{name}.{index}") for index, child in enumerate(space.spaces))
    return parts[name]


def without_part(space: spaces.Space, path: str | None, name: str = "obs") -> spaces.Space:
    """`space`, without any entry of a Dict that has the dotted name `path`."""
    if not (path and isinstance(space, spaces.Dict)):
        return space
    named = ((f"{name}.{key}", key, part) for key, part in space.spaces.items())
    return spaces.Dict({key: without_part(part, path, below) for below, key, part in named if below != path})


def shape_of(space: spaces.Space) -> tuple[int, ...]:
    assert space.shape is not None
    return tuple(int(size) for size in space.shape)


def size_of(space: spaces.Space) -> int:
    return int(np.prod(shape_of(space)))


def stored_dtype(space: spaces.Space) -> type[np.generic]:
    """How the rollout buffer holds a part: bytes stay bytes, and nothing is 64 bits wide."""
    if isinstance(space, spaces.Box):
        return np.uint8 if space.dtype == np.uint8 else np.float32
    return np.int32


def choices_of(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """For each element of a discrete part, flattened: its number of values, and its first value."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.n], np.int32), np.array([space.start], np.int32)
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().astype(np.int32), space.start.ravel().astype(np.int32)
    return np.full(size_of(space), 2, np.int32), np.zeros(size_of(space), np.int32)


def space_to_json(space: spaces.Space) -> dict[str, Any]:
    """A strict-JSON description, from which `space_from_json` rebuilds the space."""
    match space:
        case spaces.Dict():
            return {"type": "Dict", "spaces": [[key, space_to_json(part)] for key, part in _children(space)]}
        case spaces.Tuple():
            return {"type": "Tuple", "spaces": [space_to_json(part) for part in space.spaces]}
        case spaces.Sequence():
            return {"type": "Sequence", "space": space_to_json(space.feature_space), "stack": space.stack}
        case spaces.Box():
            bounds = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
            kind = next(name for name, box in _BOXES.items() if isinstance(space, box))
            return {"type": kind, "shape": list(shape_of(space)), "dtype": str(space.dtype), **bounds}
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
        case spaces.MultiDiscrete():
            sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            return {"type": "MultiDiscrete", **sizes, "dtype": str(space.dtype)}
    assert isinstance(space, spaces.MultiBinary)
    return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}


def space_from_json(data: Mapping[str, Any]) -> spaces.Space:
    match data["type"]:
        case "Dict":
            parts = {plain_key(key): space_from_json(part) for key, part in data["spaces"]}
            return spaces.Dict(parts)  # type: ignore[arg-type]  # Gymnasium declares only text keys
        case "Tuple":
            return spaces.Tuple([space_from_json(part) for part in data["spaces"]])
        case "Sequence":
            return spaces.Sequence(space_from_json(data["space"]), stack=data["stack"])
        case kind if kind in _BOXES:
            shape, dtype = tuple(data["shape"]), np.dtype(data["dtype"])
            _check_size(shape)
            low, high = (_bound_from_json(data[side], shape, dtype) for side in ("low", "high"))
            return _BOXES[kind](low, high, shape, dtype.type)
        case "Discrete":
            options = {} if data["dtype"] == "int64" else {"dtype": data["dtype"]}  # older gymnasium has no choice
            return spaces.Discrete(data["n"], start=data["start"], **options)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], data["dtype"], start=data["start"])
    _check_size(np.ravel(data["n"]).tolist())
    return spaces.MultiBinary(data["n"])


def _check_size(shape: Sequence[int]) -> None:
    """A few bytes of JSON must not be able to exhaust memory."""
    if not all(isinstance(side, int) for side in shape) or math.prod(shape) > 2**27:
        raise ValueError(f"the shape {shape} is not one of at most 2**27 numbers")


def _bound_to_json(bound: np.ndarray) -> list[float | str]:
    """Flattened, one entry if all are equal, and infinities as text, which strict JSON lacks."""
    flat = bound.ravel()
    flat = flat[:1] if (flat == flat[:1]).all() else flat
    return [value if np.isfinite(value) else str(value) for value in flat.tolist()]


def _bound_from_json(values: list[float | str], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.resize(np.array([float(v) if isinstance(v, str) else v for v in values], dtype), shape)
