"""What `accelerator_check.py` tries. Each step runs commands, gives what it found, and raises if it fails."""

import json
import math
import os
import statistics
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from accelerators.profile import write_kernel_table

ROOT = Path(__file__).parents[2]
RETURN = 28  # of the default run on a CPU
LOCK = "logs/card.lock"  # held while anything else runs, so that the benchmark times alone
Facts = dict[str, Any]

_TESTS = (
    "arrays/test_loops.py",
    "arrays/test_packed.py",
    "policy/test_distribution.py",
    "policy/test_model.py",
    "ppo/test_invariants.py",
    "ppo/test_known_returns.py",
    "runtime/test_ptxas.py",
    "training/test_accelerator.py",
)
_DESCRIBE = """
import json, platform, flax, jax
device = jax.devices()[0]
versions = {"jax": jax.__version__, "flax": flax.__version__, "python": platform.python_version()}
print(json.dumps({"platform": device.platform, "device": device.device_kind, "devices": jax.device_count()} | versions))
"""
_KERNELS = """
import json
from jaxrl.policy.memory.base import RowShape
from jaxrl.training import kernels
shapes = [RowShape(memory, width, 16) for memory in ("lstm", "mingru") for width in (64, 128) if kernels.has_kernels()]
errors = {f"{shape.memory}_{shape.width}": kernels.kernel_error(shape, 2048) for shape in shapes}
print(json.dumps([errors, kernels.TOLERANCE]))
"""
_ON_A_CPU = """
import sys, jaxrl
from jaxrl.runtime import backend
with backend.using(backend.CPU if sys.argv[2] == "cpu" else backend.ACCELERATOR):  # for the same random draws
    jaxrl.train(sys.argv[1] + "/config.yaml", run_dir="on-cpu", callback=lambda line: True)
"""
_SAME_RULES = 0.01  # rounding changes a few actions. Wrong distances in `arena` lose 12% of its decisions


class Failure(Exception):
    def __init__(self, message: str, facts: Facts | None = None) -> None:
        super().__init__(message)
        self.facts = facts or {}


@dataclass(frozen=True)
class Shell:
    """Runs Python in `folder` until `deadline`, and adds all that it prints to `log`."""

    folder: Path
    log: Path
    deadline: float

    def __call__(self, *arguments: Any, **variables: str) -> str:
        """Returns what it printed, without its warnings."""
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path} | variables
        command, printed = [sys.executable, *map(str, arguments)], self.log.with_suffix(".out")
        with self.log.open("a", encoding="utf-8") as log, printed.open("w", encoding="utf-8") as out:
            process = psutil.Popen(command, cwd=self.folder, env=environment, stdout=out, stderr=log)
            status = _wait(process, self.deadline)
        text = printed.read_text(encoding="utf-8", errors="replace")
        printed.unlink()
        complaint = _last_line(self.log.read_text(encoding="utf-8", errors="replace"))
        with self.log.open("a", encoding="utf-8") as log:
            log.write(text)
        if status is None:
            raise Failure("It ran out of time.")
        if status:
            raise Failure(f"Exit status {status}: {complaint or _last_line(text)}")
        return text


def machine(run: Shell) -> Facts:
    return json.loads(_last_line(run("-c", _DESCRIBE))) | {"cores": os.cpu_count()}


def tests(run: Shell) -> Facts:
    workers = ["-n", max((os.cpu_count() or 1) // 2, 1), "--dist", "worksteal"] if find_spec("xdist") else []
    options = ["-q", "-m", "not slow", "-o", "addopts=--import-mode=importlib", "--as-accelerator", *workers]
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true"  # some compare runs bit by bit
    said = run("-m", "pytest", *options, *(ROOT / "tests" / test for test in _TESTS), XLA_FLAGS=flags)
    return {"summary": _last_line(said)}


def kernels(run: Shell) -> Facts:
    """The largest relative error of each pair of fused kernels, against the plain scan."""
    errors, tolerance = json.loads(_last_line(run("-c", _KERNELS)))
    if not all(error <= tolerance for error in errors.values()):
        raise Failure("They differ from the plain scan.", errors)
    return errors or {"kernels": "none for this device and JAX"}


def first_update(run: Shell, name: str, platform: str) -> Facts:
    """The same world, seed and sizes on a CPU have to play out as they did in the run `name`."""
    run("-c", _ON_A_CPU, name, platform, JAX_PLATFORMS="cpu")
    here, on_cpu = (_metrics(run.folder / folder)[0] for folder in (name, "on-cpu"))
    facts = {key: f"{here[key]:,.0f} against {on_cpu[key]:,.0f}" for key in ("decisions", "deaths", "reward_total")}
    if not all(math.isclose(here[key], on_cpu[key], rel_tol=_SAME_RULES) for key in ("decisions", "deaths")):
        raise Failure("The world follows other rules than on a CPU.", facts)
    return facts


def train(run: Shell, name: str, *arguments: str, least: float | None = RETURN, **variables: str) -> Facts:
    run(ROOT / "scripts" / "train.py", *arguments, "--run-dir", name, **variables)
    lines = _metrics(run.folder / name)
    facts = {
        "decisions": lines[-1]["decisions"],
        "seconds_to_first_update": lines[0]["wall_seconds"],
        "decisions_per_second": statistics.median(line["decisions_per_second"] for line in lines[1:] or lines),
        "return": json.loads(run("-m", "jaxrl", "eval", name, "--episodes", 256, "--json"))["episode_return"],
    }
    if least is not None and facts["return"] < least:
        raise Failure(f"The return is below {least}.", facts)
    return facts


def resume(run: Shell, name: str) -> Facts:
    before = _metrics(run.folder / name)
    run("-m", "jaxrl", "train", "--run-dir", name, "--resume", f"total_steps={before[-1]['decisions'] + 1}")
    if _metrics(run.folder / name)[:-1] != before:
        raise Failure("It did not add one update to those that were there.")
    return {"after_update": len(before)}


def export(run: Shell, name: str) -> Facts:
    """Each export holds itself to the policy before it is written."""
    formats = ["safetensors", "stablehlo", *["onnx"] * bool(find_spec("onnx") and find_spec("onnxruntime"))]
    run("-c", f"import jaxrl\nfor kind in {formats}: jaxrl.export({name!r}, {name!r} + '/policy.' + kind)")
    return {"formats": ", ".join(formats)}


def benchmark(run: Shell) -> Facts:
    run(ROOT / "scripts" / "benchmark.py", "--only", "variants", "--trace", "--out", "benchmark", "--lock", LOCK)
    found = json.loads((run.folder / "benchmark" / "benchmark.json").read_text(encoding="utf-8"))
    facts = {"programs": found["programs"], "ratios": found["ratios"]}
    if found["failures"]:
        raise Failure(" ".join(found["failures"]), facts)
    return facts


def profile(run: Shell) -> Facts:
    share = write_kernel_table(run.folder / "benchmark" / "trace", run.folder / "kernels.csv")
    facts = {"share_of_the_time_matched": share}
    if share < 0.5:  # copies and libraries' kernels have names of their own
        raise Failure("The profile's kernels do not match the program's.", facts)
    return facts


def _wait(process: psutil.Popen, deadline: float) -> int | None:
    """However it ends, nothing is left to hold the card."""
    try:
        return process.wait(max(deadline - time.monotonic(), 0))
    except psutil.TimeoutExpired:
        return None
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()


def _metrics(folder: Path) -> list[Facts]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()]


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
