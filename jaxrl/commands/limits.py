"""Refusing a run that cannot work, before anything compiles."""

import errno
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import psutil

from jaxrl.errors import ConfigError, JaxrlError, first_line
from jaxrl.rollout.trajectory import Decision
from jaxrl.training.setup import Setup

_BOOKKEEPING_BYTES = 100  # flags, rewards, targets and indices, for each slot on each tick
_WEIGHT_COPIES = 8  # gradients, Adam's moments, the best policy, and the copies being saved
_ACTIVATIONS = 40  # floats for each hidden unit of each decision in a minibatch, with their gradients
_ADVICE = "Lower env.num_envs, ppo.rollout_length, network.hidden, ppo.minibatch_size or the world's capacity."


def check_memory(setup: Setup, device: Any, num_worlds: int, runs: int = 1) -> None:
    needed, available = runs * estimate_bytes(setup, num_worlds), memory_of(device)
    if needed > available:
        kind = device.platform.upper()
        raise ConfigError(
            f"This run needs about {needed / 1e9:,.1f} GB, and the {kind} has {available / 1e9:,.1f} GB. {_ADVICE}"
        )


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    """The estimate cannot see what an environment or an encoder allocates as it runs."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise ConfigError(f"The device ran out of memory ({first_line(error)}). {_ADVICE}") from None


@contextmanager
def explaining_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise JaxrlError(f"Could not write in {folder}: {error.strerror}. Make room and go on with --resume.") from None


def estimate_bytes(setup: Setup, num_worlds: int) -> int:
    total, self_play = 0, setup.config.self_play
    pool = self_play.pool_size + 1 if self_play.enabled else 0
    for group in setup.groups.values():
        model, ppo = group.model, group.ppo
        slots = num_worlds * model.group.capacity
        stored = jax.eval_shape(lambda model=model: Decision.zeros(model, ()).for_storing(model))
        decision = _bytes(stored) + setup.collector.keeps_next_obs * _bytes(stored.obs)
        minibatch = max(min(ppo.minibatch_size, slots * ppo.rollout_length), group.row_length)
        total += slots * (ppo.rollout_length + 4) * (decision + _BOOKKEEPING_BYTES)
        total += minibatch * (decision + 4 * _ACTIVATIONS * model.config.hidden)
        total += (_WEIGHT_COPIES + 3 * pool) * _bytes(model.weight_types())
    return total


def _bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def memory_of(device: Any) -> int:
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return limit
    container = Path("/sys/fs/cgroup/memory.max")
    text = container.read_text().strip() if container.is_file() else ""
    return min(psutil.virtual_memory().total, int(text) if text.isdecimal() else 2**63)
