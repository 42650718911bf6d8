"""Refusing a run that cannot work, before anything compiles."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from jaxrl.commands.memory import OWN_BYTES, estimate_bytes
from jaxrl.errors import ConfigError, JaxrlError, first_line
from jaxrl.runtime.host_memory import host_memory
from jaxrl.slots.spec import WorldSpec
from jaxrl.training.setup import Setup

_ADVICE = "Lower env.num_envs, ppo.rollout_length, network.hidden, ppo.minibatch_size or the world's capacity."


def check_memory(setup: Setup, device: Any, num_worlds: int, runs: int = 1) -> None:
    needed = runs * estimate_bytes(setup, num_worlds) + OWN_BYTES * (device.platform == "cpu")
    available = memory_of(device)
    if needed > available:
        kind = device.platform.upper()
        raise ConfigError(
            f"This run needs about {needed / 1e9:,.1f} GB, and the {kind} has {available / 1e9:,.1f} GB. {_ADVICE}"
        )


def check_growth(setup: Setup, spec: WorldSpec, device: Any, num_worlds: int) -> None:
    """Before Python worlds gain slots."""
    try:
        check_memory(replace(setup, spec=spec), device, num_worlds)
    except ConfigError as error:
        slots = ", ".join(f"{group.capacity:,} for '{name}'" for name, group in spec.groups.items())
        raise JaxrlError(
            f"The worlds need more slots ({slots}). {error} If agents should not pile up, check that those who leave "
            "are terminated; env.capacity sets a limit."
        ) from None


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    """The estimate cannot see what an environment or an encoder allocates as it runs."""
    try:
        yield
    except MemoryError as error:
        raise JaxrlError(f"The machine ran out of memory ({first_line(error) or 'MemoryError'}). {_ADVICE}") from None
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise ConfigError(f"The device ran out of memory ({first_line(error)}). {_ADVICE}") from None


@contextmanager
def explaining_the_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            raise ConfigError(f"{error.strerror}: {error.filename}") from None
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise JaxrlError(f"Could not write in {folder}: {error.strerror}. Make room and go on with --resume.") from None


def memory_of(device: Any) -> int:
    return (device.memory_stats() or {}).get("bytes_limit") or host_memory()
