"""Observations and masks as Python environments give them, agent by agent, read and checked in NumPy."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import iterate

from jaxrl.errors import ContractError
from jaxrl.slots.faults import UNFIT, invalid_entries
from jaxrl.slots.plain import without_envelope
from jaxrl.slots.spaces import shape_of, split, stored_dtype
from jaxrl.slots.spec import GroupSpec


def read_parts(group: GroupSpec, obs: object) -> dict[str, np.ndarray]:
    """A Sequence becomes `[entity, feature]` with a last column of ones, and is not padded."""
    sent = split(group.observation_space, without_envelope(group.observation_space, obs), "obs")
    return {
        name: read_sequence(name, sent[name], group.sequences[name])
        if name in group.sequences
        else read_part(name, sent[name], space)
        for name, space in group.actor_inputs.items()
    }


def violations(group: GroupSpec, parts: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """For a batch of observations: each rule that is broken, with flags for the rows that break it."""
    for name, values in parts.items():
        message, bad = invalid_entries(group.inputs[name], values, np)
        if bad.any():
            yield message.format(field=prefix + name), bad.reshape(len(values), -1).any(-1)


def bounds_of(group: GroupSpec) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The bounds of each Box part whose stored values could lie outside them."""
    boxes = {name: part for name, part in group.actor_inputs.items() if isinstance(part, spaces.Box)}
    with np.errstate(over="ignore"):
        return {
            name: (box.low.astype(np.float32), box.high.astype(np.float32))
            for name, box in boxes.items()
            if stored_dtype(box) == np.float32 and (box.bounded_below.any() or box.bounded_above.any())
        }


def check_parts(group: GroupSpec, parts: Mapping[str, np.ndarray], prefix: str = "") -> None:
    stored = {name: part[None].astype(stored_dtype(group.inputs[name])) for name, part in parts.items()}
    for message, _ in violations(group, stored, prefix):
        raise ContractError(message)


def read_part(name: str, value: object, space: spaces.Space, batch: tuple[int, ...] = ()) -> np.ndarray:
    shape = (*batch, *shape_of(space))
    try:
        if value is None:
            raise TypeError
        sent = np.asarray(value)
        part = sent.astype(stored_dtype(space), copy=False)
    except (TypeError, ValueError):
        raise ContractError(f"{name} must be an array of shape {shape}, not {value!r:.60}.") from None
    if part.shape != shape and part.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ContractError(f"{name} has shape {part.shape}, but its space declares {shape}.")
    if part.dtype.kind != "f" and part.dtype != sent.dtype and (part != sent).any():
        raise ContractError(UNFIT.format(field=f"{name}, sent as {sent.dtype} and declared as {space.dtype},"))
    return part.reshape(shape)


def read_sequence(name: str, value: Any, space: spaces.Sequence) -> np.ndarray:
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
