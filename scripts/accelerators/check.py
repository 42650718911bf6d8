"""The command line of `accelerator_check.py`. It never imports JAX, so it holds no card and no crash reaches it."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from filelock import FileLock

from accelerators import steps
from accelerators.steps import Facts, Failure, Shell
from accelerators.table import markdown

_FIRST_SHARE, _SECOND_SHARE = 0.7, 0.88  # of the time, by which the checks and then the timed runs have to end
_SPARE_SECONDS = 5

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def main(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder. By default it is under runs/.")] = None,
    minutes: Annotated[float, typer.Option(min=0.1, help="Steps that would run past this are stopped.")] = 10,
) -> None:
    """Test, train, resume, export, time and profile on the GPU that is here. On a CPU it is a rehearsal."""
    folder = (out or Path("runs", f"accelerator-check-{datetime.now():%Y%m%d-%H%M%S}")).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise typer.BadParameter(f"{folder} is not an empty folder.", param_hint="--out")
    (folder / "logs").mkdir(parents=True)
    started, results = time.monotonic(), dict[str, Facts]()

    def step(name: str, share: float, function: Callable[[Shell], Facts]) -> None:
        deadline = started + share * (60 * minutes - _SPARE_SECONDS)
        result = attempt(function, Shell(folder, folder / "logs" / f"{name}.log", deadline))
        print(f"{name}: {result['failure'] or 'passed'} ({result['seconds']:.0f} s)", flush=True)
        results[name] = result

    try:
        step("machine", _FIRST_SHARE, steps.machine)
        platform = results["machine"].get("platform", "")
        # Compiling takes most of the time, so all compile at once. What is timed has the card to itself.
        with ThreadPoolExecutor(8) as beside, FileLock(folder / steps.LOCK):
            beside.submit(step, "benchmark", 1, steps.benchmark)
            checks = [beside.submit(step, own.__name__, _FIRST_SHARE, own) for own in (steps.tests, steps.kernels)]
            step("default", _FIRST_SHARE, partial(steps.train, name="default"))
            step("resume", _FIRST_SHARE, partial(steps.resume, name="default"))
            checks.append(beside.submit(step, "export", _FIRST_SHARE, partial(steps.export, name="default")))
            step("first_update", _FIRST_SHARE, partial(steps.first_update, name="default", platform=platform))
            wait(checks)
            for name in ("arena_gpu", "arena_fast"):
                step(name, _SECOND_SHARE, partial(_alone, name=name, on_cpu=platform == "cpu"))
        step("profile", 1, steps.profile)
    finally:
        report = {"seconds": time.monotonic() - started, "steps": results}
        (folder / "check.json").write_text(json.dumps(report, indent=1), encoding="utf-8")
        (folder / "table.md").write_text(table := markdown(results), encoding="utf-8")
        print(f"\n{table}\nWritten to {folder}")
    raise typer.Exit(any(result["failure"] for result in results.values()))


def attempt(function: Callable[[Shell], Facts], shell: Shell) -> Facts:
    started, failure = time.monotonic(), None
    try:
        facts = function(shell)
    except Failure as error:
        facts, failure = error.facts, str(error)
    except Exception as error:  # as when an earlier step has left no run
        facts, failure = {}, f"{type(error).__name__}: {error}"
    return facts | {"failure": failure, "seconds": time.monotonic() - started}


def _alone(run: Shell, name: str, on_cpu: bool) -> Facts:
    """For its speed, and a cold start. The default run has the sizes of `arena_gpu`, so this takes another seed."""
    key, least = ("total_steps=1M", None) if on_cpu else ("seed=1", steps.RETURN)
    with TemporaryDirectory() as empty_cache:
        return steps.train(run, name, name, key, least=least, XDG_CACHE_HOME=empty_cache)
