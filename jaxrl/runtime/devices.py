"""Setting JAX up as the config asks: the device to run on, and the compilation cache."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxrl.errors import ConfigError, first_line
from jaxrl.runtime.backend import backend


def find_device(platform: str) -> Any:
    """The first device of `platform`. For `auto`, JAX prefers a TPU or a GPU to the CPU."""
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
        raise ConfigError(f"{problem} {_way_to(platform)}, or set platform=auto.") from None


def _way_to(platform: str) -> str:
    if platform == "gpu" and sys.platform == "win32":
        return "JAX reaches a GPU on Windows only through WSL2. Install jaxrl there with the extra cuda"
    if sys.platform != "linux":
        return f"JAX has no {platform.upper()} build for this system. Train on Linux"
    extra = {"gpu": "cuda12"}.get(platform, platform)
    return f'Install its plug-in (pip install "jax[{extra}]=={jax.__version__}")'


def find_devices(platform: str, most: int | None) -> list[Any]:
    """Of all processes, in their order, and at `most` that many of each."""
    found = jax.devices(find_device(platform).platform)
    processes = sorted({device.process_index for device in found})
    return [
        device for index in processes for device in [device for device in found if device.process_index == index][:most]
    ]


def describe_device(device: Any) -> str:
    if device.platform != "cpu":
        return f"{device.platform.upper()} ({device.device_kind})"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"CPU ({cores} core{'' if cores == 1 else 's'})"


def jit_for_once(function: Callable[..., Any], **options: Any) -> Any:
    """For what runs once a run: on a CPU, optimising it would take far longer than running it."""
    return jax.jit(function, compiler_options={} if backend().is_accelerator else _quick_on_cpu(), **options)


@cache
def _quick_on_cpu() -> dict[str, Any]:
    options: dict[str, Any] = {"xla_backend_optimization_level": 0}
    # Three times quicker again, where XLA still has them.
    older_emitters: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False}
    with suppress(jax.errors.JaxRuntimeError):
        jax.jit(lambda: None).lower().compile(older_emitters)
        options |= older_emitters
    return options


def use_compilation_cache() -> None:
    """Keep compiled programs between runs, unless the user has set up JAX's cache or turned it off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl" / "compiled"
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return  # without a home folder, every run compiles afresh
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        compilation_cache.reset_cache()  # JAX decides about its cache at the first compilation, which may be past
