"""A run's folder: where it is, who holds it, and its `config.yaml`."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from jaxrl.config.load import to_yaml
from jaxrl.config.schema import Config
from jaxrl.envs.registry import LIBRARIES, OBJECT
from jaxrl.errors import ConfigError
from jaxrl.storage.checkpoints import saved_in

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"


def default_run_dir(config: Config, resume: bool) -> Path:
    """`runs/NAME-N`, named after the world: the next free N, or with `resume` the last one used."""
    where, _, name = config.env.id.rpartition(":")
    if where and where.partition(":")[0] not in (*LIBRARIES, OBJECT):  # a factory's name says less than its file's
        name = Path(where).stem if where.endswith(".py") else where.rpartition(".")[2]
    stem = re.sub(r"[^\w.-]+", "_", name)
    suffixes = [path.name.removeprefix(f"{stem}-") for path in Path("runs").glob(f"{stem}-*")]
    last = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
    return Path("runs") / f"{stem}-{max(last, 1) if resume else last + 1}"


def refuse_to_overwrite(run_dir: Path) -> None:
    """A run that failed before its first update has nothing to lose, and does not count."""
    metrics = run_dir / METRICS_FILE
    if saved_in(run_dir) or (metrics.is_file() and metrics.stat().st_size):
        raise ConfigError(f"{run_dir} already holds a run. Add --resume to go on with it, or choose another --run-dir.")


@contextmanager
def hold(run_dir: Path) -> Iterator[None]:
    """Create the folder and keep other trainers out. The system frees the lock however this process ends.

    If nothing is written in it, the folders that were made for it are removed again.
    """
    new_folders = [folder for folder in (run_dir, *run_dir.parents) if not folder.exists()]
    lock, holder = filelock.FileLock(run_dir / ".lock"), run_dir / ".holder"
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
        holder.write_text(f"process {os.getpid()} on {socket.gethostname()}", encoding="utf-8")
    except filelock.Timeout:
        other = "another process"
        with suppress(OSError):
            other = holder.read_text(encoding="utf-8")
        raise ConfigError(f"{run_dir} is in use by {other}. Stop that, or choose another --run-dir.") from None
    except OSError as error:
        raise ConfigError(f"Cannot use {run_dir} as a run folder: {error.strerror}.") from None
    try:
        yield
    finally:
        holder.unlink(missing_ok=True)
        lock.release()
        with suppress(OSError):
            if new_folders and not (run_dir / CONFIG_FILE).exists():
                Path(lock.lock_file).unlink(missing_ok=True)
                for folder in new_folders:
                    folder.rmdir()


def write_config(run_dir: Path, config: Config) -> None:
    """A `config.yaml` that differs is the user's own, or the record of earlier settings: it is kept beside."""
    path, text = run_dir / CONFIG_FILE, to_yaml(config).encode()
    if path.exists() and path.read_bytes() != text:
        copies = (path.with_suffix(f".{number}.yaml") for number in range(1, 1 << 30))
        next(copy for copy in copies if not copy.exists()).write_bytes(path.read_bytes())
    draft = path.with_suffix(".unfinished")
    draft.write_bytes(text)
    draft.replace(path)
