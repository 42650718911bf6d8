"""Observations and masks as Python environments give them, agent by agent, read and checked in NumPy."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import iterate

from jaxrl.errors import ContractError
from jaxrl.slots.faults import NOT_FINITE, OUT_OF_RANGE
from jaxrl.slots.spaces import choices_of, cut_by_cast, shape_of, split, stored_dtype
from jaxrl.slots.spec import GroupSpec

MASK_KEY = "action_mask"


def mask_in(obs: Any, info: Any = None) -> Any:
    """The mask that comes with an observation: in it, or else in its info. None if there is none."""
    if isinstance(obs, dict) and MASK_KEY in obs:
        return obs[MASK_KEY]
    return info.get(MASK_KEY) if isinstance(info, dict) else None


def without_envelope(space: Any, obs: Any) -> Any:
    """PettingZoo's tutorial sends `{"observation": ..., "action_mask": ...}`, and declares only the first."""
    if isinstance(obs, dict) and len(obs) == 2 and MASK_KEY in obs:
        (key,) = obs.keys() - {MASK_KEY}
        return obs if isinstance(space, spaces.Dict) and key in space.spaces else obs[key]
    return obs


def read_parts(group: GroupSpec, obs: Any, warn: Callable[[str], None]) -> dict[str, np.ndarray]:
    """A Sequence becomes `[entity, feature]` with a last column of ones, and is not padded."""
    sent = split(group.observation_space, without_envelope(group.observation_space, obs), "obs")
    return {
        name: _read_sequence(name, sent[name], group.sequences[name])
        if name in group.sequences
        else _read_part(name, sent[name], space, warn)
        for name, space in group.actor_inputs.items()
    }


def breaches(group: GroupSpec, parts: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """For a batch of observations: each rule that is broken, with flags for the rows that break it."""
    for name, values in parts.items():
        space = group.inputs[name]
        if isinstance(space, spaces.Box):
            message, bad = NOT_FINITE, ~np.isfinite(values)
        else:
            sizes, starts = choices_of(space)
            flat = values.reshape(len(values), len(sizes))
            message, bad = OUT_OF_RANGE, (flat < starts) | (flat >= starts + sizes)
        if bad.any():
            yield message.format(field=prefix + name), bad.reshape(len(values), -1).any(-1)


def bounds_of(group: GroupSpec) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Of the Boxes that a stored value could leave."""
    boxes = {name: part for name, part in group.actor_inputs.items() if isinstance(part, spaces.Box)}
    with np.errstate(over="ignore"):
        return {
            name: (box.low.astype(np.float32), box.high.astype(np.float32))
            for name, box in boxes.items()
            if stored_dtype(box) == np.float32 and (box.bounded_below.any() or box.bounded_above.any())
        }


def check_parts(group: GroupSpec, parts: Mapping[str, np.ndarray], prefix: str = "") -> None:
    stored = {name: part[None].astype(stored_dtype(group.inputs[name])) for name, part in parts.items()}
    for message, _ in breaches(group, stored, prefix):
        raise ContractError(message)


def _read_part(name: str, value: Any, space: spaces.Space, warn: Callable[[str], None]) -> np.ndarray:
    shape = shape_of(space)
    try:
        if value is None:
            raise TypeError
        sent = np.asarray(value)
        part = sent.astype(stored_dtype(space))
    except (TypeError, ValueError):
        raise ContractError(f"{name} must be an array of shape {shape}, not {value!r:.60}.") from None
    if part.shape != shape and part.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ContractError(f"{name} has shape {part.shape}, but its space declares {shape}.")
    if part.dtype.kind != "f" and part.dtype != sent.dtype and (part != sent).any():
        warn(cut_by_cast(name, sent.dtype, space))
    return part.reshape(shape)


def _read_sequence(name: str, value: Any, space: spaces.Sequence) -> np.ndarray:
    feature = space.feature_space
    width = spaces.flatdim(feature)
    try:
        if not isinstance(feature, spaces.Box):
            items = iterate(space.stacked_feature_space, value) if space.stack else value
            value = [spaces.flatten(feature, item) for item in items]
        entities = np.asarray(value, np.float32).reshape(len(value), width)
    except (TypeError, ValueError, IndexError, KeyError):
        raise ContractError(f"{name} must be a sequence of {feature}, not {value!r:.60}.") from None
    return np.concatenate([entities, np.ones((len(entities), 1), np.float32)], axis=1)
