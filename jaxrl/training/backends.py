"""The two ways to a `Trajectory`: inside the compiled step for JAX worlds, and before it for Python ones."""

import threading

import jax
import jax.numpy as jnp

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
from jaxrl.slots.faults import Faults, Flags, policy_flags, raise_first
from jaxrl.slots.growth import grown
from jaxrl.slots.spec import WorldSpec
from jaxrl.training.league import with_newcomers
from jaxrl.training.trainer import PLAIN, Advance, Conditions, Ongoing, RunState, Trainer, split_key


def trainer_for(worlds: Worlds, config: Config) -> Trainer:
    if isinstance(worlds, HostWorlds):
        return HostTrainer(worlds, worlds.settled(config))
    return DeviceTrainer(worlds, config)


class DeviceTrainer(Trainer):
    worlds: JaxWorlds

    def __init__(self, worlds: JaxWorlds, config: Config) -> None:
        super().__init__(worlds, config)
        self._start = jit_for_once(self._reset_worlds)
        self.step = jax.jit(self._step, donate_argnums=0)

    def start(self, key: jax.Array, update: int, conditions: Conditions) -> Ongoing:
        ongoing, faults = self._start(key, conditions)
        raise_first(faults)
        return ongoing

    def advance(self, state: RunState, decisions: int, conditions: Conditions) -> Advance:
        return self.step(state, *jax.device_put((self.hypers(decisions), conditions)))

    def to_save(self, ongoing: Ongoing) -> Ongoing:
        return ongoing

    def saved_types(self, conditions: Conditions) -> Ongoing:
        return jax.eval_shape(self._reset_worlds, jax.eval_shape(jax.random.key, 0), conditions)[0]

    def _reset_worlds(self, key: jax.Array, conditions: Conditions) -> tuple[Ongoing, Faults]:
        play, faults = device.start(self.worlds, self.players({}, conditions.rivals), key, conditions.lessons)
        return self._no_episodes_yet(play), faults

    def _step(self, state: RunState, hypers: dict[str, Hyper], conditions: Conditions = PLAIN) -> Advance:
        key, length = split_key(state.key)[1], self.config.ppo.rollout_length
        play, players = state.ongoing.play, self.players(state.weights, conditions.rivals)
        if conditions.lessons is not None:
            play = play.replace(worlds=play.worlds.with_lessons(conditions.lessons))
        play, trajectory, faults = device.collect(self.worlds, players, play, key, length)
        return self._digest(state, trajectory, play, faults, hypers)


class HostTrainer(Trainer):
    """The worlds may gain slots and groups in the middle of a rollout, and the state then grows with them."""

    worlds: HostWorlds

    def __init__(self, worlds: HostWorlds, config: Config) -> None:
        super().__init__(worlds, config)
        self._collector = HostCollector(worlds, config.ppo.rollout_length)
        self._play_key = jax.jit(lambda key: split_key(key)[1])
        self.step = jax.jit(self._step, donate_argnums=0)

    def start(self, key: jax.Array, update: int, conditions: Conditions) -> Ongoing:
        self.worlds.set_lessons(conditions.lessons.tolist())
        self.worlds.start([self.config.seed, TRAINING_STREAM, update])
        return self._grown(None)

    def advance(self, state: RunState, decisions: int, conditions: Conditions) -> Advance:
        def players_for(spec: WorldSpec) -> Players:
            nonlocal state
            if spec is not self.spec:
                self._fit(spec)
                new = self.learning.keys() - state.learners.keys()
                learners = state.learners | (self.init_learners(state.key, new) if new else {})
                state = state.replace(learners=learners, ongoing=self._grown(state.ongoing))
            if rivals := conditions.rivals:
                rivals = rivals.replace(pool=with_newcomers(rivals.pool, state.weights, len(rivals.chances) - 1))
            return self.players(state.weights, rivals)

        self.worlds.set_lessons(conditions.lessons.tolist())
        trajectory = self._collector.collect(players_for, self._play_key(state.key))
        return self.step(state, trajectory, self.hypers(decisions))

    def watch(self, stop: threading.Event) -> None:
        self.worlds.stop = stop

    def take_stats(self) -> dict[str, float]:
        return self.worlds.take_stats()

    def _grown(self, ongoing: Ongoing | None) -> Ongoing:
        return jax.device_put(grown(ongoing, jax.eval_shape(lambda: self._no_episodes_yet(None))))

    def _step(self, state: RunState, trajectory: Trajectory, hypers: dict[str, Hyper]) -> Advance:
        flags: Flags = {}
        for name, group in trajectory.groups.items():
            flags |= policy_flags(name, group.decision.choice.log_prob, group.decision.choice.value)
        faults = Faults.of((flags, jnp.zeros(trajectory.world.done.shape, jnp.int32)))
        return self._digest(state, trajectory, None, faults, hypers)
