"""A run's state, and the step that every kind of world shares: learning from a rollout."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from itertools import combinations
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.config.runtime import jit_for_once
from jaxrl.config.schema import Config
from jaxrl.envs.registry import Worlds
from jaxrl.errors import ConfigError
from jaxrl.policy.model import Weights, build_models, learning
from jaxrl.ppo.hyper import Hyper
from jaxrl.ppo.learn import Carry, LearnReport, learn
from jaxrl.ppo.optimizer import init_optimizer
from jaxrl.ppo.update import Learner
from jaxrl.rollout.matches import score_table
from jaxrl.rollout.players import Players
from jaxrl.rollout.rivals import Rivals
from jaxrl.rollout.summary import Summary, named_groups, summarize
from jaxrl.rollout.tally import Tally, count
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.slots.faults import Faults
from jaxrl.slots.spec import WorldSpec
from jaxrl.training.best import check_best_by, measures
from jaxrl.training.curriculum import check_measures
from jaxrl.training.league import check_self_play


class Ongoing(struct.PyTreeNode):
    """The episodes in progress: the only part of a run that depends on the number of worlds and slots."""

    play: Any  # JAX worlds and their agents' memories; None for Python worlds
    carry: Carry
    tally: Tally


class RunState(struct.PyTreeNode):
    key: jax.Array
    learners: dict[str, Learner]
    ongoing: Ongoing

    @property
    def weights(self) -> dict[str, Weights]:
        return {name: learner.weights for name, learner in self.learners.items()}


class Conditions(struct.PyTreeNode):
    """What the curriculum and the league set for a rollout. It is traced, so a change compiles nothing."""

    lessons: Any = None  # [param]; None leaves them as they are
    rivals: Rivals | None = None


PLAIN = Conditions()


class Report(struct.PyTreeNode):
    """The few numbers that leave the device after an update."""

    summary: Summary
    learning: dict[str, LearnReport]
    mates: dict[tuple[str, str], jax.Array]  # two groups had members in one team
    faults: Faults
    scores: jax.Array | None  # under self-play; see `score_table`


Advance = tuple[RunState, dict[str, Weights], Report]  # the weights are those that played the rollout


class Trainer(ABC):
    """The static half of a run. Its subclasses differ only in how they come by a `Trajectory`."""

    def __init__(self, worlds: Worlds, config: Config) -> None:
        self.worlds, self.config = worlds, config
        self.compilations = 0
        self._fit(worlds.spec)
        names = measures(config, named_groups({**config.groups, **self.models}), worlds.stat_names)
        check_best_by(config, names)
        check_measures(config, names)
        if config.self_play.enabled:
            check_self_play(config, worlds.spec)
        if worlds.spec.num_teams == 1 and not worlds.spec.parties:
            self.check_teams(dict.fromkeys(combinations(self.learning, 2), True))

    @abstractmethod
    def start(self, key: jax.Array, update: int, conditions: Conditions) -> Ongoing:
        """Reset the worlds, for a run that has had `update` updates."""

    @abstractmethod
    def advance(self, state: RunState, decisions: int, conditions: Conditions) -> Advance:
        """Play a rollout and learn from it, `decisions` into the run. `state` is used up."""

    def watch(self, stop: threading.Event) -> None:  # noqa: B027
        """Once `stop` is set, `advance` may raise `Abandoned`, with the state left whole."""

    def take_stats(self) -> dict[str, float]:
        """Those that do not come with a rollout's episodes."""
        return {}

    def to_save(self, ongoing: Ongoing) -> Ongoing | None:
        return None

    def saved_types(self, conditions: Conditions) -> Ongoing | None:
        """The shapes and types of what `to_save` gives."""
        return None

    def players(self, weights: Mapping[str, Weights], rivals: Rivals | None = None) -> Players:
        return Players(self.spec, self.models, weights, self.learning if rivals else {}, rivals)

    def hypers(self, decisions: int) -> dict[str, Hyper]:
        return {name: Hyper.at(decisions / self.config.total_steps, ppo) for name, ppo in self.ppo.items()}

    def init_learners(self, key: jax.Array, names: Collection[str] | None = None) -> dict[str, Learner]:
        models = {name: model for name, model in self.learning.items() if names is None or name in names}

        def init(key: jax.Array) -> dict[str, Learner]:
            keys = jax.random.split(key, len(models))
            weights = {name: model.init(key) for (name, model), key in zip(models.items(), keys, strict=True)}
            return {name: Learner(own, init_optimizer(own.params)) for name, own in weights.items()}

        return jit_for_once(init)(key)

    def check_teams(self, mates: Mapping[tuple[str, str], Any]) -> None:
        """A team's return is bootstrapped from all its members' values, so they have to mean the same."""
        for (one, other), are_mates in mates.items():
            for key in ("gamma", "gae_lambda"):
                if are_mates and getattr(self.ppo[one], key) != getattr(self.ppo[other], key):
                    raise ConfigError(
                        f"The groups '{one}' and '{other}' are in one team, so they must share ppo.{key}. "
                        "Set it at the top level, or put them in different teams."
                    )

    def _fit(self, spec: WorldSpec) -> None:
        self.spec = spec
        self.models = build_models(spec, self.config)
        self.learning = learning(self.models)
        self.ppo = {name: self.config.for_group(name).ppo for name in self.learning}

    def _no_episodes_yet(self, play: Any) -> Ongoing:
        worlds = self.worlds.count
        return Ongoing(play, Carry.empty(self.learning, worlds, self.spec.num_teams), Tally.zeros(self.spec, worlds))

    def _digest(
        self, state: RunState, trajectory: Trajectory, play: Any, faults: Faults, hypers: dict[str, Hyper]
    ) -> Advance:
        """After a fault the state comes back as it went in, so there is always a sound one to save."""
        self.compilations += 1  # this body runs only while JAX traces it
        key, _, learn_key = split_key(state.key)
        ongoing = state.ongoing
        learners, carry, learnt = learn(
            self.models, self.ppo, state.learners, trajectory, ongoing.carry, hypers, learn_key
        )
        tally, sums = count(ongoing.tally, trajectory)
        # Sums of huge but finite rewards can overflow, and no checkpoint may hold the result.
        held = {name: own.replace(earned=_finite(own.earned)) for name, own in carry.open.items()}
        carry, tally = Carry(held, _finite(carry.team_estimate)), jax.tree.map(_finite, tally)
        stepped = RunState(key, learners, Ongoing(play, carry, tally))
        kept = jax.lax.cond(faults.found, lambda: state, lambda: stepped)
        mates = {(a, b): (sums.groups[a].teams & sums.groups[b].teams).any() for a, b in combinations(self.learning, 2)}
        scores = score_table(trajectory, sums, self.config.self_play.pool_size + 2) if trajectory.matchups else None
        return kept, state.weights, Report(summarize(trajectory, sums), learnt, mates, faults, scores)


def split_key(key: jax.Array) -> Any:
    """The keys for the next update, for this one's rollout, and for its learning."""
    return jax.random.split(key, 3)


def _finite(array: jax.Array) -> jax.Array:
    return jnp.nan_to_num(array) if jnp.issubdtype(array.dtype, jnp.floating) else array
