"""`.ci/versions` runs `gpu_program.py` with the real compiler. Here are its arithmetic, and the check's failures."""

import csv
import gzip
import importlib
import json
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import jax
import jax.numpy as jnp
import psutil
import pytest

from tests.support.runs import ROOT

HAS_COMPILER = bool(find_spec("jax_cuda13_plugin") or find_spec("jax_cuda12_plugin"))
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
HLO = """
%multiply (rows: bf16[8,32], kernel: bf16[32,16], at: s32[]) -> f32[1,16] {
  %rows = bf16[8,32]{1,0} parameter(0)
  %kernel = bf16[32,16]{1,0} parameter(1)
  %at = s32[] constant(0)
  %row = bf16[1,32]{1,0} dynamic-slice(%rows, %at, %at), dynamic_slice_sizes={1,32}
  ROOT %dot = f32[1,16]{1,0} dot(%row, %kernel), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}

%write (buffer: f32[8,16], new: f32[1,16]) -> f32[8,16] {
  %buffer = f32[8,16]{1,0} parameter(0)
  %new = f32[1,16]{1,0} parameter(1)
  %at = s32[] constant(0)
  ROOT %written = f32[8,16]{1,0} dynamic-update-slice(%buffer, %new, %at, %at)
}

%body (state: (bf16[8,32], bf16[32,16], f32[8,16])) -> f32[8,16] {
  %state = (bf16[8,32]{1,0}, bf16[32,16]{1,0}, f32[8,16]{1,0}) parameter(0)
  %product = f32[1,16]{1,0} fusion(%state#0, %state#1), kind=kLoop, calls=%multiply
  ROOT %store = f32[8,16]{1,0} fusion(%state#2, %product), kind=kLoop, calls=%write
}

%goes_on (state: (bf16[8,32], bf16[32,16], f32[8,16])) -> pred[] {
  ROOT %yes = pred[] constant(true)
}

ENTRY %main (state: (bf16[8,32], bf16[32,16], f32[8,16])) -> f32[8,16] {
  %state = (bf16[8,32]{1,0}, bf16[32,16]{1,0}, f32[8,16]{1,0}) parameter(0)
  %loop = f32[8,16]{1,0} while(%state), condition=%goes_on, body=%body, op_name="gradient_steps/at_most_8/while"
  ROOT %last = f32[8,16]{1,0} copy(%loop)
}
"""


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


def test_the_model_counts_the_bytes_and_products_of_each_launch_in_a_loop(script):
    kernels = {kernel.name: kernel for kernel in script("hlo").Module(HLO).kernels(occupancy=0.5)}
    assert {name: (kernel.phase, kernel.launches) for name, kernel in kernels.items()} == {
        "product": ("learning", 4),
        "store": ("learning", 4),
        "last": ("once", 1),
    }
    # A row of 32 is read and multiplied by 32 x 16. The result is written into the buffer in place.
    assert (kernels["product"].bytes, kernels["product"].flops) == (2 * (32 + 32 * 16) + 4 * 16, {"bf16": 2 * 32 * 16})
    assert kernels["store"].bytes == 2 * 4 * 16
    card = script("cards").CARDS["h100"]
    modelled = script("time_model").by_part(kernels.values(), card)["update"]
    assert modelled["bytes"] == 4 * (1152 + 128) + 2 * 4 * 8 * 16
    assert modelled["seconds"] == pytest.approx(9 * 1.5e-6 + modelled["bytes"] / (0.8 * 3352e9))


def test_a_real_profile_is_joined_with_its_programs_kernels(script):
    matrix, profile = jnp.ones((64, 32)), script("profile")
    looping = jax.jit(lambda x: jax.lax.scan(lambda y, _: (jnp.tanh(y @ x.T @ x), None), x, length=5)[0])
    compiled = looping.lower(matrix).compile()
    with jax.profiler.trace("trace", create_perfetto_trace=True):
        compiled(matrix).block_until_ready()
    Path("trace", profile.HLO_FILE).write_text(compiled.as_text())
    assert profile.write_kernel_table(Path("trace"), Path("kernels.csv")) > 0
    products = [row for row in csv.DictReader(Path("kernels.csv").read_text().splitlines()) if int(row["flops"] or 0)]
    assert [(row["launches"], int(row["flops"])) for row in products] == [("5", 2 * 64 * 64 * 32)] * 2


