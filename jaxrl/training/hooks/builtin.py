"""The list of a run's hooks, and those that move the run on: its league, best policy, lessons and exploration."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import jax
import numpy as np

from jaxrl.config.schema import EVAL
from jaxrl.errors import suggest, warn
from jaxrl.metrics.display import format_number, say
from jaxrl.metrics.score import finished_count, life_span
from jaxrl.ppo.update import LearnReport
from jaxrl.rollout.summary import Metrics, look_up, mean_infos, mean_stats, with_stats
from jaxrl.runtime import cluster
from jaxrl.runtime.interrupts import interruptible
from jaxrl.training.best import MAIN_METRICS, Best, is_stat
from jaxrl.training.hooks.base import Callback, CallbackHook, Hook, UserHook
from jaxrl.training.hooks.diagnosis import Diagnosis, Health
from jaxrl.training.hooks.limits import Limits, ended_lives
from jaxrl.training.hooks.logs import open_logs
from jaxrl.training.run import ActiveRun

_MIN_TICKS, _MIN_DECISIONS = 512, 16_000  # to have seen before judging whether a run is stuck
_RARE_DEATHS = 2000  # decisions per death
_EXPLAINED = 0.3  # of the returns' variance
_CORRELATED = 0.5  # about 0.9 for a penalty on distance, and 0 for the cost of random actions
_FADE_DECISIONS, _FADE_UPDATES = 200_000, 30  # that exploration lasts at least, if the run is long enough
_RENEWAL = 1.25  # exploration is extended only by at least this factor, since each extension rebuilds the setup
_PATIENCE = 100  # lives without an awaited statistic
_NEVER_SEEN = "checkpoint.best_by or a lesson waits for '{key}', and no life has ended with that in its info. {advice}"
_NO_SWAPS = (
    "No episode has ended yet, and a world gets a new opponent only when one begins. If none ever ends, set "
    "env.max_episode_ticks."
)


@contextmanager
def open_hooks(
    run: ActiveRun, users: Sequence[Hook], callback: Callback | None, extra: Sequence[Hook]
) -> Iterator[list[Hook]]:
    """In the order in which they run. Of several processes, only the first logs, warns and calls the user's code."""
    hooks: list[Hook] = [SelfPlay(), WorldStats(run), Evaluation(run), BestPolicy(), Limits(run), Lessons(), *extra]
    with ExitStack() as stack:
        if cluster.is_leader():
            hooks += [*map(UserHook, users), stack.enter_context(open_logs(run))]
            hooks += [CallbackHook(callback), Diagnosis()] if callback else [Diagnosis()]
        yield [*hooks, Health(), AutoExploration()]


class SelfPlay(Hook):
    def on_update(self, run: ActiveRun, metrics: Metrics) -> None:
        if league := run.league:
            metrics |= league.record(np.array(run.latest.report.scores))
            league.advance(run.trainer.layout.local_part(run.state.weights), run.progress.decisions)
            if league.snapshots > 4 and not run.progress.totals["episodes"]:
                warn(_NO_SWAPS)


class WorldStats(Hook):
    """Adds the world's statistics after the run's metrics, since they give way to any metric of the same name."""

    def __init__(self, run: ActiveRun) -> None:
        lessons = [lesson for lessons in run.config.env.params.values() for lesson in lessons]
        keys = [run.config.best_by, *(key for lesson in lessons for key in lesson.until)]
        has_infos, totals = run.trainer.collector.worlds.has_infos, run.progress.totals
        self._awaited = [key for key in keys if has_infos and is_stat(key) and not key.startswith(EVAL)]
        self._lives_before = ended_lives(totals)

    def on_update(self, run: ActiveRun, metrics: Metrics) -> None:
        worlds = run.trainer.collector.worlds
        stats = mean_stats(run.latest.report.summary) | worlds.take_stats()
        if worlds.has_infos:
            stats |= dict.fromkeys(worlds.stat_names) | mean_infos(worlds.last_infos(), run.trainer.setup.spec.groups)
        metrics |= with_stats(metrics, stats)
        self._awaited = [key for key in self._awaited if look_up(metrics, key) is None]
        lives = ended_lives(metrics) - self._lives_before
        for key in self._awaited if lives >= _PATIENCE else ():
            warn(_NEVER_SEEN.format(key=key, advice=suggest(key, [*worlds.stat_names, *MAIN_METRICS])))


