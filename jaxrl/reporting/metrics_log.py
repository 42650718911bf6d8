"""Writing `metrics.jsonl` and its TensorBoard twin."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from jaxrl.reporting.metrics_file import rewind, strict
from jaxrl.storage.file_names import METRICS_FILE


class MetricsLog:
    """Opened after `update` updates and `decisions` decisions. `last` is that update's line, in case it was lost."""

    def __init__(self, run_dir: Path, update: int, decisions: int, last: Mapping[str, Any] | None = None) -> None:
        has_last = rewind(run_dir, update, decisions)
        self._lines = (run_dir / METRICS_FILE).open("a", encoding="utf-8")
        # Not SummaryWriter: it rewrites names that are not ASCII, and its thread hides a full disk.
        self._events = RecordWriter(str(run_dir.resolve() / f"events.out.tfevents.{time.time_ns()}.jaxrl"))
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=decisions + 1, session_log=SessionLog(status=SessionLog.START))
        if last and not has_last:
            self.write(last)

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
