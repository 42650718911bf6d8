"""The loop of updates, with its logging, saving and reasons to stop."""

import shlex
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from jaxrl.envs.host.worlds import Abandoned
from jaxrl.envs.registry import OBJECT
from jaxrl.errors import ContractError, Interrupted, JaxrlError, warn
from jaxrl.rollout.summary import Metrics, named_groups, to_python, with_stats
from jaxrl.slots.faults import raise_first
from jaxrl.storage.checkpoints import CheckpointWriter
from jaxrl.storage.metrics_log import MetricsLog
from jaxrl.training.best import Best
from jaxrl.training.display import Display, say
from jaxrl.training.metrics import record
from jaxrl.training.session import Session, save
from jaxrl.training.signals import stop_requests
from jaxrl.training.trainer import Trainer

IDLE_TICK_LIMIT = 100_000
_NO_SWAPS = (
    "No episode has ended yet, and a world gets a new opponent only when one begins. If none ever ends, set "
    "env.max_episode_ticks."
)


class Loop:
    def __init__(self, trainer: Trainer, session: Session, run_dir: Path) -> None:
        self._trainer, self._session, self._run_dir = trainer, session, run_dir
        self._saved_update = session.progress.update
        self._saved_at = self._updated_at = time.monotonic()
        self._idle_ticks = 0
        self._warned: set[str] = set()

    def run(self) -> None:
        """Train to `total_steps`. However it ends, what was learnt is saved."""
        config, progress = self._trainer.config, self._session.progress
        with (
            stop_requests() as stop,
            closing(CheckpointWriter(self._run_dir, config.checkpoint.keep)) as writer,
            closing(MetricsLog(self._run_dir, progress.update, progress.decisions)) as log,
            closing(Display(config.total_steps, self._shown_keys())) as display,
        ):
            self._trainer.watch(stop)
            try:
                while progress.decisions < config.total_steps and not stop.is_set():
                    display.show(self._update(log))
                    if time.monotonic() - self._saved_at >= config.checkpoint.every_seconds:
                        self._save(writer)
            except Abandoned:
                pass
            except Exception:
                self._save(writer)
                raise
            self._save(writer)
        if progress.decisions < config.total_steps:
            resume = f"jaxrl train --run-dir {shlex.quote(str(self._run_dir))} --resume"
            if config.env.id.startswith(f"{OBJECT}:"):
                resume = f"jaxrl.train(env=..., run_dir={str(self._run_dir)!r}, resume=True)"
            raise Interrupted(f"Stopped after update {progress.update}, and saved. To go on:\n  {resume}")

    def _update(self, log: MetricsLog) -> Metrics:
        trainer, session, progress = self._trainer, self._session, self._session.progress
        decisions, before = progress.decisions, progress.totals
        session.state, played, report = trainer.advance(session.state, decisions, session.conditions)
        raise_first(report.faults)
        report = to_python(report.replace(faults=None))
        started, self._updated_at = self._updated_at, time.monotonic()
        metrics, stats = record(
            progress, report, trainer.hypers(decisions), self._updated_at - started, trainer.compilations
        )
        own = session.curriculum.metrics()
        if session.league:
            own |= session.league.record(np.array(report.scores))
            session.league.move_on(session.state.weights, progress.decisions)
        metrics = with_stats(metrics | own, stats | trainer.take_stats())
        log.write(metrics)
        session.best.consider(metrics, played)
        for news in session.curriculum.advance(metrics, before):
            say(f"After update {progress.update}, {news}")
            session.best = Best(session.best.metric)  # an easier lesson's scores would never be beaten
        trainer.check_teams(report.mates)
        self._check_health(idle=progress.decisions == decisions)
        return metrics

    def _check_health(self, idle: bool) -> None:
        league = self._session.league
        if league and league.snapshots > 4 and not self._session.progress.totals["episodes"]:
            warn(_NO_SWAPS, self._warned)
        skipped = self._session.progress.skipped_in_a_row
        if skipped > max(ppo.max_skipped_steps for ppo in self._trainer.ppo.values()):
            raise JaxrlError(
                f"The loss was not finite in {skipped} gradient steps, which were skipped. The weights are "
                "sound and saved. Scale down the largest rewards and observations, keep normalisation on, or "
                "lower ppo.learning_rate; then go on with --resume."
            )
        self._idle_ticks = self._idle_ticks + self._trainer.config.ppo.rollout_length if idle else 0
        if self._idle_ticks >= IDLE_TICK_LIMIT:
            raise ContractError(
                f"No agent has acted in any world for {self._idle_ticks:,} ticks. Check `alive`, `acting` and "
                "`done`, or set env.max_episode_ticks."
            )

    def _save(self, writer: CheckpointWriter) -> None:
        update = self._session.progress.update
        # A step that failed on the device has consumed its donated state, and left nothing to save.
        if update != self._saved_update and not self._session.state.key.is_deleted():
            self._saved_update, self._saved_at = update, time.monotonic()
            save(self._session, self._trainer, writer)

    def _shown_keys(self) -> list[str]:
        own = [f"{name}/life_return" for name in named_groups(self._trainer.models)]
        stats = self._trainer.worlds.stat_names[:6]
        league = ["elo", "pool_score"] if self._session.league else []
        return [
            *league,
            *self._session.curriculum.metrics(),
            "episode_return",
            *stats,
            *(own or ["life_return"]),
            "life_length",
            "occupancy",
            "entropy",
        ]