@pytest.mark.parametrize(("kernel", "is_matched"), [("product_1", True), ("another_programs", False)])
def test_a_kernel_in_a_cuda_graph_is_matched_by_its_own_name(script, kernel, is_matched):
    """The events have the form of an H100's profile."""
    stream, in_graph = {"pid": 1, "tid": 14}, {"args": {"hlo_op": "command_buffer_21"}}
    events = [stream | {"name": "thread_name", "args": {"name": "Stream #14(Compute)"}}]
    events += [stream | in_graph | {"name": name, "dur": time} for name, time in [(kernel, 6), ("memcpy128", 2)]]
    (trace := Path("benchmark/trace")).mkdir(parents=True)
    (trace / "perfetto_trace.json.gz").write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
    (trace / script("profile").HLO_FILE).write_text(HLO.replace("%product", "%product.1"))
    result = script("check").attempt(script("steps").profile, script("steps").Shell(Path(), Path("log"), 0))
    assert result["share_of_the_time_matched"] == pytest.approx(0.75 * is_matched)
    assert (result["failure"] is None) == is_matched


def test_an_asynchronous_fusion_counts_as_one_kernel(script):
    started = HLO.replace("ROOT %store = f32[8,16]{1,0} fusion(", "%store = f32[8,16]{1,0} fusion-start(")
    finished = started.replace("calls=%write\n", "calls=%write\n  ROOT %done = f32[8,16]{1,0} fusion-done(%store)\n")
    assert [*script("hlo").Module(finished).kernels(0.5)] == [*script("hlo").Module(HLO).kernels(0.5)]


def test_a_reused_byte_counts_once(script):
    assert script("dump").covered([(10, 20), (0, 4), (12, 15), (18, 25)]) == 19


@pytest.mark.long
@pytest.mark.skipif(not HAS_COMPILER, reason="it needs the extra gpu-compiler")
@pytest.mark.parametrize(
    ("words", "milliseconds"),  # as in docs/results.md
    [
        ("arena_gpu", 18.5),
        ("arena_fast", 7.6),
        ("ecosystem env.num_envs=256 ppo.minibatch_size=32768 --occupancy 0.24", 55),
    ],
)
def test_an_update_on_an_h100_keeps_its_modelled_time(words, milliseconds, monkeypatch):
    for name in ("JAX_DEFAULT_MATMUL_PRECISION", "JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS"):  # from conftest.py
        monkeypatch.delenv(name, raising=False)
    done = run("gpu_program.py", *words.split(), "--card", "h100", "--dump", "counts")
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    counts = json.loads(Path("counts/counts.json").read_bytes())
    assert counts["fused"] and counts["update"][0]["waits"] == 0
    assert 1000 * counts["model"]["update"]["seconds"] <= 1.1 * milliseconds


@pytest.mark.skipif(HAS_COMPILER, reason="it is installed")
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
    checks = {"machine", "tests", "kernels", "default", "first_update", "resume", "export"}
    assert steps.keys() == checks | {"arena_gpu", "arena_fast", "benchmark", "profile"}
    assert all(own["failure"] and f"| {name} |" in Path("out/table.md").read_text() for name, own in steps.items())


@pytest.mark.parametrize(("device", "verdicts"), [("NVIDIA H100 80GB HBM3", 1), ("Tesla T4", 0)])
def test_the_targets_are_judged_on_an_h100_alone(script, device, verdicts):
    passed, baseline = {"failure": None, "seconds": 1}, "As shipped against ecosystem, dense baseline"
    results = {
        "machine": passed | {"device": device},
        "arena_gpu": passed | {"decisions_per_second": 19e6},
        "benchmark": passed | {"ratios": [{"what": baseline, "value": 3.7}]},
    }
    table = script("table").markdown(results)
    assert table.count("| 19,000,000 | 20,000,000, missed |") == table.count("| 3.7 | 3.6, met |") == verdicts
