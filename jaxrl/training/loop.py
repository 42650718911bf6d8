"""The loop of updates, for one run or for those of a sweep, and its reasons to stop."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache

from jaxrl.errors import Diverged, JaxrlError, warn
from jaxrl.metrics.display import Display
from jaxrl.metrics.names import record
from jaxrl.metrics.score import Score, learner_prefixes
from jaxrl.rollout.summary import Metrics, named_groups, to_python
from jaxrl.runtime import cluster, interrupts
from jaxrl.training.ahead import Lookahead, Overlap
from jaxrl.training.checkpointing import Saver
from jaxrl.training.hooks.base import Callback, Hook
from jaxrl.training.hooks.builtin import open_hooks
from jaxrl.training.run import ActiveRun
from jaxrl.training.trainer import Trainer, Update

_Advance = Callable[[], dict[ActiveRun, Update]]  # one update of each run that has not finished


@dataclass
class _Rescue:
    savers: list[Saver]

    @property
    def is_needed(self) -> bool:
        return any(saver.has_unsaved for saver in self.savers)

    def save(self) -> None:
        """If one run cannot be saved, the others still are."""
        with ExitStack() as stack:
            for saver in self.savers:
                stack.callback(saver.wait)
                stack.callback(saver.save)


def run_loop(
    runs: list[ActiveRun],
    users: Sequence[Hook],
    callback: Callback | None = None,
    extra: Sequence[Hook] = (),
    is_sweep: bool = False,
) -> bool:
    """Returns whether all came to an end, and were not interrupted.

    Either way what was learnt is saved. Only a failure among several processes prevents that. `users`, `callback` and
    `extra` are added to the built-in hooks.
    """
    is_alone = cluster.process_count() == 1
    for run in runs:
        run.hook_names = [type(hook).__name__ for hook in users]
    with ExitStack() as stack:
        savers = {run: stack.enter_context(closing(Saver(run))) for run in runs}
        if not all(run.finished for run in runs):
            savers[runs[0]].dry_run_save()
        hooks = {run: stack.enter_context(open_hooks(run, users, callback, extra)) for run in runs}
        rescue = _Rescue(list(savers.values()))
        stack.enter_context(interrupts.stop_requests(rescue if is_alone else None))
        total = sum(run.config.total_steps for run in runs)
        display = stack.enter_context(closing(Display(total, _shown_keys(runs[0]))))
        advance, stopped = _sweep_stepper(runs) if is_sweep else _stepper(runs[0], stack), False
        try:
            while not (stopped or all(run.finished for run in runs)):
                updates = advance()
                lines = [_finish_update(run, updates[run], hooks[run], is_sweep) for run in updates]
                display.show_mean([line for line in lines if line], sum(run.progress.decisions for run in runs))
                stopped = any([_synchronize(run, savers[run]) for run in updates])  # noqa: C419
        except interrupts.Abandoned:
            pass
        except BaseException as error:
            if is_alone and not isinstance(error, interrupts.StoppedAtOnce):
                rescue.save()
            if isinstance(error, Diverged):
                savers[runs[0]].wait()
                savers[runs[0]].fall_back()
            raise
        with cluster.propagate_errors():
            rescue.save()
    return all(run.finished for run in runs)


def _stepper(run: ActiveRun, stack: ExitStack) -> _Advance:
    if run.config.ppo.overlap:
        overlap = stack.enter_context(closing(Overlap(run.trainer)))
        return lambda: {run: overlap.advance(run.trainer, *run.position)}

    @cache  # a run gets another trainer when it starts to explore
    def stepper(trainer: Trainer) -> Trainer | Lookahead:
        return stack.enter_context(closing(Lookahead(trainer))) if trainer.runs_ahead else trainer

    return lambda: {run: stepper(run.trainer).advance(*run.position)}


def _sweep_stepper(runs: list[ActiveRun]) -> _Advance:
    """Members share one vmapped step. One that starts to explore needs another program, and goes on by itself."""
    batched_step = cache(lambda batch: batch[0].trainer.batched_step(len(batch)))

    def advance() -> dict[ActiveRun, Update]:
        batch = tuple(run for run in runs if not run.trainer.setup.exploration_steps)
        updates = {run: run.trainer.advance(*run.position) for run in runs if run not in batch and not run.finished}
        if not all(run.finished for run in batch):  # finished members are stepped too, which saves a compilation
            inputs = [run.trainer.inputs(*run.position) for run in batch]
            updates |= zip(batch, batched_step(batch)(inputs), strict=True)
        return {run: updates[run] for run in runs if not run.finished}

    return advance


def _finish_update(run: ActiveRun, update: Update, hooks: list[Hook], is_sweep: bool) -> Metrics | None:
    try:
        metrics = run.line = _record(run, update)
        for hook in hooks:
            run.stop_requested |= bool(hook.on_update(run, metrics))
        return metrics
    except JaxrlError as error:
        if not is_sweep or error.exit_status != JaxrlError.exit_status:
            raise
        warn(f"{run.dir.name} has stopped, and is left out of the table. {error}")
        run.failed = True  # one that diverges does not take the others with it
        return None


def _record(run: ActiveRun, update: Update) -> Metrics:
    trainer, (state, played, report), faults = run.trainer, update, update.report.faults
    report = to_python(report.replace(faults=faults.replace(checks=())))
    if trainer.runs_ahead:
        state, played = run.state if report.faults.found else state, run.state.weights
    run.state, run.latest = state, Update(state, played, report)
    if report.faults.found:
        trainer.raise_faults(faults)
    started, run.updated_at = run.updated_at, time.monotonic()
    facts = {"devices": trainer.layout.size, "compilations": len(trainer.traces)}
    progress, hypers = run.progress, trainer.setup.hypers(run.progress.decisions)
    run.totals_before = progress.totals
    progress.learning_rates = {name: float(hyper.learning_rate) for name, hyper in hypers.items()}
    return record(progress, report.summary, report.learning, run.updated_at - started, facts) | run.curriculum.metrics()


def _synchronize(run: ActiveRun, saver: Saver) -> bool:
    """Save if that is due, and return whether a signal asks to stop. All processes act on what any one has seen."""
    seen = [interrupts.is_requested(), run.stop_requested, saver.is_due]
    stopped, run.stop_requested, is_due = map(bool, cluster.largest_of_all(seen))
    if is_due or run.finished:
        saver.save()
    return stopped


def _shown_keys(run: ActiveRun) -> list[str]:
    config, setup, worlds = run.config, run.trainer.setup, run.trainer.collector.worlds
    score = setup.score if setup.score.is_evaluated else Score.of(config, setup.learning, config.default_eval_metric)
    keys = list(score.keys) if config.eval.every else []
    keys += ["elo", "pool_score"] if run.league else []
    keys += run.curriculum.metrics()
    keys += [f"{prefix}episode_return" for prefix in learner_prefixes(config, setup.learning)]
    keys += setup.bounds
    keys += ["success_rate", *setup.score.keys] if worlds.has_infos else worlds.stat_names[:6]
    keys += [f"{name}/life_return" for name in named_groups(setup.models)] or ["life_return"]
    return [*keys, "life_length", "occupancy", "entropy"]
