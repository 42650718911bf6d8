"""`metrics.jsonl` and its TensorBoard twin."""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from jaxrl.storage.run_folder import METRICS_FILE


class MetricsLog:
    """Opened after `update` updates and `decisions` decisions. What a crashed run logged later is dropped."""

    def __init__(self, run_dir: Path, update: int, decisions: int) -> None:
        _truncate(run_dir / METRICS_FILE, update)
        self._lines = (run_dir / METRICS_FILE).open("a", encoding="utf-8")
        # Not SummaryWriter: it rewrites names that are not ASCII, and its thread hides a full disk.
        self._events = RecordWriter(str(run_dir.resolve() / f"events.out.tfevents.{time.time_ns()}.jaxrl"))
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=decisions + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, metrics: Mapping[str, Any]) -> None:
        line = strict(metrics)
        self._lines.write(json.dumps(line, allow_nan=False) + "\n")
        self._lines.flush()
        values = [Summary.Value(tag=key, simple_value=value) for key, value in line.items() if value is not None]
        self._add_event(step=metrics["decisions"], summary=Summary(value=values))

    def close(self) -> None:
        try:
            self._lines.close()
        finally:
            self._events.close()

    def _add_event(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()


def strict(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """With None for whatever is not finite."""
    return {key: value if value is not None and math.isfinite(value) else None for key, value in metrics.items()}


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    with (run_dir / METRICS_FILE).open("rb") as file:
        return [metrics for line in file if (metrics := _parse(line))]


def _truncate(path: Path, update: int) -> None:
    """Cut the file before the first line that is torn, or later than `update`."""
    if not path.is_file():
        return
    with path.open("r+b") as file:
        end = 0
        for line in file:
            if not line.endswith(b"\n") or _parse(line).get("update", 0) > update:
                break
            end += len(line)
        file.truncate(end)


def _parse(line: bytes) -> dict[str, Any]:
    """Empty for a damaged line, which is no reason to lose the good ones around it."""
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError):
        return {}
