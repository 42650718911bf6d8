"""Two ways to keep the device busy while Python works: one for JAX worlds, and one for Python worlds."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from jaxrl.envs.infos import LastInfo
from jaxrl.policy.model import Weights
from jaxrl.rollout.collector import Conditions
from jaxrl.rollout.host import HostCollector
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.runtime import interrupts
from jaxrl.runtime.devices import spare_device
from jaxrl.training.state import TrainState
from jaxrl.training.step import split_key
from jaxrl.training.trainer import Rollout, Trainer, Update


class Lookahead:
    """Starts the next update on a thread, while Python handles this one. The results equal the trainer's.

    It assumes that the lessons and opponents stay as they are. If they change, or the run stops, that work is dropped.
    So the step must not donate its state.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        # A GPU's step blocks its caller at each turn of a loop, so it takes a thread to get ahead of it.
        self._thread = ThreadPoolExecutor(1, "jaxrl-step")
        self._next: Future[Update] | None = None
        self._conditions: Conditions | None = None  # of the last call

    def advance(self, state: TrainState, decisions: int, conditions: Conditions) -> Update:
        """`state` and `decisions` follow from what the last call gave."""
        is_steady = self._conditions is None or _same(conditions, self._conditions)
        advance = (self._next if self._next and is_steady else self._start(state, decisions, conditions)).result()
        self._next, self._conditions = None, conditions
        state, _, report = advance
        counts = [group["decisions"] for group in report.summary.groups.values()]  # the schedules need them
        has_faults, counts = jax.device_get((report.faults.found, counts))
        decisions += sum(map(int, counts))
        if is_steady and not has_faults and decisions < self.trainer.setup.config.total_steps:
            self._next = self._start(state, decisions, conditions)
        return advance

    def close(self) -> None:
        self._thread.shutdown()

    def _start(self, state: TrainState, decisions: int, conditions: Conditions) -> Future[Update]:
        inputs = self.trainer.inputs(state, decisions, conditions)
        # Compiled here, since JAX's settings hold for one thread only.
        return self._thread.submit(self.trainer.step_for(inputs), *inputs)


def _same(one: Conditions, other: Conditions) -> bool:
    """What is on the device, the pool of opponents, is never changed in place."""
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return all(a is b if isinstance(a, jax.Array) else np.array_equal(a, b) for a, b in pairs)


class _Played(NamedTuple):
    rollout: Rollout
    weights: dict[str, Weights]
    infos: list[LastInfo]


class Overlap:
    """Learns from a rollout on a thread, while Python worlds play the next with the weights from before that update.

    Both have ended when `advance` returns. So the hooks run alone, and no result depends on timing.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._thread = ThreadPoolExecutor(1, "jaxrl-step")
        self._learner = trainer.layout.local_devices[0]
        self._actor = spare_device(trainer.layout.local_devices) or self._learner
        self._next_key = jax.jit(lambda key: split_key(key)[0])
        self._next: _Played | BaseException | None = None

    def advance(self, trainer: Trainer, state: TrainState, decisions: int, conditions: Conditions) -> Update:
        """If the next rollout fails, this update still counts, and the next call raises the error."""
        collector, (weights, key) = trainer.collector, trainer.layout.local_part((state.weights, state.key))
        assert isinstance(collector, HostCollector)
        if isinstance(self._next, BaseException):
            raise self._next
        played, self._next = self._next or self._play(trainer, weights, key, conditions), None
        feed = played.rollout.feed
        assert isinstance(feed, Trajectory)
        inputs = trainer.inputs_from(state, decisions, played.rollout._replace(feed=collector.with_next_obs(feed)))
        update = self._thread.submit(lambda step: jax.block_until_ready(step(*inputs)), trainer.step_for(inputs))
        decisions += sum(int(np.sum(group.trained)) for group in feed.groups.values())
        if decisions < trainer.setup.config.total_steps and not interrupts.is_requested():
            try:
                weights = trainer.layout.local_part(inputs[0].weights)
                self._next = self._play(trainer, weights, self._next_key(key), conditions)
            except (Exception, interrupts.Abandoned) as error:
                self._next = error
        collector.worlds.infos.of_rollout = played.infos
        return update.result()._replace(played=played.weights)

    def close(self) -> None:
        self._thread.shutdown()

    def _play(self, trainer: Trainer, weights: dict[str, Weights], key: jax.Array, conditions: Conditions) -> _Played:
        with jax.default_device(self._actor):
            rollout = trainer.play(jax.device_put(weights, self._actor), jax.device_put(key, self._actor), conditions)

        def copied(leaf: object) -> object:
            """The next rollout writes over the collector's buffers."""
            return jax.device_put(leaf, self._learner, may_alias=False) if isinstance(leaf, jax.Array) else leaf

        feed, newcomers = jax.block_until_ready(jax.tree.map(copied, (rollout.feed, rollout.newcomers)))
        weights = weights | {name: learner.weights for name, learner in newcomers.items()}
        return _Played(Rollout(feed, rollout.spec, newcomers), weights, trainer.collector.worlds.last_infos())
