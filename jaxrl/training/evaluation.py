"""`eval.every`: scoring the current policy, keeping the best, and stopping early."""

import jax
import numpy as np

from jaxrl.config.schema import EVAL
from jaxrl.errors import suggest, warn
from jaxrl.reporting.display import figure, say
from jaxrl.rollout.summary import Metrics, look_up
from jaxrl.runtime import cluster
from jaxrl.runtime.interrupts import interruptible
from jaxrl.training.hook import Hook, LiveRun
from jaxrl.training.run import ActiveRun


class Evaluation(Hook):
    def __init__(self, active: ActiveRun) -> None:
        self._active, self._decisions = active, active.progress.decisions
        active.called_off |= self._is_out_of_patience()  # a run that stopped early stays so when it is resumed

    def on_update(self, run: LiveRun, metrics: Metrics) -> bool:
        active, trainer = self._active, self._active.trainer
        every, before, self._decisions = trainer.setup.config.eval.every, self._decisions, active.progress.decisions
        assert every
        if before // every == self._decisions // every and not active.finished:
            return False
        weights = jax.tree.map(np.array, trainer.layout.own_part(active.state.weights))  # the next step uses them up
        with cluster.together(), interruptible():
            own = trainer.held_out and trainer.held_out.score(trainer.setup, jax.device_put(weights))
        result = cluster.from_all(own)[0]
        metrics |= {EVAL + name: value for name, value in result.items()}
        if active.best.metric.startswith(EVAL):
            name = active.best.metric.removeprefix(EVAL)
            if (score := look_up(result, name)) is None:
                warn(f"An evaluation has no '{name}' for checkpoint.best_by. {suggest(name, result)}", active.warned)
            active.best.consider_evaluated(score, metrics["update"], weights)
        return self._is_out_of_patience()

    def _is_out_of_patience(self) -> bool:
        best, patience = self._active.best, self._active.trainer.setup.config.eval.patience
        if is_out := bool(patience and best.scores_seen >= patience):
            say(f"{best.metric} has not beaten {figure(best.score)} in {patience} evaluations (eval.patience).")
        return is_out
