"""One agent's observation and mask, read and checked in NumPy, for callers outside compiled code."""

from typing import Any

import numpy as np
from gymnasium import spaces

from jaxrl.errors import ContractError
from jaxrl.slots.faults import NOT_FINITE, OUT_OF_RANGE
from jaxrl.slots.spaces import choices_of, shape_of, split, stored_dtype
from jaxrl.slots.spec import GroupSpec


def read_agent(group: GroupSpec, obs: Any, mask: Any) -> tuple[dict[str, Any], np.ndarray]:
    parts = split(group.observation_space, obs, "obs")
    mask = group.actions.read_mask(mask, (), np)
    if (blocked := group.actions.blocked_branches(mask, np)).any():
        raise ContractError(f"action_mask forbids every action of branch {blocked.argmax()}.")
    return {name: _read_part(name, parts[name], space) for name, space in group.actor_inputs.items()}, mask


def _read_part(name: str, value: Any, space: spaces.Space) -> np.ndarray:
    try:
        part = np.asarray(value).astype(stored_dtype(space))
    except (TypeError, ValueError):
        raise ContractError(f"{name} must be an array of shape {shape_of(space)}, not {value!r:.60}.") from None
    if part.shape != shape_of(space):
        raise ContractError(f"{name} has shape {part.shape}, but its space declares {shape_of(space)}.")
    if isinstance(space, spaces.Box):
        if not np.isfinite(part).all():
            raise ContractError(NOT_FINITE.format(field=name))
    else:
        sizes, starts = choices_of(space)
        if ((part.ravel() < starts) | (part.ravel() >= starts + sizes)).any():
            raise ContractError(OUT_OF_RANGE.format(field=name))
    return part
