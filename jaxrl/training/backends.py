"""The two ways to a `Trajectory`: inside the compiled step for JAX worlds, and before it for Python ones."""

import threading
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.config import cluster
from jaxrl.config.runtime import jit_for_once
from jaxrl.config.schema import Config
from jaxrl.envs.host.worlds import HostWorlds
from jaxrl.envs.jax_worlds import JaxWorlds
from jaxrl.envs.registry import Worlds
from jaxrl.ppo.hyper import Hyper
from jaxrl.rollout import device
from jaxrl.rollout.host import HostCollector
from jaxrl.rollout.play import TRAINING_STREAM
from jaxrl.rollout.players import Players
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.slots import across
from jaxrl.slots.events import where_slots
from jaxrl.slots.faults import Faults, Flags, policy_flags
from jaxrl.slots.growth import grown
from jaxrl.slots.spec import WorldSpec
from jaxrl.training.league import with_newcomers
from jaxrl.training.placement import BY_TICK, BY_WORLD, SHARED, Layout
from jaxrl.training.trainer import (
    ADVANCE,
    FAULTS,
    PLAIN,
    STATE,
    Advance,
    Conditions,
    Ongoing,
    RunState,
    Trainer,
    split_key,
)

INPUTS = (STATE, SHARED, SHARED)  # of a step with JAX worlds


def trainer_for(worlds: Worlds, config: Config, devices: Sequence[Any] = ()) -> Trainer:
    """`worlds` are this process's share if they are Python's, and otherwise all. `devices` are all processes'."""
    if worlds.spec.parties or not devices:
        layout = None
    elif isinstance(worlds, HostWorlds):
        counts = cluster.from_all(worlds.count)
        layout = _layout(devices, sum(counts), len(counts) * max(counts))
    else:
        layout = _layout(devices, config.env.num_envs, config.env.num_envs)
    if isinstance(worlds, HostWorlds):
        return HostTrainer(worlds, worlds.settled(config), layout)
    return DeviceTrainer(worlds.with_count(layout.each) if layout else worlds, config, layout)


