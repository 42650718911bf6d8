"""Keeping an accelerator busy with the next update while Python reads the last one's report."""

from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from jaxrl.rollout.collector import Conditions
from jaxrl.training.state import TrainState
from jaxrl.training.trainer import Trainer, Update


class Lookahead:
    """`advance` gives just what the trainer's would, having started on it during the call before.

    It bets that the lessons and opponents stay as they are. If they change, or the run stops, that work is dropped.
    So the step must not donate its state.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._setup = trainer, trainer.setup
        # A GPU's step blocks its caller at each turn of a loop, so it takes a thread to get ahead of it.
        self._thread = ThreadPoolExecutor(1, "jaxrl-step")
        self._next: Future[Update] | None = None
        self._conditions: Conditions | None = None  # of the last call

    def advance(self, state: TrainState, decisions: int, conditions: Conditions) -> Update:
        """`state` and `decisions` follow from what the last call gave."""
        if self._trainer.setup is not self._setup:  # it has taken on a signal
            self._setup, self._next = self._trainer.setup, None
        is_steady = self._conditions is None or _same(conditions, self._conditions)
        advance = (self._next if self._next and is_steady else self._start(state, decisions, conditions)).result()
        self._next, self._conditions = None, conditions
        state, _, report = advance
        counts = [group["decisions"] for group in report.summary.groups.values()]  # the schedules need them
        has_faults, counts = jax.device_get((report.faults.found, counts))
        decisions += sum(map(int, counts))
        if is_steady and not has_faults and decisions < self._trainer.setup.config.total_steps:
            self._next = self._start(state, decisions, conditions)
        return advance

    def close(self) -> None:
        self._thread.shutdown()

    def _start(self, state: TrainState, decisions: int, conditions: Conditions) -> Future[Update]:
        inputs = self._trainer.inputs(state, decisions, conditions)
        # Compiled here, since JAX's settings hold for one thread only.
        return self._thread.submit(self._trainer.step_for(inputs), *inputs)


def _same(one: Conditions, other: Conditions) -> bool:
    """What is on the device, the pool of opponents, is never changed in place."""
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return all(a is b if isinstance(a, jax.Array) else np.array_equal(a, b) for a, b in pairs)
