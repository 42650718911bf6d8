"""Any action space as discrete branches plus one continuous vector, and the conversion back."""

from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnasium import spaces
from numpy.typing import DTypeLike

from jaxrl.errors import ContractError
from jaxrl.runtime.backend import backend
from jaxrl.slots.plain import Index
from jaxrl.slots.spaces import choices_of, join, parts_of, plain_key, shape_of, size_of, split

ArrayT = TypeVar("ArrayT", jax.Array, np.ndarray)  # `xp` is the module that goes with it
_SMALL_BLOCK = 512  # logits, padding included


class Action(struct.PyTreeNode):
    """An action as the policy draws it."""

    discrete: jax.Array  # [..., branch], each counted from 0
    continuous: jax.Array  # [..., dimension], where -1 and 1 stand for a Box's bounds


class ActionLayout:
    """Where each part of an action space lies in an `Action` and in a mask."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.parts = parts = parts_of(space, "action")
        self._boxes = {name: part for name, part in parts.items() if isinstance(part, spaces.Box)}
        self._discrete = {name: part for name, part in parts.items() if name not in self._boxes}
        self.branches = tuple(int(n) for part in self._discrete.values() for n in choices_of(part)[0])
        self.mask_width, self.blocks = sum(self.branches), _blocks(self.branches)
        self._starts = _end_to_end((choices_of(part)[1] for part in self._discrete.values()), np.int32)
        self._low = _end_to_end((box.low for box in self._boxes.values()), np.float64)
        self._high = _end_to_end((box.high for box in self._boxes.values()), np.float64)
        self._floats = {name for name, box in self._boxes.items() if np.issubdtype(box.low.dtype, np.floating)}
        self.continuous_size = len(self._low)

    def zeros(self, batch: tuple[int, ...]) -> Action:
        discrete = jnp.zeros((*batch, len(self.branches)), jnp.int32)
        return Action(discrete, jnp.zeros((*batch, self.continuous_size), jnp.float32))

    def continuous_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre and radius that map -1 and 1 to each dimension's bounds. An open side leaves the scale at 1."""
        low, high, bounded = self._low, self._high, self.is_bounded()
        left = np.where(bounded, low, np.maximum(np.clip(-1.0, low, high - 2), low))
        radius = np.where(bounded, (np.where(bounded, high, 0) - left) / 2, 1.0)
        return (left + radius).astype(np.float32), radius.astype(np.float32)

    def is_bounded(self) -> np.ndarray:
        """Which continuous dimensions have both bounds. A type's largest value means "open"."""
        limits = [1e30 if name in self._floats else 2**31 - 1 for name in self._boxes]
        sizes = [size_of(box) for box in self._boxes.values()]
        return np.maximum(np.abs(self._low), np.abs(self._high)) < np.repeat(limits, sizes)

    def from_env(self, actions: object) -> Action:
        """The inverse of `for_env`, for a batch with one leading axis."""
        parts = {name: part.reshape(len(part), -1) for name, part in split(self.space, actions, "action").items()}
        blank, (centre, radius) = self.zeros((len(next(iter(parts.values()))),)), self.continuous_scale()
        discrete = jnp.concatenate([blank.discrete[:, :0], *(parts[name] for name in self._discrete)], axis=-1)
        continuous = jnp.concatenate([blank.continuous[:, :0], *(parts[name] for name in self._boxes)], axis=-1)
        return Action(discrete - self._starts, (continuous - centre) / np.where(radius > 0, radius, 1))

    def as_vector(self, action: Action) -> jax.Array:
        """The action as a network's input: each branch one-hot, and then the continuous part."""
        chosen = [jax.nn.one_hot(action.discrete[:, branch], size) for branch, size in enumerate(self.branches)]
        return jnp.concatenate([*chosen, action.continuous], axis=-1)

    def for_env(self, action: Action) -> Any:
        """The action as the environment takes it: nested like the space, offset, and inside the bounds."""
        centre, radius = self.continuous_scale()
        scaled = jnp.clip(centre + radius * action.continuous, np.float32(self._low), np.float32(self._high))
        parts = _split_parts(action.discrete + self._starts, self._discrete) | _split_parts(scaled, self._boxes)
        for name in sorted(self._boxes.keys() - self._floats):
            parts[name] = jnp.round(parts[name]).astype(jnp.int32)
        return join(self.space, parts, "action")

    def for_each_part(self, make: Callable[[tuple[int, ...], DTypeLike], object]) -> Any:
        """`make(shape, dtype)` for each part of what `for_env` gives one agent, nested like it."""
        dtypes = {name: np.float32 if name in self._floats else np.int32 for name in self.parts}
        parts = {name: make(shape_of(part), dtypes[name]) for name, part in self.parts.items()}
        return join(self.space, parts, "action")

    def pick(self, actions: Any, index: int, integer: type[int] = int) -> Any:
        """One agent's action from a NumPy batch in the form of `for_env`, in the types that its space declares."""
        if "action" in self.parts:  # not nested
            return _as_declared(self.space, actions[index], integer)
        parts = split(self.space, actions, "action")
        picked = {name: _as_declared(part, parts[name][index], integer) for name, part in self.parts.items()}
        return join(self.space, picked, "action")

    def as_declared(self, actions: Any, rows: np.ndarray) -> Any:
        """Those `rows` of a NumPy batch in the form of `for_env`, in the types that the space declares."""
        parts = split(self.space, actions, "action")
        return join(self.space, {name: _cast(part, parts[name][rows]) for name, part in self.parts.items()}, "action")

    def picker(self, actions: Any) -> Callable[[int], Any]:
        """`pick` for an environment, bound to arrays whose contents change."""
        if isinstance(self.space, spaces.Discrete):
            return lambda index: Index(actions.item(index))
        return lambda index: self.pick(actions, index, Index)

    def in_blocks(self, flat: ArrayT, fill: float, xp: ModuleType = jnp) -> tuple[ArrayT, ...]:
        """`[..., mask_width]` as blocks of `[..., branch, widest branch]`, with narrower branches padded by `fill`."""
        if len(self.blocks) == 1:
            return (_pad_branches(flat, self.branches, fill, xp),)
        parts = xp.split(flat, np.cumsum([sum(sizes) for sizes in self.blocks[:-1]]), axis=-1)
        return tuple(_pad_branches(part, sizes, fill, xp) for part, sizes in zip(parts, self.blocks, strict=True))

    def blocked_branches(self, mask: ArrayT, xp: ModuleType = jnp) -> ArrayT:
        """`[..., branch]`: which branches have every action forbidden."""
        return xp.concatenate([~block.any(-1) for block in self.in_blocks(mask, False, xp)], axis=-1)

    def unblock(self, mask: ArrayT, blocked: ArrayT) -> ArrayT:
        """The mask with everything allowed in the blocked branches."""
        return mask | blocked[..., np.repeat(np.arange(len(self.branches)), self.branches)]

    def read_mask(self, mask: object, batch: tuple[int, ...], xp: ModuleType = jnp) -> Any:
        """A user's mask as `[*batch, mask_width]` booleans.

        `mask` is one array with the branches end to end, or a tuple or dict of arrays nested like the space.
        """
        if mask is None:
            return xp.ones((*batch, self.mask_width), bool)
        if not batch and isinstance(mask, list):  # with a batch, a list would run over the slots
            mask = tuple(mask)
        pieces = [xp.asarray(piece) for piece in _mask_pieces(mask)]
        if len(pieces) == len(self._discrete):
            pieces = [
                _expand_binary_mask(*pair, batch, xp) for pair in zip(pieces, self._discrete.values(), strict=True)
            ]
        if pieces and all(p.ndim > len(batch) and p.shape[: len(batch)] == batch for p in pieces):
            flat = xp.concatenate([piece.reshape(*batch, -1) for piece in pieces], axis=-1)
            if flat.shape[-1] == self.mask_width:
                return flat > 0  # so a mask of 0 and -inf, made for adding to logits, is refused and not inverted
        raise ContractError(
            f"action_mask has shape {' + '.join(str(piece.shape) for piece in pieces)}, but the action "
            f"branches {self.branches} need shape {(*batch, self.mask_width)}."
        )


