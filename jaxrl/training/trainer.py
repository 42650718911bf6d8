"""The compiled heart of a run: its state, and the step that plays a rollout and learns from it."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.config.schema import Config
from jaxrl.envs.jax_worlds import JaxWorlds
from jaxrl.policy.model import Weights, build_models
from jaxrl.ppo.hyper import Hyper
from jaxrl.ppo.learn import Carry, LearnReport, learn
from jaxrl.ppo.optimizer import init_optimizer
from jaxrl.ppo.update import Learner
from jaxrl.rollout import device
from jaxrl.rollout.summary import Summary, summarize
from jaxrl.rollout.tally import Tally, count
from jaxrl.slots.faults import Faults, any_fault


class Ongoing(struct.PyTreeNode):
    """The episodes in progress: the only part of a run that depends on the number of worlds and slots."""

    play: device.PlayState
    carry: Carry
    tally: Tally


class RunState(struct.PyTreeNode):
    key: jax.Array
    learners: dict[str, Learner]
    ongoing: Ongoing

    @property
    def weights(self) -> dict[str, Weights]:
        return {name: learner.weights for name, learner in self.learners.items()}


class Report(struct.PyTreeNode):
    """The scalars that leave the device after an update."""

    summary: Summary
    learning: dict[str, LearnReport]
    faults: Faults


class Trainer:
    """The static half of a run."""

    def __init__(self, worlds: JaxWorlds, config: Config) -> None:
        self.worlds, self.config = worlds, config
        self.models = build_models(worlds.spec, config)
        self.ppo = {name: config.for_group(name).ppo for name in self.models}
        self.compilations = 0
        self.init_learners = jax.jit(self._init_learners)
        self.start_worlds = jax.jit(self._start_worlds)
        self.step = jax.jit(self._step, donate_argnums=0)

    def hypers(self, decisions: int) -> dict[str, Hyper]:
        return {name: Hyper.at(decisions / self.config.total_steps, ppo) for name, ppo in self.ppo.items()}

    def _init_learners(self, key: jax.Array) -> dict[str, Learner]:
        keys = jax.random.split(key, len(self.models))
        weights = {name: model.init(key) for (name, model), key in zip(self.models.items(), keys, strict=True)}
        return {name: Learner(own, init_optimizer(own.params)) for name, own in weights.items()}

    def _start_worlds(self, key: jax.Array) -> tuple[Ongoing, Faults]:
        spec, num_worlds = self.worlds.spec, self.config.env.num_envs
        play, faults = device.start(self.worlds, self.models, key, num_worlds)
        return Ongoing(
            play, Carry.empty(self.models, num_worlds, spec.num_teams), Tally.zeros(spec, num_worlds)
        ), faults

    def _step(self, state: RunState, hypers: dict[str, Hyper]) -> tuple[RunState, dict[str, Weights], Report]:
        """The next state, the weights that played the rollout, and the report.

        After a fault the state comes back as it went in, so there is always a sound one to save.
        """
        self.compilations += 1  # this body runs only while JAX traces it
        key, play_key, learn_key = jax.random.split(state.key, 3)
        ongoing, length = state.ongoing, self.config.ppo.rollout_length
        play, trajectory, faults = device.collect(
            self.worlds, self.models, state.weights, ongoing.play, play_key, length
        )
        learners, carry, learning = learn(
            self.models, self.ppo, state.learners, trajectory, ongoing.carry, hypers, learn_key
        )
        tally, sums = count(ongoing.tally, trajectory)
        # Sums of huge but finite rewards can overflow, and no checkpoint may hold the result.
        carry, tally = jax.tree.map(_finite, (carry, tally))
        stepped = RunState(key, learners, Ongoing(play, carry, tally))
        kept = jax.lax.cond(any_fault(faults), lambda: state, lambda: stepped)
        return kept, state.weights, Report(summarize(trajectory, sums), learning, faults)


def _finite(array: jax.Array) -> Any:
    return jnp.nan_to_num(array) if jnp.issubdtype(array.dtype, jnp.floating) else array
