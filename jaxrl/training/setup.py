"""Everything that is fixed while a step runs: the config, the collector, the networks and the signals."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Self

import jax
import numpy as np

from jaxrl.config.schema import Config, IntrinsicConfig, SignalsConfig
from jaxrl.demos.reader import DemoCache
from jaxrl.demos.recording import Demonstrations
from jaxrl.envs.infos import SUM
from jaxrl.envs.worlds import Worlds
from jaxrl.errors import ConfigError
from jaxrl.evaluation.players import Roles
from jaxrl.metrics.score import Score
from jaxrl.policy.model import Model, Weights, learning
from jaxrl.ppo.hyper import Hyper
from jaxrl.ppo.learner import GroupSetup, Learner
from jaxrl.ppo.returns import Carry
from jaxrl.rollout.collector import Collector, PlayState
from jaxrl.rollout.episode_stats import EpisodeStats
from jaxrl.rollout.factory import collector_for
from jaxrl.rollout.players import Players
from jaxrl.rollout.summary import named_groups
from jaxrl.rollout.trajectory import stride_for
from jaxrl.selfplay.league import check_self_play
from jaxrl.selfplay.opponents import Opponents
from jaxrl.signals import limit
from jaxrl.signals.cloning import Cloning
from jaxrl.signals.exploration import AUTO_STRENGTH, Exploration
from jaxrl.signals.gail import Gail
from jaxrl.signals.intrinsic import RND, Curiosity
from jaxrl.signals.protocol import Signals
from jaxrl.signals.signal import Signal, check_signals, user_signals
from jaxrl.slots.spec import WorldSpec
from jaxrl.training.best import check_best_by, measures
from jaxrl.training.curriculum import check_measures
from jaxrl.training.state import Episodes


@dataclass(frozen=True, eq=False)
class Setup:
    config: Config
    collector: Collector
    roles: Roles
    spec: WorldSpec  # when Python worlds gain slots or groups, a new setup follows them
    signals: Sequence[Signal] = ()
    demo_cache: DemoCache = field(default_factory=DemoCache)
    exploration_steps: int | None = None  # once `signals.auto` has turned RND on: the decision count at which it ends

    @classmethod
    def of(
        cls,
        worlds: Worlds,
        config: Config,
        devices: Sequence[jax.Device] = (),
        signals: Sequence[Signal] = (),
        roles: Roles | None = None,
    ) -> Self:
        """Raises `ConfigError` for any combination that would fail later."""
        spec = worlds.spec
        needs_next_obs = bool(signals or config.limits or set(config.signal_names) - {"cloning"})
        collector = collector_for(worlds, config.ppo.rollout_length, devices, needs_next_obs)
        setup = cls(config, collector, roles or Roles(config), spec, signals)
        groups = {**config.groups, **setup.models}
        names = measures(config, named_groups(groups), worlds.stat_names)
        check_best_by(config, names, worlds.has_infos)
        check_measures(config, names, worlds.has_infos)
        check_signals(signals, [name for name in groups if not config.is_fixed(name)], config.signal_names)
        for name, group in setup.groups.items():
            if not (group.world_reward or group.signals):
                raise ConfigError(f"With signals.world_reward off and no signal, '{name}' has nothing to learn from.")
        if config.self_play.enabled:
            check_self_play(config, spec)
        if spec.num_teams == 1 and spec.rule.groups_meet:
            setup.check_teams(dict.fromkeys(combinations(setup.learning, 2), True))
        return setup

    @cached_property
    def models(self) -> dict[str, Model]:
        return self.roles.models(self.spec, self.config)

    @cached_property
    def learning(self) -> dict[str, Model]:
        """The models of the groups that learn."""
        return learning(self.models)

    @cached_property
    def groups(self) -> dict[str, GroupSetup]:
        groups = {}
        for name, model in self.learning.items():
            config = self._configs[name]
            built_in = built_in_signals(model, config, self.demos[name], self.exploration_steps is not None)
            signals = {**built_in, **user_signals(self.signals, model.group)}
            groups[name] = GroupSetup(model, config.ppo, signals, config.signals.world_reward)
        return groups

    @cached_property
    def demos(self) -> dict[str, dict[str, Demonstrations]]:
        """By group and signal."""
        return {name: self.demo_cache.of_group(name, self.spec, config) for name, config in self._configs.items()}

    @cached_property
    def _configs(self) -> dict[str, Config]:
        """Each learning group's config, with the signals that are active now."""
        configs = {name: self.config.for_group(name) for name in self.learning}
        if self.exploration_steps is None:
            return configs
        signals = SignalsConfig(rnd=IntrinsicConfig(strength=AUTO_STRENGTH, steps=self.exploration_steps))
        return {name: config.model_copy(update={"signals": signals}) for name, config in configs.items()}

    @property
    def built_in_signal_names(self) -> list[str]:
        limits = [limit.PREFIX + name for name in self.config.limits]
        return [*(["rnd"] if self.exploration_steps else self.config.signal_names), *limits]

    @property
    def may_explore(self) -> bool:
        """Whether `signals.auto` is free to turn RND on."""
        return self.config.signals.auto and not self.config.signal_names and not self.signals

    @cached_property
    def score(self) -> Score:
        """What the best policy is chosen by."""
        return Score.of(self.config, self.learning)

    @cached_property
    def bounds(self) -> dict[str, float]:
        """By metric. Each group that learns has to keep to the limits."""
        prefixes = [f"{name}/" for name in named_groups(self.models) if name in self.learning] or [""]
        return {prefix + name + SUM: bound for name, bound in self.config.limits.items() for prefix in prefixes}

    @cached_property
    def strides(self) -> dict[str, int]:
        """Of the groups that keep only some of their memories. A cost's critic needs that of every decision."""
        strides = {name: stride_for(group.row_length) for name, group in self.groups.items()}
        return {name: stride for name, stride in strides.items() if stride > 1 and not self.config.limits}

    def variant(self, config: Config) -> Self:
        """A setup with the same models, for a config that differs only in what is not compiled."""
        other = replace(self, config=config)
        vars(other)["models"] = self.models
        return other

    def players(self, weights: Mapping[str, Weights], opponents: Opponents | None = None) -> Players:
        frozen = self.learning if self.config.self_play.enabled else {}
        return Players(self.spec, self.models, weights, frozen, opponents, strides=self.strides)

    def hypers(self, decisions: int) -> dict[str, Hyper]:
        def hyper_of(config: Config) -> Hyper:
            hyper, signals = Hyper.at(decisions / config.total_steps, config.ppo), config.signals
            return hyper.replace(
                strengths={name: np.float32(getattr(signals, name).strength_at(decisions)) for name in signals.names}
            )

        return {name: hyper_of(config) for name, config in self._configs.items()}

    def new_learners(self, names: Sequence[str], key: jax.Array) -> dict[str, Learner]:
        keys = dict(zip(names, jax.random.split(key, len(names)), strict=True))
        return {name: Learner.new(self.groups[name], keys[name]) for name in names}

    def new_episodes(self, play: PlayState | None, worlds: int) -> Episodes:
        carry = Carry.empty(self.learning, worlds, self.spec.num_teams, self.config.limits)
        return Episodes(play, carry, EpisodeStats.zeros(self.spec, worlds))

    def check_teams(self, mates: Mapping[tuple[str, str], object]) -> None:
        """A team's return is bootstrapped from all its members' values, so they have to be discounted alike."""
        for (one, other), are_mates in mates.items():
            for key in ("gamma", "gae_lambda"):
                if are_mates and getattr(self.groups[one].ppo, key) != getattr(self.groups[other].ppo, key):
                    raise ConfigError(
                        f"The groups '{one}' and '{other}' are in one team, so they must share ppo.{key}. "
                        "Set it at the top level, or put them in different teams."
                    )


def built_in_signals(model: Model, config: Config, with_demos: Collection[str], is_auto: bool) -> Signals:
    """`config` is the group's. `with_demos` names the signals whose demonstrations have lives of this group."""
    given = config.signals
    signals = {
        "rnd": given.rnd and (Exploration if is_auto else RND)(model, given.rnd),
        "curiosity": given.curiosity and Curiosity(model, given.curiosity),
        "gail": given.gail and "gail" in with_demos and Gail(model, given.gail),
        "cloning": "cloning" in with_demos and Cloning(model, config.ppo.sequence_length),
    }
    limits = {limit.PREFIX + name: limit.Limit(model, name, bound) for name, bound in config.limits.items()}
    return {name: signal for name, signal in signals.items() if signal} | limits
