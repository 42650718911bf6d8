"""`.ci/versions` runs `gpu_program.py` with the real compiler. Here are its arithmetic, and the check's failures."""

import importlib
import json
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.support.runs import ROOT

SEQUENCE = """
001: kCopy
002: kWhile
condition:
    003: kCustomKernel
  body:
    000: kCommandBuffer
        004: kCustomKernel
        005: kConditional
          false_branch:
            006: kCopy
          true_branch:
            007: kCustomKernel
            008: kCustomKernel
009: kWhile
condition:
    010: kCustomKernel
  body:
    011: kCustomKernel
    012: kConditional
      false_branch:
        013: kCopy
      true_branch:
        014: kCopy
"""
LOOPS = {
    2: 'op_name="jit(f)/ticks/while" {"known_trip_count":{"n":"5"}}',
    9: 'op_name="jit(f)/gradient_steps/at_most_8/while"',
}


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return lambda name: importlib.import_module(f"accelerators.{name}")


def run(name, *arguments):
    return subprocess.run([sys.executable, ROOT / "scripts" / name, *arguments], capture_output=True, text=True)


def test_only_a_traced_bound_and_a_branch_outside_a_graph_wait_for_the_host(script):
    thunks = script("thunks")
    program = thunks.parse(SEQUENCE, LOOPS)
    tick, step = (next(own for own in program.walk() if own.is_loop_named(n)) for n in ("ticks", "gradient_steps"))
    assert thunks.count_turn(program, tick, 0.5) == {"kernels": 3, "graphs": 1}
    assert thunks.count_turn(program, step, 0.5) == {"kernels": 1, "copies": 1, "waits": 1}
    # Five ticks, and four steps whose condition is asked five times.
    assert thunks.count([program], 0.5) == {"kernels": 15 + 4 + 5, "copies": 1 + 4, "graphs": 5, "waits": 4 + 5}


def test_a_reused_byte_counts_once(script):
    assert script("dump").covered([(10, 20), (0, 4), (12, 15), (18, 25)]) == 19


@pytest.mark.skipif(bool(find_spec("jax_cuda13_plugin") or find_spec("jax_cuda12_plugin")), reason="it is installed")
def test_without_the_compiler_it_says_how_to_get_it():
    done = run("gpu_program.py", "walk", "--dump", "dump")
    assert done.returncode == 2 and "gpu-compiler" in done.stderr and "Traceback" not in done.stderr
    assert not Path("dump").exists()


def test_a_step_that_runs_out_of_time_leaves_no_process_behind(script):
    child = (
        "import subprocess, time; open('pid', 'w').write(str(subprocess.Popen(['sleep', '99']).pid)); time.sleep(99)"
    )
    shell = script("steps").Shell(Path(), Path("step.log"), time.monotonic() + 3)
    assert "out of time" in script("check").attempt(lambda run: run("-c", child), shell)["failure"]
    pid = int(Path("pid").read_text())
    time.sleep(0.5)
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.long
def test_the_check_goes_on_past_every_failure_and_reports_each(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "nothing")
    done = run("accelerator_check.py", "--out", "out", "--minutes", "0.25")
    steps = json.loads(Path("out/check.json").read_text())["steps"]
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert steps.keys() == {"machine", "tests", "default", "resume", "export", "arena_gpu", "benchmark"}
    assert all(own["failure"] and f"| {name} |" in Path("out/table.md").read_text() for name, own in steps.items())


@pytest.mark.parametrize(("device", "verdicts"), [("NVIDIA H100 80GB HBM3", 1), ("Tesla T4", 0)])
def test_the_targets_are_judged_on_an_h100_alone(script, device, verdicts):
    passed, baseline = {"failure": None, "seconds": 1}, "As shipped against ecosystem, dense baseline"
    results = {
        "machine": passed | {"device": device},
        "arena_gpu": passed | {"decisions_per_second": 19e6},
        "benchmark": passed | {"ratios": [{"what": baseline, "value": 3.2}]},
    }
    table = script("table").markdown(results)
    assert table.count("| 19,000,000 | 20,000,000, missed |") == table.count("| 3.2 | 3, met |") == verdicts
