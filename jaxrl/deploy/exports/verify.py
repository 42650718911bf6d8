"""Holding an export to the trained policy, over made-up lives."""

from collections.abc import Callable, Collection
from functools import partial

import jax
import numpy as np
from gymnasium import spaces

from jaxrl.arrays.moments import Moments
from jaxrl.deploy.exports.interface import LOG_PROBS, MASK, MEAN, MEMORY_IN, MEMORY_OUT, Tensors, input_types, tick
from jaxrl.policy.inputs import ATTENTION, CNN, Input
from jaxrl.policy.model import Model, Weights
from jaxrl.slots.actions import ActionLayout
from jaxrl.slots.spaces import choices_of, shape_of, stored_dtype

_BIRTH_CHANCE = 0.2
_TIE = 1e-3  # two choices this close may come out either way


def largest_difference(
    model: Model,
    weights: Weights,
    exported: Callable[[Tensors], Tensors],
    batch: int = 7,
    ticks: int = 100,
    absent: Collection[str] = (),
) -> float:
    """Over all outputs but the `absent`, and relative to those larger than 1. Each side carries its own memory."""
    rng, trained, types = np.random.default_rng(0), jax.jit(partial(tick, model)), input_types(model)
    memories, largest = [np.zeros((batch, model.memory_sizes[0]), np.float32)] * 2, 0.0
    for _ in range(ticks):
        inputs = {
            name: _observations(rng, part, weights.obs_moments.get(name), batch)
            for name, part in model.inputs.items()
            if name in types
        }
        if MASK in types:
            inputs[MASK] = (rng.random((batch, model.group.actions.mask_width)) < 0.7).astype(np.float32)
        goes_on = rng.random((batch, 1)) >= np.linspace(_BIRTH_CHANCE, 0, batch)[:, None]  # short lives and long
        ours = jax.device_get(trained(weights, inputs | {MEMORY_IN: memories[0] * goes_on}))
        theirs = jax.device_get(exported(inputs | {MEMORY_IN: memories[1] * goes_on}))
        theirs |= {name: ours[name] for name in absent if name in ours}
        memories = [ours[MEMORY_OUT], theirs[MEMORY_OUT]]
        largest = max(largest, _difference(ours, theirs, model.group.actions))
    return largest


def _difference(ours: Tensors, theirs: Tensors, layout: ActionLayout) -> float:
    largest, is_clear = 0.0, _has_no_tie(ours, layout)
    for name, expected in ours.items():
        if not expected.size:
            continue
        if name not in theirs or theirs[name].shape != expected.shape:
            return np.inf
        error = np.abs(theirs[name] - expected.astype(np.float64)) / np.maximum(np.abs(expected), 1)
        error = error[is_clear] if np.issubdtype(expected.dtype, np.integer) else error
        largest = max(largest, np.nan_to_num(error, nan=np.inf).max(initial=0))
    return float(largest)


def _has_no_tie(outputs: Tensors, layout: ActionLayout) -> np.ndarray:
    is_clear = np.ones(len(outputs[MEMORY_OUT]), bool)
    for log_probs in layout.in_blocks(outputs[LOG_PROBS], -np.inf, np) if layout.branches else ():
        is_clear &= ((log_probs > log_probs.max(-1, keepdims=True) - _TIE).sum(-1) == 1).all(-1)
    if layout.continuous_size:  # an integer Box is rounded
        is_clear &= (np.abs(outputs[MEAN] % 1 - 0.5) > _TIE).all(-1)
    return is_clear


def _observations(rng: np.random.Generator, part: Input, moments: Moments | None, batch: int) -> np.ndarray:
    """Spread like those that the policy was trained on."""
    space, shape = part.space, (batch, *shape_of(part.space))
    if not isinstance(space, spaces.Box):
        sizes, starts = choices_of(space)
        return (starts + rng.integers(sizes, size=(batch, len(sizes)))).reshape(shape).astype(np.int32)
    if space.dtype == np.uint8:
        values = rng.integers(space.low, space.high, shape, endpoint=True).astype(float)
    else:
        mean, spread = np.array((0.0, 1.0) if moments is None else (moments.mean, np.sqrt(moments.variance)))
        if part.form == CNN and moments is not None:
            by_channel = [1 if axis in part.axes[:2] else size for axis, size in enumerate(shape[1:])]
            mean, spread = mean.reshape(by_channel), spread.reshape(by_channel)
        values = np.ones(shape)
        features = values[..., :-1] if part.is_sequence else values
        features[...] = mean + spread * rng.normal(size=features.shape)
    if part.form == ATTENTION:
        values *= rng.random((*shape[:2], 1)) < rng.random((batch, 1, 1)) ** 2
    return values.astype(stored_dtype(space))
