"""What follows each of a run's updates: its metrics, lessons, league, health and checkpoints."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.config import cluster
from jaxrl.errors import ContractError, JaxrlError, warn
from jaxrl.rollout.summary import Metrics, named_groups, to_python, with_stats
from jaxrl.storage import run_folder
from jaxrl.storage.checkpoints import CheckpointWriter
from jaxrl.storage.metrics_log import MetricsLog, strict
from jaxrl.storage.wandb_log import wandb_log
from jaxrl.training.best import Best
from jaxrl.training.display import say
from jaxrl.training.metrics import record
from jaxrl.training.session import Session, save
from jaxrl.training.trainer import Advance, Trainer

Callback = Callable[[dict[str, Any]], Any]
IDLE_TICK_LIMIT = 100_000
_NO_SWAPS = (
    "No episode has ended yet, and a world gets a new opponent only when one begins. If none ever ends, set "
    "env.max_episode_ticks."
)


@contextmanager
def keeping_books(trainer: Trainer, session: Session, run_dir: Path, callback: Callback | None) -> Iterator["Books"]:
    progress, callbacks = session.progress, list[Callback]()
    with ExitStack() as stack:
        if cluster.is_leader():
            run_folder.write_config(run_dir, trainer.config)
            callbacks.append(
                stack.enter_context(closing(MetricsLog(run_dir, progress.update, progress.decisions))).write
            )
            if trainer.config.wandb.project:
                callbacks.append(stack.enter_context(wandb_log(trainer.config, run_dir)))
            callbacks += [callback] if callback else []
        writer = stack.enter_context(closing(CheckpointWriter(run_dir, trainer.config.checkpoint.keep)))
        yield Books(trainer, session, writer, callbacks)


class Books:
    def __init__(self, trainer: Trainer, session: Session, writer: CheckpointWriter, callbacks: list[Callback]) -> None:
        self.trainer, self.session, self._writer, self._callbacks = trainer, session, writer, callbacks
        self.called_off = False  # by a callback
        self._saved_update = session.progress.update
        self._saved_at = self._updated_at = time.monotonic()
        self._idle_ticks = 0
        self._warned: set[str] = set()

    @property
    def finished(self) -> bool:
        return self.called_off or self.session.progress.decisions >= self.trainer.config.total_steps

    @property
    def save_is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.trainer.config.checkpoint.every_seconds

    def enter(self, advance: Advance, compilations: int) -> Metrics:
        trainer, session, progress = self.trainer, self.session, self.session.progress
        decisions, before = progress.decisions, progress.totals
        session.state, played, report = advance
        trainer.raise_faults(report.faults)
        report = to_python(report.replace(faults=None))
        started, self._updated_at = self._updated_at, time.monotonic()
        facts = {"devices": trainer.layout.size, "compilations": compilations}
        metrics, stats = record(progress, report, trainer.hypers(decisions), self._updated_at - started, facts)
        own = session.curriculum.metrics()
        if session.league:
            own |= session.league.record(np.array(report.scores))
            session.league.move_on(trainer.layout.own_part(session.state.weights), progress.decisions)
        metrics = with_stats(metrics | own, stats | trainer.take_stats())
        session.best.consider(metrics, played)
        for news in session.curriculum.advance(metrics, before):
            say(f"After update {progress.update}, {news}")
            session.best = Best(session.best.metric)  # an easier lesson's scores would never be beaten
        for callback in self._callbacks:
            self.called_off |= bool(callback(strict(metrics)))
        trainer.check_teams(report.mates)
        self._check_health(idle=progress.decisions == decisions)
        return metrics

    def save(self) -> None:
        """In the background."""
        update = self.session.progress.update
        # A step that failed on the device has consumed its donated state, and left nothing to save.
        if update != self._saved_update and not self.session.state.key.is_deleted():
            save(self.session, self.trainer, self._writer)
            self._saved_update, self._saved_at = update, time.monotonic()

    def save_and_wait(self) -> None:
        self.save()
        self._writer.wait()

    def shown_keys(self) -> list[str]:
        own = [f"{name}/life_return" for name in named_groups(self.trainer.models)]
        stats = self.trainer.worlds.stat_names[:6]
        league = ["elo", "pool_score"] if self.session.league else []
        lives = [*(own or ["life_return"]), "life_length", "occupancy", "entropy"]
        return [*league, *self.session.curriculum.metrics(), "episode_return", *stats, *lives]

    def _check_health(self, idle: bool) -> None:
        league = self.session.league
        if league and league.snapshots > 4 and not self.session.progress.totals["episodes"]:
            warn(_NO_SWAPS, self._warned)
        skipped = self.session.progress.skipped_in_a_row
        if skipped > max(ppo.max_skipped_steps for ppo in self.trainer.ppo.values()):
            raise JaxrlError(
                f"The loss was not finite in {skipped} gradient steps, which were skipped. The saved weights "
                "are sound. Scale down the largest rewards and observations, keep normalisation on, or "
                "lower ppo.learning_rate; then go on with --resume."
            )
        self._idle_ticks = self._idle_ticks + self.trainer.config.ppo.rollout_length if idle else 0
        if self._idle_ticks >= IDLE_TICK_LIMIT:
            raise ContractError(
                f"No agent has acted in any world for {self._idle_ticks:,} ticks. Check `alive`, `acting` and "
                "`done`, or set env.max_episode_ticks."
            )
