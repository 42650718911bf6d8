"""GPUs as XLA's compiler needs them described, from NVIDIA's data sheets and CUDA's table of compute capabilities."""

from dataclasses import dataclass

_CUDA, _CUDNN = "13.0.0", (9, 12)


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    threads: int  # this and the next two are for each multiprocessor
    float_units: int
    shared_bytes: int
    cache_bytes: int
    memory_bytes: int
    bytes_a_second: int
    gigahertz: float

    def target_config(self) -> str:
        """XLA's `GpuTargetConfigProto`, as text."""
        major, minor = self.capability
        extension = "feature_extension: ACCELERATED_FEATURES" * (major >= 9)
        device = {
            "name": f'"{self.name}"',
            "cuda_compute_capability": f"{{ major: {major} minor: {minor} {extension} }}",
            "core_count": self.multiprocessors,
            "fpus_per_core": self.float_units,
            "clock_rate_ghz": self.gigahertz,
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "threads_per_core_limit": self.threads,
            "registers_per_core_limit": 65536,
            "registers_per_block_limit": 65536,
            "shared_memory_per_core": self.shared_bytes,
            "shared_memory_per_block": 48 << 10,
            "shared_memory_per_block_optin": self.shared_bytes - 1024 * (major >= 8),
            "l2_cache_size": self.cache_bytes,
            "device_memory_size": self.memory_bytes,
            "memory_bandwidth": self.bytes_a_second,
            "dnn_version": '"{}.{}.0"'.format(*_CUDNN),
        }
        for axis, blocks, threads in zip("xyz", (2**31 - 1, 65535, 65535), (1024, 1024, 64), strict=True):
            device |= {f"block_dim_limit_{axis}": blocks, f"thread_dim_limit_{axis}": threads}
        device |= {f"{part}_version": f'"{_CUDA}"' for part in ("driver", "runtime", "compile_time_toolkit")}
        fields = " ".join(f"{key}: {value}" for key, value in device.items())
        cudnn = "dnn_version_info {{ major: {} minor: {} }}".format(*_CUDNN)
        return f'gpu_device_info {{ {fields} }} {cudnn} platform_name: "CUDA" device_description_str: "{self.name}"'


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 2048, 128, 228 << 10, 50 << 20, 79 << 30, 3352 * 10**9, 1.7),
    "t4": Card("Tesla T4", (7, 5), 40, 1024, 64, 64 << 10, 4 << 20, 15 << 30, 320 * 10**9, 1.59),
}
