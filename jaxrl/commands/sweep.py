"""`jaxrl.sweep`: several runs of one JAX world as one vmapped program."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from jaxrl.commands import grid as grids
from jaxrl.commands.extensions import instances, refuse_to_drop_signals
from jaxrl.commands.start import Request, how_to_go_on, last_checkpoint, open_run, open_trainer, opened
from jaxrl.commands.train import Run
from jaxrl.config.load import ConfigSource
from jaxrl.config.schema import Config
from jaxrl.config.stored import as_trained
from jaxrl.envs.registry import config_and_env
from jaxrl.errors import ConfigError, Interrupted, JaxrlError
from jaxrl.reporting.display import say
from jaxrl.reporting.metrics_file import read_metrics
from jaxrl.runtime import cluster
from jaxrl.signals.signal import Signal
from jaxrl.storage import run_folder
from jaxrl.storage.checkpoints import saved_in
from jaxrl.storage.run_config import write_config
from jaxrl.training.hook import Hook
from jaxrl.training.loop import run_to_the_end


def sweep(
    config: ConfigSource = None,
    *,
    seeds: int | None = None,
    grid: grids.Grid | None = None,
    env: Any = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    hooks: Sequence[Hook] = (),
    signals: Sequence[Signal] | None = None,
    **overrides: Any,
) -> list[Run]:
    """Train each point of a grid with several seeds, print a table of the results, and return the runs.

    Args:
        seeds: How many, from the config's `seed` on (default 3).
        grid: Values by key, such as `{"ppo.learning_rate": [1e-3, 3e-3]}`. Every combination is run.
        run_dir: It gets an ordinary run folder for each member.

    The other arguments are those of `train`. The hooks are called for every member, and there is no callback.
    """
    if cluster.process_count() > 1:
        raise ConfigError("A sweep has one process. Start one on each machine, each with its own seed.")
    overrides["signals.auto"] = False  # one member cannot change the program of all
    users_hooks, users_signals = instances(Hook, hooks), instances(Signal, signals)
    with opened(config, env, run_dir, resume, overrides, kind="-sweep") as request:
        if request.start or saved_in(request.folder):
            raise ConfigError(f"{request.name} holds a single run, and no sweep. Use `jaxrl train` to go on with it.")
        seeds, grid = grids.plan(request.folder, seeds, grid)
        members, folders = _members(request, env, overrides, seeds, grid), {}
        with open_trainer(request, None, users_signals, runs=len(members)) as trainer, ExitStack() as stack:
            if not trainer.collector.is_compiled:
                raise ConfigError("A sweep needs a JAX world. For a Python one, start a `jaxrl train` for each run.")
            for name, (_, settings) in members.items():
                folder = stack.enter_context(run_folder.hold(request.folder / name))
                refuse_to_drop_signals(checkpoint := last_checkpoint(folder), signals)
                variant = trainer.variant(as_trained(settings, trainer.setup.config))
                folders[open_run(variant, checkpoint, partial(_say_of, name))] = folder
            write_config(request.folder, trainer.setup.config)
            grids.write_plan(request.folder, seeds, grid)
            if not run_to_the_end(folders, users_hooks, is_sweep=True):
                raise Interrupted(f"Stopped, and saved. {how_to_go_on('sweep', request, hooks=hooks, signals=signals)}")
    if all(run.failed for run in folders):
        raise JaxrlError(f"Every run in {request.name} has stopped early, for the reasons above.")
    metric = request.config.best_by
    scores = [
        (members[folder.name][0], None if run.failed else grids.final_score(read_metrics(folder), metric))
        for run, folder in folders.items()
    ]
    say(f"Finished {len(members)} runs, saved in {request.name}.\n{grids.results_table(metric, scores)}")
    return [Run(folder.resolve()) for folder in folders.values()]


def _members(
    request: Request, env: Any, overrides: Mapping[str, Any], seeds: int, grid: grids.Grid
) -> dict[str, tuple[grids.Point, Config]]:
    """By the name of their folder."""
    members = {}
    for point in grids.points(grid):
        for seed in range(request.config.seed, request.config.seed + seeds):
            config = config_and_env(request.source, env, {**overrides, **point, "seed": seed})[0]
            grids.check_point(point)
            if config.self_play.enabled != request.config.self_play.enabled:
                raise ConfigError("The grid varies a self_play key, and self-play is off. Add self_play=true.")
            read = grids.as_read(point, config)
            members[grids.folder_name(read, seed)] = read, config
    return members


def _say_of(member: str, news: str) -> None:
    say(f"{member}: {news}")
