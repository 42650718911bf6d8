"""Trainers set up for measuring, whole or in halves."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks.crowd import Crowd
from benchmarks.dense import DensePlayers, dense_learn
from benchmarks.timing import Program, sized
from jaxrl.config.load import load_config
from jaxrl.envs.registry import open_worlds
from jaxrl.ppo.learn import learn
from jaxrl.rollout import device
from jaxrl.training.backends import DeviceTrainer, trainer_for, trajectory_spec
from jaxrl.training.placement import BY_WORLD, SHARED
from jaxrl.training.session import begin
from jaxrl.training.trainer import STATE, Conditions, RunState


def device_counts() -> dict[str, int]:
    """By the ending of a figure's name. A CPU is also measured as two devices, if it has been split."""
    split = sized(jax.device_count() > 1, False)
    return {"": 1} | ({", two devices": 2} if split else {})


def device_trainer(source: Any = None, env: Any = None, devices: int = 1, **keys: Any) -> DeviceTrainer:
    config = load_config(source, keys)
    with open_worlds(config, env) as worlds:
        trainer = trainer_for(worlds, config, jax.devices()[:devices])
    assert isinstance(trainer, DeviceTrainer)
    return trainer


def crowd_trainer(occupancies: Sequence[float], worlds: int, slots: int = 24, **keys: Any) -> DeviceTrainer:
    """Lesson n has occupancy n, so that one compiled program serves them all."""
    lessons = [{"value": value, "until": {"progress": 1}} for value in occupancies]
    return device_trainer({"env": {"num_envs": worlds, "params": {"occupancy": lessons}}}, Crowd(slots), **keys)


def lesson(index: int) -> Conditions:
    return Conditions(np.array([index], np.int32))


class Loop:
    """Calling it plays a rollout and learns from it. `decisions` lists how many each call has made."""

    def __init__(self, trainer: DeviceTrainer, dense: bool = False, frozen: bool = False, at: int = 0) -> None:
        """`at` is the lesson of a `crowd_trainer`."""
        state, self.decisions = begin(trainer).state, list[int]()
        state = at_lesson(trainer, state, at) if at else state
        so_far = trainer.config.total_steps if frozen else 0  # by the end the rate is zero
        conditions = Conditions(np.full(len(trainer.config.env.params), at, np.int32))
        self._state, *self._inputs = trainer.inputs(state, so_far, conditions)
        step = jax.jit(partial(_dense_step, trainer), donate_argnums=0) if dense else trainer.step
        self.program, self._dense = Program(step, self._state, *self._inputs), dense

    def __call__(self) -> None:
        self._state, *_, report = self.program(self._state, *self._inputs)
        counts = [report] if self._dense else [own["decisions"] for own in report.summary.groups.values()]
        self.decisions.append(sum(map(int, counts)))


def at_lesson(trainer: DeviceTrainer, state: RunState, index: int) -> RunState:
    """With fresh worlds, or a rollout's first tick would have the population of the lesson before."""
    return state.replace(ongoing=trainer.start(state.key, 0, lesson(index)))


def rollout_program(trainer: DeviceTrainer, state: RunState) -> Program:
    def rollout(state: RunState) -> Any:
        play, length = state.ongoing.play, trainer.config.ppo.rollout_length
        return device.collect(trainer.worlds, trainer.players(state.weights), play, state.key, length)[1]

    return Program(jax.jit(rollout), state)


def update_program(
    trainer: DeviceTrainer, state: RunState, trajectory: Any, dense_length: int | None = None
) -> Program:
    def update(state: RunState, trajectory: Any) -> Any:
        rest = (state.learners, trajectory, state.ongoing.carry, trainer.hypers(0), state.key)
        return dense_learn(trainer, dense_length, *rest) if dense_length else learn(trainer.models, trainer.ppo, *rest)

    spread = trainer.layout.spread(update, (STATE, trajectory_spec(trajectory)), (SHARED, BY_WORLD, SHARED))
    return Program(jax.jit(spread), *placed(trainer, state, trajectory))


def placed(trainer: DeviceTrainer, state: RunState, trajectory: Any) -> tuple[RunState, Any]:
    return trainer.layout.place((state, trajectory), (STATE, trajectory_spec(trajectory)))


def _dense_step(trainer: DeviceTrainer, state: RunState, hypers: Any, conditions: Conditions) -> Any:
    key, play_key, learn_key = jax.random.split(state.key, 3)
    players, length = DensePlayers(trainer.spec, trainer.models, state.weights), trainer.config.ppo.rollout_length
    play, trajectory, _ = device.collect(trainer.worlds, players, state.ongoing.play, play_key, length)
    learners, carry = dense_learn(trainer, length, state.learners, trajectory, state.ongoing.carry, hypers, learn_key)
    decisions = sum(group.trained.sum() for group in trajectory.groups.values())
    return RunState(key, learners, state.ongoing.replace(play=play, carry=carry)), decisions
