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
from jaxrl.policy.model import Model
from jaxrl.ppo.update import row_length
from jaxrl.rollout.trajectory import Decision
from jaxrl.training.trainer import Trainer

_BOOKKEEPING_BYTES = 100  # flags, rewards, targets and indices, for each slot on each tick
_WEIGHT_COPIES = 8  # gradients, Adam's moments, the best policy, and the copies being saved
_ACTIVATIONS = 40  # floats for each hidden unit of each decision in a minibatch, with their gradients
_ADVICE = "Lower env.num_envs, ppo.rollout_length, network.hidden, ppo.minibatch_size or the world's capacity."


def check_memory(trainer: Trainer, device: Any, num_worlds: int, runs: int = 1) -> None:
    needed, available = runs * estimate_bytes(trainer, num_worlds), _memory_of(device)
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


def estimate_bytes(trainer: Trainer, num_worlds: int) -> int:
    total, self_play = 0, trainer.config.self_play
    pool = self_play.pool_size + 1 if self_play.enabled else 0
    for name, model in trainer.learning.items():
        ppo = trainer.ppo[name]
        slots = num_worlds * model.group.capacity
        decision = _decision_bytes(model)
        minibatch = max(min(ppo.minibatch_size, slots * ppo.rollout_length), row_length(model, ppo))
        total += slots * (ppo.rollout_length + 4) * (decision + _BOOKKEEPING_BYTES)
        total += minibatch * (decision + 4 * _ACTIVATIONS * model.config.hidden)
        total += (_WEIGHT_COPIES + 3 * pool) * _bytes(model.weight_types())
    return total


def _decision_bytes(model: Model) -> int:
    return _bytes(jax.eval_shape(lambda: Decision.zeros(model, ())))


def _bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _memory_of(device: Any) -> int:
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return limit
    container = Path("/sys/fs/cgroup/memory.max")
    text = container.read_text().strip() if container.is_file() else ""
    return min(psutil.virtual_memory().total, int(text) if text.isdecimal() else 2**63)
