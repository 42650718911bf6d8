"""A run's state, and the step that every kind of world shares: learning from a rollout."""

import copy
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from itertools import combinations
from typing import Any, Self, cast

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
from jaxrl.slots import across
from jaxrl.slots.faults import Faults, raise_first
from jaxrl.slots.spec import WorldSpec
from jaxrl.training.best import check_best_by, measures
from jaxrl.training.curriculum import check_measures
from jaxrl.training.league import check_self_play
from jaxrl.training.placement import BY_TICK, BY_WORLD, SHARED, Layout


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


def _layouts() -> tuple[Any, Any, Any]:
    shared: Any = SHARED
    state, faults = RunState(shared, shared, cast(Any, BY_WORLD)), Faults(shared, cast(Any, BY_TICK))
    return state, faults, (state, shared, Report(shared, shared, shared, faults, shared))


STATE, FAULTS, ADVANCE = _layouts()


class Trainer(ABC):
    """The static half of a run. Its subclasses differ only in how they come by a `Trajectory`."""

    def __init__(self, worlds: Worlds, config: Config, layout: Layout | None = None) -> None:
        self.worlds, self.config = worlds, config
        self.layout = layout or Layout([], worlds.count, worlds.count)
        self.compilations = 0
        self._init = jit_for_once(self._new_learners, static_argnums=1)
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

    def variant(self, config: Config) -> Self:
        """For a config that differs only in what is not compiled. It shares this one's programs."""
        other = copy.copy(self)
        other.config, other.ppo = config, {name: config.for_group(name).ppo for name in self.learning}
        return other

    def raise_faults(self, faults: Faults) -> None:
        if faults.found:
            raise_first(self.layout.whole(faults))

    def players(self, weights: Mapping[str, Weights], rivals: Rivals | None = None) -> Players:
        return Players(self.spec, self.models, weights, self.learning if rivals else {}, rivals)

    def hypers(self, decisions: int) -> dict[str, Hyper]:
        return {name: Hyper.at(decisions / self.config.total_steps, ppo) for name, ppo in self.ppo.items()}

    def init_learners(self, key: jax.Array, names: Collection[str] | None = None) -> dict[str, Learner]:
        return self._init(key, tuple(name for name in self.learning if names is None or name in names))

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

    def _new_learners(self, key: jax.Array, names: tuple[str, ...]) -> dict[str, Learner]:
        keys = jax.random.split(key, len(names))
        weights = {name: self.learning[name].init(key) for name, key in zip(names, keys, strict=True)}
        return {name: Learner(own, init_optimizer(own.params)) for name, own in weights.items()}

    def _no_episodes_yet(self, play: Any, worlds: int) -> Ongoing:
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
        summary = summarize(trajectory, sums, self.layout.worlds if self.layout.size > 1 else None)
        return kept, state.weights, Report(summary, learnt, across.total(mates), faults, scores)


def split_key(key: jax.Array) -> Any:
    """The keys for the next update, for this one's rollout, and for its learning."""
    return jax.random.split(key, 3)


def _finite(array: jax.Array) -> jax.Array:
    return jnp.nan_to_num(array) if jnp.issubdtype(array.dtype, jnp.floating) else array
