"""`jaxrl.sweep`: several runs of one JAX world as one vmapped program."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.config import cluster
from jaxrl.config.load import Source
from jaxrl.config.schema import Config
from jaxrl.envs.registry import config_and_env
from jaxrl.errors import ConfigError, Interrupted, JaxrlError, warn
from jaxrl.rollout.summary import Metrics
from jaxrl.storage import run_folder
from jaxrl.storage.checkpoints import saved_in
from jaxrl.storage.metrics_log import read_metrics
from jaxrl.training import grid as grids
from jaxrl.training.backends import INPUTS, DeviceTrainer
from jaxrl.training.books import Books, keeping_books
from jaxrl.training.display import Display, say
from jaxrl.training.loop import how_to_go_on
from jaxrl.training.signals import stop_requests
from jaxrl.training.start import Request, last_checkpoint, open_session, open_trainer, opened
from jaxrl.training.train import Run
from jaxrl.training.trainer import ADVANCE, Advance


@dataclass
class Member:
    point: grids.Point
    config: Config
    folder: Path
    failed: bool = False


def sweep(
    config: Source = None,
    *,
    seeds: int | None = None,
    grid: grids.Grid | None = None,
    env: Any = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    **overrides: Any,
) -> list[Run]:
    """Train each point of a grid with several seeds, print a table of the results, and return the runs.

    Args:
        seeds: How many, from the config's `seed` on (default 3).
        grid: Values by key, such as `{"ppo.learning_rate": [1e-3, 3e-3]}`. Every combination is run.
        run_dir: It gets an ordinary run folder for each member.

    The other arguments are those of `train`. A sweep has no callback.
    """
    if cluster.process_count() > 1:
        raise ConfigError("A sweep has one process. Start one on each machine, each with its own seed.")
    with opened(config, env, run_dir, resume, overrides, kind="-sweep") as request:
        if saved_in(request.folder):
            raise ConfigError(f"{request.folder} holds a single run, and no sweep. Use `jaxrl train` to go on with it.")
        seeds, grid = grids.plan(request.folder, seeds, grid)
        members = _members(request, env, overrides, seeds, grid)
        with open_trainer(request, None, runs=len(members)) as trainer, ExitStack() as stack:
            if not isinstance(trainer, DeviceTrainer):
                raise ConfigError("A sweep needs a JAX world. For a Python one, start a `jaxrl train` for each run.")
            books = [_open(member, trainer, stack) for member in members]
            run_folder.write_config(request.folder, request.config)
            grids.write_plan(request.folder, seeds, grid)
            if not _run_together(trainer, members, books):
                raise Interrupted(f"Stopped, and saved. {how_to_go_on('sweep', request.config, request.folder)}")
    if all(member.failed for member in members):
        raise JaxrlError(f"Every run in {request.folder} has stopped early, for the reasons above.")
    metric = members[0].config.best_by
    scores = [
        (own.point, None if own.failed else grids.final_score(read_metrics(own.folder), metric)) for own in members
    ]
    say(f"Finished {len(members)} runs, saved in {request.folder}.\n{grids.results_table(metric, scores)}")
    return [Run(member.folder.resolve()) for member in members]


def _members(request: Request, env: Any, overrides: Mapping[str, Any], seeds: int, grid: grids.Grid) -> list[Member]:
    members = {}
    for point in grids.points(grid):
        for seed in range(request.config.seed, request.config.seed + seeds):
            config = config_and_env(request.source, env, {**overrides, **point, "seed": seed})[0]
            grids.check_point(point)
            if config.self_play.enabled != request.config.self_play.enabled:
                raise ConfigError("The grid varies a self_play key, and self-play is off. Add self_play=true.")
            read = grids.as_read(point, config)
            name = grids.folder_name(read, seed)
            members[name] = Member(read, config, request.folder / name)
    return list(members.values())


def _open(member: Member, trainer: DeviceTrainer, stack: ExitStack) -> Books:
    stack.enter_context(run_folder.hold(member.folder))
    own = trainer.variant(member.config)
    session = open_session(own, last_checkpoint(member.folder), lambda news: say(f"{member.folder.name}: {news}"))
    return stack.enter_context(keeping_books(own, session, member.folder, None))


def _run_together(trainer: DeviceTrainer, members: list[Member], books: list[Books]) -> bool:
    """Returns whether all came to an end. One that has is stepped with the rest, and its results are dropped."""
    step, shown = _compile(trainer, len(books)), books[0].shown_keys()
    total = sum(own.trainer.config.total_steps for own in books)

    def going() -> list[tuple[int, Member, Books]]:
        return [(i, own, books[i]) for i, own in enumerate(members) if not (own.failed or books[i].finished)]

    with stop_requests() as stop, closing(Display(total, shown)) as display:
        try:
            while going() and not stop.is_set():
                advances = step([_inputs(own) for own in books])
                lines = [_enter(member, own, advances[i], trainer.compilations) for i, member, own in going()]
                if lines := [line for line in lines if line]:
                    display.show(_overall(lines, shown, sum(own.session.progress.decisions for own in books)))
        except Exception:
            _save_all(books)
            raise
        _save_all(books)
    return not going()


def _save_all(books: list[Books]) -> None:
    for own in books:
        own.save_and_wait()


def _inputs(books: Books) -> tuple[Any, ...]:
    assert isinstance(books.trainer, DeviceTrainer)
    return books.trainer.inputs(books.session.state, books.session.progress.decisions, books.session.conditions)


def _compile(trainer: DeviceTrainer, count: int) -> Callable[[list[Any]], list[Advance]]:
    """Members are stacked only inside it, so each keeps the state that it would have alone."""

    def step(inputs: list[Any]) -> list[Advance]:
        stacked = jax.vmap(trainer.play_and_learn)(*jax.tree.map(lambda *own: jnp.stack(own), *inputs))
        return [jax.tree.map(lambda array, index=index: array[index], stacked) for index in range(count)]

    return jax.jit(trainer.layout.spread(step, ([INPUTS] * count,), [ADVANCE] * count))


def _enter(member: Member, books: Books, advance: Advance, compilations: int) -> Metrics | None:
    """A member that diverges does not take the others with it."""
    try:
        metrics = books.enter(advance, compilations)
    except JaxrlError as error:
        if error.exit_status != JaxrlError.exit_status:
            raise
        warn(f"{member.folder.name} has stopped, and is left out of the table. {error}", set())
        member.failed = True
        return None
    if books.save_is_due or books.finished:
        books.save()
    return metrics


def _overall(lines: list[Metrics], shown: list[str], decisions: int) -> Metrics:
    """For the display: the members' speeds together, and the mean of the rest."""
    seen = {key: [line[key] for line in lines if line.get(key) is not None] for key in shown}
    speed = sum(line["decisions_per_second"] for line in lines)
    means = {key: sum(values) / len(values) for key, values in seen.items() if values}
    return lines[0] | means | {"decisions": decisions, "decisions_per_second": speed}
