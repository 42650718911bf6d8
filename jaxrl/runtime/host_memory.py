"""How much memory this process may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def host_memory(root: Path = Path("/")) -> int:
    """The least of the machine's, a container's and a SLURM job's."""
    limits = [psutil.virtual_memory().total]
    for path in cgroup_files(root, "memory", "memory.max", "memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(path.read_text()))
    with suppress(ValueError):
        per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", "0")) * int(os.environ.get("SLURM_CPUS_ON_NODE", "0"))
        limits.append((int(os.environ.get("SLURM_MEM_PER_NODE", "0")) or per_cpu) << 20)
    return min(limit for limit in limits if limit > 0)


def cgroup_files(root: Path, controller: str, of_version_2: str, of_version_1: str) -> Iterator[Path]:
    """For this process's group and each above it."""
    listing, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in listing.read_text().splitlines() if listing.is_file() else ():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                yield mount / folder / of_version_2
            elif controller in controllers.split(","):
                yield mount / controller / folder / of_version_1
