"""The block of memory that the trainer and its workers share."""

import shutil
from contextlib import suppress
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

from jaxrl.errors import ConfigError


class Block(SharedMemory):
    def close(self) -> None:
        """Arrays may still look into it, and then the mapping goes when the last of them does."""
        with suppress(BufferError):
            super().close()


def new_block(size: int) -> Block:
    # Linux hands out more than /dev/shm holds, and kills the process that first touches the excess.
    if Path("/dev/shm").is_dir() and size > (free := shutil.disk_usage("/dev/shm").free):
        raise ConfigError(
            f"The workers need {size / 1e6:,.0f} MB of shared memory, and /dev/shm has {free / 1e6:,.0f} MB free. "
            "Enlarge it (in Docker, --shm-size), lower env.num_envs, or set env.workers=0."
        )
    return Block(create=True, size=size)