def _layout(devices: Sequence[Any], worlds: int, places: int) -> Layout:
    devices = devices if cluster.process_count() > 1 else devices[:worlds]
    return Layout(devices, worlds, -(-places // len(devices)))


class DeviceTrainer(Trainer):
    """`worlds` are those of one device."""

    worlds: JaxWorlds

    def __init__(self, worlds: JaxWorlds, config: Config, layout: Layout | None = None) -> None:
        super().__init__(worlds, config, layout)
        self._start = jit_for_once(self.layout.spread(self._reset_worlds, SHARED, (BY_WORLD, FAULTS)))
        self.step = jax.jit(self.layout.spread(self.play_and_learn, INPUTS, ADVANCE), donate_argnums=0)

    def start(self, key: jax.Array, update: int, conditions: Conditions) -> Ongoing:
        ongoing, faults = self._start(*self.layout.place((key, conditions), SHARED))
        self.raise_faults(faults)
        return ongoing

    def advance(self, state: RunState, decisions: int, conditions: Conditions) -> Advance:
        return self.step(*self.inputs(state, decisions, conditions))

    def inputs(self, state: RunState, decisions: int, conditions: Conditions) -> tuple[Any, ...]:
        return self.layout.place((state, *jax.device_put((self.hypers(decisions), conditions))), INPUTS)

    def to_save(self, ongoing: Ongoing) -> Ongoing:
        return ongoing

    def saved_types(self, conditions: Conditions) -> Ongoing:
        types = jax.eval_shape(self._reset_worlds, jax.eval_shape(jax.random.key, 0), conditions)[0]
        return jax.tree.map(lambda own: jax.ShapeDtypeStruct((self.layout.rows, *own.shape[1:]), own.dtype), types)

    def play_and_learn(self, state: RunState, hypers: dict[str, Hyper], conditions: Conditions = PLAIN) -> Advance:
        """One device's part of `step`."""
        key, length = across.own_key(split_key(state.key)[1]), self.config.ppo.rollout_length
        play, players = state.ongoing.play, self.players(state.weights, conditions.rivals)
        if conditions.lessons is not None:
            play = play.replace(worlds=play.worlds.with_lessons(conditions.lessons))
        play, trajectory, faults = device.collect(self.worlds, players, play, key, length)
        each = self.layout.each
        if each * self.layout.size > self.layout.worlds:
            real = across.device_number() * each + jnp.arange(each) < self.layout.worlds
            ongoing = state.ongoing.replace(carry=where_slots(real, state.ongoing.carry, 0))
            state, trajectory = state.replace(ongoing=ongoing), trajectory.only(real)
        return self._digest(state, trajectory, play, faults, hypers)

    def _reset_worlds(self, key: jax.Array, conditions: Conditions) -> tuple[Ongoing, Faults]:
        players = self.players({}, conditions.rivals)
        play, faults = device.start(self.worlds, players, across.own_key(key), conditions.lessons)
        return self._no_episodes_yet(play, self.worlds.count), faults


class HostTrainer(Trainer):
    """A process acts on its first device, and learns on all.

    The worlds may gain slots and groups in the middle of a rollout, and the state then grows with them.
    """

    worlds: HostWorlds

    def __init__(self, worlds: HostWorlds, config: Config, layout: Layout | None = None) -> None:
        super().__init__(worlds, config, layout)
        self._collector = HostCollector(worlds, config.ppo.rollout_length, with_cluster=True)
        self._process = [index] if (index := cluster.process_index()) else []  # it sets apart each one's luck
        self._play_key = jax.jit(lambda key: reduce(jax.random.fold_in, self._process, split_key(key)[1]))
        self.step = jax.jit(self._step, donate_argnums=0)

    def start(self, key: jax.Array, update: int, conditions: Conditions) -> Ongoing:
        self.worlds.set_lessons(conditions.lessons.tolist())
        self.worlds.start([self.config.seed, TRAINING_STREAM, update, *self._process])
        return self._grown(None)

    def advance(self, state: RunState, decisions: int, conditions: Conditions) -> Advance:
        key, spec_before = self.layout.own_part(state.key), self.spec

        def players_for(spec: WorldSpec) -> Players:
            nonlocal state
            if spec is not self.spec:
                self._fit(spec)
                if new := self.learning.keys() - state.learners.keys():
                    state = state.replace(learners=state.learners | self.init_learners(key, new))
            weights = self.layout.own_part(state.weights)
            if rivals := conditions.rivals:
                rivals = rivals.replace(pool=with_newcomers(rivals.pool, weights, len(rivals.chances) - 1))
            return self.players(weights, rivals)

        self.worlds.set_lessons(conditions.lessons.tolist())
        trajectory = self._collector.collect(players_for, self._play_key(key))
        if self.spec is not spec_before:
            state = state.replace(ongoing=self._grown(self.layout.own_part(state.ongoing, BY_WORLD)))
        return self.learn_from(state, trajectory, decisions)

    def learn_from(self, state: RunState, trajectory: Trajectory, decisions: int) -> Advance:
        return self.step(*self.layout.place((state, trajectory, self.hypers(decisions)), _inputs_with(trajectory)))

    def watch(self, stop: threading.Event) -> None:
        self.worlds.stop = stop

    def take_stats(self) -> dict[str, float]:
        return self.worlds.take_stats()

    def _grown(self, ongoing: Ongoing | None) -> Ongoing:
        worlds = max(self.worlds.count, self.layout.rows)
        return jax.device_put(grown(ongoing, jax.eval_shape(lambda: self._no_episodes_yet(None, worlds))))

    def _step(self, state: RunState, trajectory: Trajectory, hypers: dict[str, Hyper]) -> Advance:
        return self.layout.spread(self._learn, _inputs_with(trajectory), ADVANCE)(state, trajectory, hypers)

    def _learn(self, state: RunState, trajectory: Trajectory, hypers: dict[str, Hyper]) -> Advance:
        flags: Flags = {}
        for name, group in trajectory.groups.items():
            flags |= policy_flags(name, group.decision.choice.log_prob, group.decision.choice.value)
        faults = Faults.of((flags, jnp.zeros(trajectory.world.done.shape, jnp.int32)))
        return self._digest(state, trajectory, None, faults, hypers)


def trajectory_spec(trajectory: Trajectory) -> Trajectory:
    specs = jax.tree.map(lambda _: BY_TICK, trajectory)
    groups = {name: own.replace(next_presence=BY_WORLD, next_value=BY_WORLD) for name, own in specs.groups.items()}
    return specs.replace(groups=groups)


def _inputs_with(trajectory: Trajectory) -> tuple[Any, ...]:
    return STATE, trajectory_spec(trajectory), SHARED
