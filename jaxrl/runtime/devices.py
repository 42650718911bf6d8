"""The cores and memory that this process may use, the devices that it runs on, and how it compiles for them."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.experimental.compilation_cache import compilation_cache

from jaxrl.errors import ConfigError, first_line
from jaxrl.runtime.backend import backend
from jaxrl.runtime.ptxas import guard_integer_negation

Options = dict[str, str | bool | int]  # for XLA's compiler
_SHORT_RUN = 2_000_000  # decisions
_OLDER_EMITTERS = "xla_cpu_use_fusion_emitters", False  # they compile much faster, into slightly slower code
# The autotuner takes a third of the time to compile.
_GPU_OPTIONS: dict[str, str | bool] = {"xla_gpu_experimental_enable_fusion_autotuner": False}
if jax.__version_info__ >= (0, 11):  # the oldest release on which loops in CUDA graphs have been tested
    # XLA's defaults, which this option replaces, and WHILE: a loop inside a graph does not wait for the host.
    _IN_GRAPHS = "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,WHILE"
    _GPU_OPTIONS["xla_gpu_enable_command_buffer"] = _IN_GRAPHS
_MAX_CPU_DEVICES = 16
_MAX_CACHE_BYTES = 500_000_000


def find_device(platform: str) -> jax.Device:
    """The first device of `platform`. For `auto`, JAX prefers a TPU or a GPU to the CPU."""
    split_cpu()
    guard_integer_negation()
    try:
        found = jax.local_devices()
    except (RuntimeError, AssertionError) as error:  # JAX_PLATFORMS names something that is not there
        asked = jax.config.values["jax_platforms"]
        reason = first_line(error) or "no such device was found"
        raise ConfigError(f"JAX could not start (JAX_PLATFORMS={asked}): {reason}") from None
    if platform == "auto":
        return found[0]
    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError:
        problem = f"platform is {platform}, but JAX found only {describe_device(found[0])}."
        raise ConfigError(f"{problem} {_install_advice(platform)}, or set platform=auto.") from None


def _install_advice(platform: str) -> str:
    if platform == "gpu" and sys.platform == "win32":
        return "JAX reaches a GPU on Windows only through WSL2. Install jaxrl there with the extra cuda"
    if sys.platform != "linux":
        return f"JAX has no {platform.upper()} build for this system. Train on Linux"
    extra = {"gpu": "cuda12"}.get(platform, platform)
    return f'Install its plug-in (pip install "jax[{extra}]=={jax.__version__}")'


def find_devices(platform: str, limit: int | None) -> list[jax.Device]:
    """The devices of all processes, in process order, and at most `limit` from each."""
    found = jax.devices(find_device(platform).platform)
    by_process: dict[int, list[jax.Device]] = {}
    for device in found:
        by_process.setdefault(device.process_index, []).append(device)
    return [device for index in sorted(by_process) for device in by_process[index][:limit]]


def spare_device(used: Sequence[jax.Device]) -> jax.Device | None:
    """Another of this process's, of the same kind."""
    return next((device for device in jax.local_devices(backend=used[0].platform) if device not in used), None)


def describe_device(device: jax.Device) -> str:
    if device.platform != "cpu":
        return f"{device.platform.upper()} ({device.device_kind})"
    cores = usable_cores()
    return f"CPU ({cores} core{'' if cores == 1 else 's'})"


def jit_step(function: Callable[..., object], **options: Any) -> jax.stages.Wrapped:
    """`jax.jit`, with the compiler options that suit a training step on an accelerator."""
    tuned = _supported(*_GPU_OPTIONS.items()) if backend().is_accelerator else {}
    return jax.jit(function, compiler_options=tuned, **options)