def _blocks(branches: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Runs of branches that are padded to one width. A single block is fastest, unless it is mostly padding."""
    blocks: list[list[int]] = [[]]
    widest = total = 0
    for size in branches:
        widest, total = max(widest, size), total + size
        if (len(blocks[-1]) + 1) * widest > max(2 * total, _SMALL_BLOCK):
            blocks.append([])
            widest = total = size
        blocks[-1].append(size)
    return [tuple(block) for block in blocks]


def _pad_branches(flat: ArrayT, branches: tuple[int, ...], fill: float, xp: ModuleType) -> ArrayT:
    widest = max(branches, default=1)
    if all(size == widest for size in branches):
        return flat.reshape(*flat.shape[:-1], len(branches), widest)
    is_real, starts = np.arange(widest) < np.array(branches)[:, None], np.cumsum(branches) - branches
    if xp is jnp and backend().is_accelerator:  # a gather's gradient is a scatter, which takes four kernels
        padded = jnp.pad(flat, [(0, 0)] * (flat.ndim - 1) + [(0, widest)])
        return xp.where(is_real, jnp.stack([padded[..., start : start + widest] for start in starts], axis=-2), fill)
    return xp.where(is_real, flat[..., np.where(is_real, starts[:, None] + np.arange(widest), 0)], fill)


def _as_declared(space: spaces.Space, value: np.ndarray, integer: type[int]) -> int | np.ndarray:
    return integer(value) if isinstance(space, spaces.Discrete) else _cast(space, value)


def _cast(space: spaces.Space, value: np.ndarray) -> np.ndarray:
    if isinstance(space, spaces.Box) and space.dtype == np.float64:  # a bound rounded to float32 can lie outside
        return np.asarray(np.clip(value.astype(np.float64), space.low, space.high))
    return np.array(value, space.dtype)


def _expand_binary_mask(piece: ArrayT, space: spaces.Space, batch: tuple[int, ...], xp: ModuleType) -> ArrayT:
    """Gymnasium's mask of a MultiBinary has one number for each bit: the value that it must take, or 2 if free."""
    if isinstance(space, spaces.MultiBinary) and piece.shape == (*batch, *shape_of(space)) and piece.dtype.kind in "iu":
        return xp.stack([piece != 1, piece != 0], axis=-1)
    return piece


def _mask_pieces(mask: object) -> list[object]:
    if isinstance(mask, Mapping):
        mask = tuple(mask[key] for key in sorted(mask, key=lambda key: str(plain_key(key))))
    if isinstance(mask, tuple) and not any(np.isscalar(part) for part in mask):
        return [piece for part in mask if part is not None for piece in _mask_pieces(part)]
    return [mask]


def _split_parts(values: jax.Array, parts: Mapping[str, spaces.Space]) -> dict[str, jax.Array]:
    """The last axis of `values`, split among `parts` and shaped like them."""
    pieces, start = {}, 0
    for name, part in parts.items():
        pieces[name] = values[..., start : start + size_of(part)].reshape(values.shape[:-1] + shape_of(part))
        start += size_of(part)
    return pieces


def _end_to_end(arrays: Iterable[np.ndarray], dtype: DTypeLike) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *map(np.ravel, arrays)], dtype=dtype)
