"""`jaxrl.sweep`: several runs, as one vmapped program where they can be."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxrl.api.train import Run, with_objects, with_signals_section
from jaxrl.config.load import ConfigSource
from jaxrl.envs.registry import config_and_env
from jaxrl.errors import ConfigError, Interrupted, JaxrlError, warning_scope
from jaxrl.launch import grid as grids
from jaxrl.launch.members import in_processes, one_after_another, open_batch
from jaxrl.launch.request import Request, read_request
from jaxrl.launch.start import holding, how_to_resume
from jaxrl.metrics.display import say
from jaxrl.runtime import cluster
from jaxrl.signals.signal import Signal
from jaxrl.storage.checkpoints import list_checkpoints
from jaxrl.storage.files import CONFIG_FILE
from jaxrl.storage.run_config import stored_config, write_config
from jaxrl.storage.run_folder import holds_run
from jaxrl.training.hooks.base import Hook
from jaxrl.training.loop import run_loop

_SELF_PLAY = {"self_play", "self_play.enabled"}


@warning_scope()
def sweep(
    config: ConfigSource = None,
    *,
    seeds: int | None = None,
    grid: grids.Grid | None = None,
    env: object = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    jobs: int = 1,
    hooks: Sequence[Hook] = (),
    signals: Sequence[Signal] | Mapping[str, Any] | None = None,
    **overrides: Any,
) -> list[Run]:
    """Train each combination of settings with several seeds, print a table of the results, and return every `Run`.

    The arguments that are not listed here are those of `train`. Hooks and signals apply to every run.

    Args:
        seeds: How many seeds to train, counting up from the config's `seed`. The default is 3.
        grid: The values to try for each config key, such as `{"ppo.learning_rate": [1e-3, 3e-3]}`.
        run_dir: The sweep's folder, which gets an ordinary run folder for each run.
        jobs: How many runs train at once, each in its own process. With 1, they all train in the calling process.
    """
    if cluster.process_count() > 1:
        raise ConfigError("A sweep has one process. Start one on each machine, each with its own seed.")
    if not isinstance(jobs, int) or jobs < 1:
        raise ConfigError(f"jobs is how many processes train at once, at least 1, and not {jobs!r}.")
    overrides = with_signals_section(overrides, signals)
    request = read_request(config, env, overrides, run_dir, resume, suffix="-sweep")
    with holding(with_objects(request, hooks, signals)) as request:
        if request.start or list_checkpoints(request.folder):
            raise ConfigError(f"{request.name} holds a single run, and no sweep. Use `jaxrl train` to go on with it.")
        plan = grids.read_plan(request.folder, seeds, grid)
        if config is None and resume and (request.folder / CONFIG_FILE).is_file():
            config = grids.with_keys_unset(plan.unset, stored_config(request.folder))
        points, members = _members(request, config, env, overrides, plan)
        # Each member resolves its own config, so the sweep's is stored with the list of keys that it leaves unset.
        given = config_and_env(config, env, overrides | {"seed": request.config.seed})[0]
        may_batch = jobs == 1 and grids.is_one_program(plan.grid)
        try:
            with open_batch(members) if may_batch else nullcontext() as batch:
                write_config(request.folder, given)
                grids.write_plan(request.folder, plan._replace(unset=grids.unset_keys(given)))
                if batch and not run_loop(batch, request.hooks or (), is_sweep=True):
                    raise Interrupted
            if batch:
                failed = {member.folder for member, run in zip(members, batch, strict=True) if run.failed}
            elif jobs == 1:
                failed = one_after_another(members)
            else:
                failed = in_processes(members, jobs)
        except KeyboardInterrupt as stop:
            if not isinstance(stop, Interrupted) and jobs == 1:
                raise
            raise Interrupted(f"Stopped, and saved. {how_to_resume('sweep', request)}") from None
    if len(failed) == len(members):
        raise JaxrlError(f"Every run in {request.name} has stopped early, for the reasons above.")
    table = grids.sweep_table(points, {member.folder: member.config for member in members}, failed)
    say(f"Finished {len(members)} runs, saved in {request.name}.\n{table}")
    return [Run(folder.resolve()) for folder in points]


def _members(
    sweep: Request, source: ConfigSource, env: object, overrides: Mapping[str, Any], plan: grids.Plan
) -> tuple[dict[Path, grids.Point], list[Request]]:
    """Each member's grid point by its folder, and the request that `train` would make for it."""
    points, members = {}, {}
    for point in grids.points(plan.grid):
        config = config_and_env(source, env, {**overrides, **point})[0]
        if config.self_play.enabled != sweep.config.self_play.enabled and not point.keys() & _SELF_PLAY:
            raise ConfigError("The grid varies a self_play key, and self-play is off. Add self_play=true.")
        normalized = grids.normalized(point, config)
        for seed in range(sweep.config.seed, sweep.config.seed + plan.seeds):
            folder = sweep.folder / grids.folder_name(normalized, seed)
            points[folder] = normalized
            member = read_request(source, env, {**overrides, **point, "seed": seed}, folder, holds_run(folder))
            members[folder] = replace(member, hooks=sweep.hooks, signals=sweep.signals)
    return points, list(members.values())