def jit_for_once(function: Callable[..., object], level: int = 0, **options: Any) -> jax.stages.Wrapped:
    """`jax.jit` with little optimisation on a CPU, for code that runs once. `level=1` suits a few calls."""
    if backend().is_accelerator:
        return jit_step(function, **options)
    quick: Options = {"xla_backend_optimization_level": level, "xla_llvm_disable_expensive_passes": True}
    if level:  # it compiles beside a run's step, whose first passes should keep a core to themselves
        quick["xla_cpu_parallel_codegen_split_count"] = 1
    return jax.jit(function, compiler_options=quick | _supported(_OLDER_EMITTERS), **options)


def options_for(decisions: int) -> Options:
    """Compiler options for the step of a run of that length. A short run gains more from compiling quickly."""
    return {} if backend().is_accelerator or decisions > _SHORT_RUN else _supported(_OLDER_EMITTERS)


def _supported(*options: tuple[str, str | bool]) -> Options:
    """The options that this release of XLA has, and that the user's XLA_FLAGS do not set."""
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options if name not in flags and _is_known(name, value)}


@cache
def _is_known(name: str, value: str | bool) -> bool:
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def use_compilation_cache() -> None:
    """Keep compiled programs between runs, unless the user has set up JAX's cache or turned it off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl" / "compiled"
        folder.mkdir(parents=True, exist_ok=True)
        _mark_undated_entries(folder)
    except (OSError, RuntimeError):
        return  # without a home folder, every run compiles afresh
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        if settings["jax_compilation_cache_max_size"] == -1 and "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
        compilation_cache.reset_cache()  # JAX decides about its cache at the first compilation, which may have happened


def _mark_undated_entries(folder: Path) -> None:
    """Under a size limit, JAX stores nothing while an entry lacks its access time. An empty one counts as oldest."""
    names = {path.name for path in folder.iterdir()}
    for missing in {name.removesuffix("-cache") + "-atime" for name in names if name.endswith("-cache")} - names:
        (folder / missing).touch()


def usable_cores(root: Path = Path("/")) -> int:
    """A container may see all of its machine's cores, but have a CPU quota of only a few."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for path in _cgroup_files(root, "cpu", "cpu.max", "cpu.cfs_quota_us"):
        with suppress(OSError, ValueError):  # absent, or "max"
            quota, *period = map(int, path.read_text().split())
            if quota > 0:
                counts.append(max(quota // (period or [int(path.with_name("cpu.cfs_period_us").read_text())])[0], 1))
    return min(counts)


@cache
def split_cpu() -> bool:
    """Gives JAX a device per core, since the network's matrix products are too small for XLA to parallelise.

    Returns False, and does nothing, if JAX has started, has been given a device count, or is part of a cluster.
    """
    is_in_flags = "host_platform_device" in os.environ.get("XLA_FLAGS", "")
    if is_in_flags or jax.config.values["jax_num_cpu_devices"] > 0 or jax.distributed.is_initialized():
        return False
    try:
        jax.config.update("jax_num_cpu_devices", min(usable_cores(), _MAX_CPU_DEVICES))
    except RuntimeError:
        return False
    return True


def host_memory(root: Path = Path("/")) -> int:
    """In bytes: the smallest of the machine's memory, a container's limit and a SLURM job's limit."""
    limits = [psutil.virtual_memory().total]
    for path in _cgroup_files(root, "memory", "memory.max", "memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(path.read_text()))
    with suppress(ValueError):
        per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", "0")) * int(os.environ.get("SLURM_CPUS_ON_NODE", "0"))
        limits.append((int(os.environ.get("SLURM_MEM_PER_NODE", "0")) or per_cpu) << 20)
    return min(limit for limit in limits if limit > 0)


def _cgroup_files(root: Path, controller: str, v2_name: str, v1_name: str) -> Iterator[Path]:
    """The file that holds a limit, for this process's cgroup and for each of its ancestors."""
    listing, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in listing.read_text().splitlines() if listing.is_file() else ():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                yield mount / folder / v2_name
            elif controller in controllers.split(","):
                yield mount / controller / folder / v1_name
