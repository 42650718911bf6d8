"""jaxrl as a module that speaks as `sb3` does, so that two of its configs can take turns."""

import io
import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from typing import Any

import jaxrl


def main(keys: dict[str, Any]) -> None:
    keys, started = {"total_steps": 10**8, "signals.auto": False} | keys, time.perf_counter()

    def report(line: dict[str, Any]) -> None:
        nonlocal started
        print(time.perf_counter() - started, line["decisions"], 0, file=sys.__stdout__, flush=True)
        input()
        started = time.perf_counter()

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        jaxrl.train(run_dir=folder, callback=report, **keys)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
