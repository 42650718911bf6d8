"""Refusing a run that will not fit in memory, before anything compiles. The factors were measured on a CPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import jax
from gymnasium import spaces

from jaxrl.errors import ConfigError, JaxrlError, first_line
from jaxrl.policy.encoders import Attention, Embedding
from jaxrl.policy.inputs import ATTENTION, CNN, EMBEDDING, Input
from jaxrl.policy.model import Model
from jaxrl.rollout.trajectory import Decision, window_count
from jaxrl.runtime.backend import backend
from jaxrl.runtime.devices import find_device, host_memory
from jaxrl.slots.spaces import choices_of
from jaxrl.slots.spec import WorldSpec
from jaxrl.training.setup import Setup

_ADVICE = "Lower env.num_envs, ppo.rollout_length, network.hidden, ppo.minibatch_size or the world's capacity."
RUNTIME_BYTES = 700_000_000  # of Python, JAX and its compiler, on the host
_BOOKKEEPING_BYTES = 100  # flags, rewards, targets and indices, for each slot on each tick
_WEIGHT_COPIES = 8  # gradients, Adam's moments, the best policy, and the copies being saved
# Floats that a decision in a minibatch takes, with their gradients, for each...
_HIDDEN_UNIT = 40
_LOGIT = 7
_FEATURE = 2
_PIXEL, _PIXEL_WITHOUT_PATCHES = 9, 4  # of each channel
_ENTITY = 9 * Attention.HEADS * Attention.HEAD_WIDTH


def check_memory(setup: Setup, runs: int = 1, num_worlds: int | None = None) -> None:
    device, layout = find_device(setup.config.platform), setup.collector.layout
    # A CPU's devices share one memory, and Python worlds are all collected on the first device.
    is_shared = device.platform == "cpu" or not setup.collector.is_compiled
    needed = runs * estimate_bytes(setup, num_worlds or (layout.rows if is_shared else layout.each))
    needed += RUNTIME_BYTES * (device.platform == "cpu")
    available = memory_of(device)
    if needed > available:
        kind = device.platform.upper()
        raise ConfigError(
            f"This run needs about {needed / 1e9:,.1f} GB, and the {kind} has {available / 1e9:,.1f} GB. {_ADVICE}"
        )


def check_growth(setup: Setup, spec: WorldSpec) -> None:
    """Before Python worlds gain slots."""
    try:
        check_memory(replace(setup, spec=spec), num_worlds=setup.collector.worlds.count)
    except ConfigError as error:
        slots = ", ".join(f"{group.capacity:,} for '{name}'" for name, group in spec.groups.items())
        raise JaxrlError(
            f"The worlds need more slots ({slots}). {error} If agents should not pile up, check that those who leave "
            "are terminated; env.capacity sets a limit."
        ) from None


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """The estimate cannot see what an environment or an encoder allocates as it runs."""
    try:
        yield
    except MemoryError as error:
        raise JaxrlError(f"The machine ran out of memory ({first_line(error) or 'MemoryError'}). {_ADVICE}") from None
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise ConfigError(f"The device ran out of memory ({first_line(error)}). {_ADVICE}") from None


def memory_of(device: jax.Device) -> int:
    return (device.memory_stats() or {}).get("bytes_limit") or host_memory()


def estimate_bytes(setup: Setup, num_worlds: int) -> int:
    total, self_play = 0, setup.config.self_play
    pool = self_play.pool_size + 1 if self_play.enabled else 0
    for name, group in setup.groups.items():
        model, ppo = group.model, group.ppo
        slots = num_worlds * model.group.capacity
        stored = jax.eval_shape(lambda model=model: Decision.zeros(model, ()).for_storing(model))
        decision = _bytes(stored) + setup.collector.keeps_next_obs * _bytes(stored.obs)
        minibatch = max(min(ppo.minibatch_size, slots * ppo.rollout_length), group.row_length)
        not_kept = ppo.rollout_length - window_count(ppo.rollout_length, setup.strides.get(name, 1))
        rollout = (ppo.rollout_length + 4) * (decision + _BOOKKEEPING_BYTES) - not_kept * _bytes(stored.memory)
        total += slots * rollout * (3 if ppo.overlap else 1)  # the one being played, its copy, and the one before
        total += 4 * ppo.epochs * slots * ppo.rollout_length // group.row_length  # each epoch's order of the rows
        total += minibatch * (decision + 4 * _activations(model))
        total += (_WEIGHT_COPIES + 3 * pool) * _bytes(model.weight_types())
    return total


def _activations(model: Model) -> int:
    towers = 1 if model.config.critic == "shared" else 2
    logits = sum(len(block) * max(block, default=0) for block in model.group.actions.blocks)
    return _HIDDEN_UNIT * model.config.hidden + _LOGIT * logits + towers * sum(map(_to_encode, model.inputs.values()))


def _to_encode(part: Input) -> int:
    size = math.prod(part.prepared_shape)
    if part.form == CNN:
        return size * (_PIXEL_WITHOUT_PATCHES if backend().is_accelerator else _PIXEL)
    if part.form == ATTENTION:
        return part.prepared_shape[0] * _ENTITY + size * _FEATURE
    if not isinstance(part.space, spaces.Box):
        size = size * Embedding.WIDTH if part.form == EMBEDDING else int(choices_of(part.space)[0].sum())
    return size * _FEATURE


def _bytes(tree: object) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
