"""Checkpoints: folders that appear whole or not at all, and are verified before they are trusted.

checkpoints/000120/          named after its update
    meta.json                the format version, and all that is not an array
    ITEM/                    an Orbax checkpoint of named arrays, for each item
    checksums.json           the CRC-32 of every other file
"""

import json
import logging
import os
import shutil
import sys
import zlib
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxrl.errors import ConfigError, JaxrlError
from jaxrl.runtime import cluster
from jaxrl.storage.state_dict import StateDict

FORMAT_VERSION = 2
_CHECKSUMS = "checksums.json"
_UNFINISHED = ".unfinished"


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax logs a traceback for each failure that it also raises, and on every save that it has no OCDBT to merge."""
    return "orbax" not in record.pathname or not (record.exc_info or "OCDBT" in str(record.msg))


logging.getLogger("absl").addFilter(_is_news)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    meta: dict[str, Any]

    @property
    def run_dir(self) -> Path:
        return self.path.parents[1]

    def read(self, item: str) -> StateDict:
        """Whole, however it was spread when it was saved, and without waiting for other processes."""
        folder, handler = epath.Path((self.path / item).resolve()), _handler()
        as_numpy = dict.fromkeys(handler.metadata(folder).tree, ocp.RestoreArgs(restore_type=np.ndarray))
        stored = handler.restore(folder, args=ocp.args.PyTreeRestore(restore_args=as_numpy))
        return {unquote(name): array for name, array in stored.items()}


def saved_in(run_dir: Path) -> list[Path]:
    """Oldest first."""
    found = (path for path in (run_dir / "checkpoints").glob("*") if path.name.isdecimal())
    return sorted(found, key=lambda path: int(path.name))


def open_latest(run_dir: Path) -> Checkpoint:
    """The newest whole checkpoint. Any newer, damaged one is named on standard error and left in place."""
    saved = saved_in(run_dir)
    if not saved:
        problem = "holds no checkpoint" if run_dir.is_dir() else "is not a run folder"
        raise ConfigError(f"{run_dir} {problem}.")
    for path in reversed(saved):
        meta = _read_meta(path)  # first: a later format may be laid out in another way, which is not damage
        if (damage := _find_damage(path)) is None:
            return Checkpoint(path, meta)
        print(f"The checkpoint {path} is damaged ({damage}). Trying the one before.", file=sys.stderr)
    raise ConfigError(f"Every checkpoint in {run_dir} is damaged.")


def open_given(path: Path) -> Checkpoint:
    """`path` is one checkpoint's folder, or a run's."""
    if not (path.name.isdecimal() and path.resolve().parent.name == "checkpoints") or (path / "checkpoints").is_dir():
        return open_latest(path)
    if not path.is_dir():
        kept = ", ".join(saved.name for saved in saved_in(path.resolve().parents[1])) or "none"
        raise ConfigError(f"There is no checkpoint {path}. The run keeps: {kept}.")
    meta = _read_meta(path)
    if damage := _find_damage(path):
        raise ConfigError(f"The checkpoint {path} is damaged ({damage}).")
    return Checkpoint(path.resolve(), meta)


def set_aside_newer(checkpoint: Checkpoint) -> None:
    """Move the damaged checkpoints that `open_latest` passed over out of a resumed run's way."""
    for path in saved_in(checkpoint.run_dir):
        if int(path.name) > int(checkpoint.path.name):
            shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
            path.rename(path.with_suffix(".damaged"))


class CheckpointWriter:
    """Writes in the background, one checkpoint at a time. A failure is raised by the next call.

    Several processes write each checkpoint together, and at once: they can only meet in their main threads.
    """

    def __init__(self, run_dir: Path, keep: int) -> None:
        self._run_dir, self._keep = run_dir.resolve(), keep
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None

    def save(self, update: int, meta: Mapping[str, Any], items: Mapping[str, StateDict]) -> None:
        self.wait()
        text = json.dumps({"format_version": FORMAT_VERSION, **meta}, indent=1)
        if cluster.process_count() > 1:
            self._write(f"{update:06d}", text, items)
        else:
            self._pending = self._thread.submit(self._write, f"{update:06d}", text, items)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()

    def _write(self, name: str, meta: str, items: Mapping[str, StateDict]) -> None:
        folder = self._run_dir / "checkpoints"
        draft = folder / (name + _UNFINISHED)
        try:
            if cluster.is_leader():
                _remove_unfinished(folder)
                draft.mkdir(parents=True)
                (draft / "meta.json").write_text(meta, encoding="utf-8")
            cluster.wait_for_all()
            for item, arrays in items.items():
                # Each array becomes a folder, and its name may hold any group's name.
                by_folder = {quote(key, safe=""): array for key, array in arrays.items()}
                ocp.Checkpointer(_handler()).save(draft / item, by_folder)
            if cluster.is_leader():
                self._publish(draft, folder / name)
            cluster.wait_for_all()
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            cluster.raise_if_lost(error)
            reason = getattr(error, "strerror", None) or str(error).split(" [")[0][:200]
            raise JaxrlError(
                f"Could not write a checkpoint in {folder}: {reason}. The earlier ones are whole; "
                "make room and go on with --resume."
            ) from None
        finally:
            if cluster.is_leader():
                _remove_unfinished(folder)

    def _publish(self, draft: Path, path: Path) -> None:
        (draft / _CHECKSUMS).write_text(json.dumps(_checksums(draft)), encoding="utf-8")
        _flush_to_disk(draft)
        draft.rename(path)
        for old in saved_in(self._run_dir)[: -self._keep]:
            old.rename(old.with_suffix(_UNFINISHED))  # half deleted, it must not look like a checkpoint


def _handler() -> Any:
    # Orbax's default store, OCDBT, writes an unreadable checkpoint under a path with brackets in it.
    return ocp.PyTreeCheckpointHandler(use_ocdbt=False)


def _remove_unfinished(folder: Path) -> None:
    for path in folder.glob("*" + _UNFINISHED):
        shutil.rmtree(path, ignore_errors=True)


def _files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*")) if path.is_file()]


def _checksums(folder: Path) -> dict[str, int]:
    return {path.relative_to(folder).as_posix(): zlib.crc32(path.read_bytes()) for path in _files(folder)}


def _flush_to_disk(folder: Path) -> None:
    """Or a power cut could leave the new name on files that were never written."""
    for path in _files(folder):
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def _read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return data if isinstance(data, dict) else {}


def _find_damage(path: Path) -> str | None:
    expected = _read_json(path / _CHECKSUMS)
    if not expected:
        return f"{_CHECKSUMS} is missing or unreadable"
    try:
        actual = _checksums(path)
    except OSError as error:
        return str(error)
    changed = (name for name, checksum in expected.items() if actual.get(name) != checksum)
    return next((f"{unquote(name)} is missing or has changed" for name in changed), None)


def _read_meta(path: Path) -> dict[str, Any]:
    meta = _read_json(path / "meta.json")
    check_version(path, meta.get("format_version"), FORMAT_VERSION)
    return meta


def check_version(path: Path, version: Any, newest: int) -> None:
    if isinstance(version, int) and version > newest:
        raise ConfigError(f"{path} has format version {version}, and this jaxrl reads up to {newest}. Upgrade jaxrl.")
