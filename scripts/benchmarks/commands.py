"""Whole runs, each in a process of its own, timed from the command."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import Findings
from jaxrl.reporting.metrics_file import read_metrics

SCRIPTS = Path(__file__).parents[1]
_EVALUATING, _STARTS = ["eval.every=100k"], 5


def follow_run(arguments: list[str], cache: str) -> Generator[tuple[float, dict[str, Any]], None, None]:
    """The seconds since the command, with each line of metrics as it is written. Closing it ends the run."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(SCRIPTS / "train.py"), *arguments, "--run-dir", folder]
        started, seen, size, log = time.perf_counter(), 0, 0, Path(folder) / "metrics.jsonl"
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"XDG_CACHE_HOME": cache})
        try:
            while True:
                status = process.poll()
                if log.is_file() and size != (size := log.stat().st_size):
                    for line in read_metrics(log.parent)[seen:]:
                        seen += 1
                        yield time.perf_counter() - started, line
                if status:
                    raise subprocess.CalledProcessError(status, command)
                if status == 0:
                    return
                time.sleep(0.1)
        finally:
            process.kill()
            process.wait()


def cost_of_evaluating(found: Findings) -> None:
    """Two whole runs differ by more than this. So it is the later start, plus the longer updates within one run."""
    with tempfile.TemporaryDirectory() as warm:
        for state, cache in (("a cold", None), ("a warm", warm)):
            seconds, lines = zip(*follow_run(_EVALUATING, warm), strict=True)
            gaps, evaluated = np.diff(seconds), np.array(["eval/episodes" in line for line in lines[1:]])
            later = np.median([_first_update(_EVALUATING, cache) - _first_update([], cache) for _ in range(_STARTS)])
            added = later + (gaps[evaluated] - gaps[~evaluated].mean()).sum()
            found.ratio(f"The default run, {state} cache", without := seconds[-1] - added, unit=" s")
            found.ratio(f"What evaluating adds to its start, {state} cache", later, unit=" s")
            found.ratio(
                f"What {evaluated.sum()} evaluations add, {state} cache", 100 * added / without, 10, "%", most=True
            )


def start_up(found: Findings) -> None:
    with tempfile.TemporaryDirectory() as cache:
        for state, target in (("a cold", 15), ("a warm", 5)):
            seconds = _first_update([], cache)
            found.ratio(f"From the command to the first update, {state} cache", seconds, target, " s", most=True)


def _first_update(arguments: list[str], cache: str | None) -> float:
    with tempfile.TemporaryDirectory() as empty, closing(follow_run(arguments, cache or empty)) as lines:
        return next(lines)[0]
