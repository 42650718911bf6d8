"""A CPU as a device for each core. The network's products are too small for XLA to share one between cores."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax

from jaxrl.runtime.host_memory import cgroup_files

_MOST_DEVICES = 16


def usable_cores(root: Path = Path("/")) -> int:
    """A container may see all of its machine's, and be given the time of a few."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for path in cgroup_files(root, "cpu", "cpu.max", "cpu.cfs_quota_us"):
        with suppress(OSError, ValueError):  # absent, or "max"
            quota, *period = map(int, path.read_text().split())
            if quota > 0:
                counts.append(max(quota // (period or [int(path.with_name("cpu.cfs_period_us").read_text())])[0], 1))
    return min(counts)


@cache
def split_cpu() -> bool:
    """Whether it did. It leaves alone a JAX that has started, has been told a number, or is part of a cluster."""
    is_told = jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device" in os.environ.get("XLA_FLAGS", "")
    if is_told or jax.distributed.is_initialized():
        return False
    try:
        jax.config.update("jax_num_cpu_devices", min(usable_cores(), _MOST_DEVICES))
    except RuntimeError:
        return False
    return True
