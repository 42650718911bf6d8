"""The measured time of each kernel of an update, beside the counts that the time model uses."""

import csv
import gzip
import json
import re
from collections import defaultdict
from pathlib import Path

from accelerators.hlo import Module

HLO_FILE = "step.hlo.txt"


def write_kernel_table(trace: Path, path: Path) -> float:
    """From a folder that has a profile and its program's HLO. Returns the share of the time that it could match."""
    module = Module((trace / HLO_FILE).read_text(encoding="utf-8"))
    counted = {_symbol(kernel.name): kernel for kernel in module.kernels(occupancy=1)}
    measured = _durations(max(trace.rglob("perfetto_trace.json.gz")))
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file)
        rows.writerow(["kernel", "launches", "mean_seconds", "phase", "part", "bytes", "flops", "bfloat16_flops"])
        for name, times in sorted(measured.items(), key=lambda item: -sum(item[1])):
            kernel = counted.get(name)
            counts = kernel and [kernel.phase, kernel.part, kernel.bytes, kernel.flops.total(), kernel.flops["bf16"]]
            rows.writerow([name, len(times), sum(times) / len(times), *(counts or [""] * 5)])
    matched = sum(sum(times) for name, times in measured.items() if name in counted)
    return matched and matched / sum(map(sum, measured.values()))


def _symbol(name: str) -> str:
    """A kernel is named after its instruction."""
    return re.sub(r"\W", "_", name)


def _durations(path: Path) -> dict[str, list[float]]:
    """By kernel. A card's kernels are on its streams, and a CPU has none. In a CUDA graph, `hlo_op` names the graph."""
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    threads = (event for event in events if event.get("name") == "thread_name")
    streams = {(event["pid"], event["tid"]) for event in threads if event["args"]["name"].startswith("Stream")}
    durations = defaultdict[str, list[float]](list)
    for event in events:
        if "hlo_op" in event.get("args", {}) and (not streams or (event["pid"], event["tid"]) in streams):
            durations[_symbol(event["name"])].append(event.get("dur", 0) / 1e6)
    return durations