class Evaluation(Hook):
    """`eval.every`: scores the current policy, keeps the best, and stops early."""

    def __init__(self, run: ActiveRun) -> None:
        run.stop_requested |= _is_out_of_patience(run)  # a run that stopped early stays so when it is resumed

    def on_update(self, run: ActiveRun, metrics: Metrics) -> bool:
        trainer, every, before = run.trainer, run.config.eval.every, run.totals_before.get("decisions", 0)
        if not every or (before // every == run.progress.decisions // every and not run.finished):
            return False
        weights = jax.tree.map(np.array, trainer.layout.local_part(run.state.weights))  # the next step donates them
        with cluster.propagate_errors(), interruptible():
            result = trainer.held_out and trainer.held_out.score(trainer.setup, jax.device_put(weights))
        scores = cluster.from_all(result or {})[0]
        metrics |= {EVAL + name: value for name, value in scores.items()}
        if (score := trainer.setup.score).is_evaluated:
            name = score.name.removeprefix(EVAL)
            value = score.value(metrics) if score.keys[1:] else look_up(scores, name)
            if value is None:
                warn(f"An evaluation has no '{name}' for checkpoint.best_by. {suggest(name, scores)}")
            is_over = any((scores.get(key) or 0) > bound for key, bound in trainer.setup.bounds.items())
            run.best.consider_evaluated(None if is_over else value, metrics["update"], weights)
        return _is_out_of_patience(run)


def _is_out_of_patience(run: ActiveRun) -> bool:
    best, patience = run.best, run.config.eval.patience
    if is_out := bool(patience and best.scores_seen >= patience):
        say(f"{best.metric} has not beaten {format_number(best.score)} in {patience} evaluations (eval.patience).")
    return is_out


class BestPolicy(Hook):
    def on_update(self, run: ActiveRun, metrics: Metrics) -> None:
        score = run.trainer.setup.score
        run.best.metric = score.name  # a learning group may have appeared, which earned nothing before
        count, span = finished_count(score.keys[0], metrics, run.totals_before), life_span(metrics, run.totals_before)
        bounds = run.trainer.setup.bounds
        counts = {key: finished_count(key, metrics, run.totals_before) for key in bounds}
        is_allowed = run.best.is_within(bounds, metrics, counts)
        run.best.consider(metrics | {score.name: score.value(metrics)}, run.latest.played, count, span, is_allowed)


class Lessons(Hook):
    def on_update(self, run: ActiveRun, metrics: Metrics) -> None:
        for change in run.curriculum.advance(metrics, run.totals_before):
            say(f"After update {metrics['update']}, {change}")
            if not run.trainer.setup.score.is_evaluated:  # evaluations play the last lesson throughout
                run.best = Best(run.best.metric)  # an easier lesson's scores would never be beaten


class AutoExploration(Hook):
    """`signals.auto`: turns on exploration if the first rewards lead nowhere. Only those runs pay, and recompile.

    A bonus that stayed would go on drawing the policy away from what it has found. So it fades, at a pace that a larger
    budget does not slow, and is renewed only while every decision earns the same.
    """

    def on_update(self, run: ActiveRun, metrics: Metrics) -> None:
        setup, totals, before, update = run.trainer.setup, run.progress.totals, run.totals_before, metrics["update"]

        def is_early(update: int, totals: Metrics) -> bool:
            return update * run.config.ppo.rollout_length < _MIN_TICKS or totals.get("decisions", 0) < _MIN_DECISIONS

        reports = [report for report in run.latest.report.learning.values() if report.target.count]
        if not setup.may_explore or run.finished or is_early(update, totals) or not _is_stuck(totals, reports):
            return
        decisions = run.progress.decisions
        span = max(_FADE_DECISIONS, _FADE_UPDATES * decisions // update, decisions)
        end = decisions + min(span, (run.config.total_steps - decisions) // 2)
        if setup.exploration_steps:
            if end > _RENEWAL * setup.exploration_steps and _is_steady(totals, before):
                run.trainer.setup = replace(setup, exploration_steps=end)
        elif is_early(update - 1, before) and (_is_steady(totals, before) or not any(map(_leads_somewhere, reports))):
            say(f"After update {update}, no reward leads anywhere yet, so signals.rnd is turned on.")
            run.trainer = run.trainer.with_exploration(end)
            run.state = run.trainer.with_fresh_signals(run.state)


def _is_stuck(totals: Metrics, reports: list[LearnReport]) -> bool:
    """The world has given no reward at all; or only penalties, and hardly any life has reached an end."""
    is_silent = bool(reports) and not any(report.target.mean or report.target.variance for report in reports)
    return is_silent or (totals["reward_total"] < 0 and totals["deaths"] * _RARE_DEATHS < totals["decisions"])


def _is_steady(totals: Metrics, before: Metrics) -> bool:
    """This update's reward per decision is that of the whole run."""
    reward, decisions = (totals[key] - before.get(key, 0) for key in ("reward_total", "decisions"))
    return math.isclose(reward * totals["decisions"], totals["reward_total"] * decisions, rel_tol=1e-5)


def _leads_somewhere(report: LearnReport) -> bool:
    """Some states are better than others. Successive rewards show that even before the critic has learnt which."""
    is_explained = report.advantage.variance < (1 - _EXPLAINED) * report.target.variance
    return bool(is_explained or report.reward_correlation > _CORRELATED)
