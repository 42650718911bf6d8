"""The benchmark's command line."""

import platform
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import jax
import typer

from benchmarks import commands, host, learner, peers, processes, report, solving, variants
from benchmarks.timing import Findings
from jaxrl.errors import suggest
from jaxrl.runtime.devices import describe_device

PARTS: dict[str, Callable[[Findings], None]] = {
    "start": commands.start_up,
    "arena": learner.arena_loop,
    "update": learner.update_against_dense,
    "ecosystem": learner.ecosystem_against_dense,
    "occupancy": learner.loop_by_occupancy,
    "limit": learner.flops_utilization,
    "scaling": learner.scaling,
    "processes": processes.two_against_one,
    "ticks": host.tick_costs,
    "python": host.loops,
    "memorax": peers.against_memorax,
    "sb3": peers.against_sb3,
    "pufferlib": peers.against_pufferlib,
}
ON_REQUEST: dict[str, Callable[[Findings], None]] = {
    "solve": solving.time_to_solve,
    "evaluating": commands.cost_of_evaluating,
    "variants": variants.against_each_other,
}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def main(
    only: Annotated[list[str] | None, typer.Option(help=f"Run only these: {', '.join(PARTS | ON_REQUEST)}.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the JSON, the chart and the trace.")] = Path(
        "runs/benchmark"
    ),
    trace: Annotated[bool, typer.Option("--trace", help="Write a profiler trace of one update of arena.")] = False,
    lock: Annotated[Path | None, typer.Option(help="Time the variants only once this lock file is free.")] = None,
) -> None:
    """Measure the trainer against the dense baseline, its peers and the machine's limit."""
    jax.config.update("jax_num_cpu_devices", 2)  # the second is used only where a figure says so
    names, folder = list(only or PARTS), str(out / "trace") if trace else None
    parts = PARTS | ON_REQUEST | {"variants": partial(variants.against_each_other, trace=folder, lock=lock)}
    if trace and "variants" not in names:
        parts["arena"], names = partial(learner.arena_loop, trace=folder), [*names, "arena"]
    for name in set(only or ()) - parts.keys():
        raise typer.BadParameter(f"there is no part '{name}'. {suggest(name, parts)}")
    out.mkdir(parents=True, exist_ok=True)
    found, device = Findings(), jax.devices()[0]
    machine = {"device": describe_device(device), "jax": jax.__version__, "python": platform.python_version()}
    print(*(f"{key} {value}" for key, value in machine.items()), sep=", ")
    for name in dict.fromkeys(names):
        started = time.perf_counter()
        parts[name](found)
        report.write(found, machine, out)
        print(f"{name}: {time.perf_counter() - started:.0f} s", file=sys.stderr, flush=True)
    report.show(found, with_targets=device.platform == "cpu")
    print(f"Written to {out}")
