"""Worlds that are played without learning, and who plays them: for `eval`, `record`, `play` and `eval.every`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from numbers import Real
from typing import NoReturn

import jax
import numpy as np

from jaxrl.config.load import ConfigSource
from jaxrl.config.schema import Config
from jaxrl.envs.registry import config_and_env, open_worlds
from jaxrl.envs.worlds import Worlds
from jaxrl.errors import ConfigError
from jaxrl.evaluation.players import Cast, PolicySource, Roles, StoredRun, Trusted, trusted_code
from jaxrl.evaluation.scoring import TICK_CAP, Evaluator
from jaxrl.policy.fixed import FrozenModel, ScriptedModel, with_group
from jaxrl.policy.model import Model, RandomModel, learning
from jaxrl.rollout.collector import PlayersFor
from jaxrl.rollout.players import Players
from jaxrl.runtime.devices import find_device, use_compilation_cache
from jaxrl.selfplay.opponents import NEEDS_TEAMS, Opponents
from jaxrl.slots.spec import GroupSpec, Spaces, WorldSpec
from jaxrl.storage.policies import check_fits, stored_spaces, weights_from
from jaxrl.storage.run_config import config_source, migrated

DEFAULT_EPISODES = 100


@dataclass(frozen=True)
class EvalSession:
    config: Config
    worlds: Worlds
    roles: Roles
    trusted: Trusted
    run: StoredRun | None  # whose worlds these are

    def cast(self, player: PolicySource) -> Cast:
        """The models and weights with which `player` takes the groups that learn. In a run's world it needs all."""
        spec = self.worlds.spec
        groups = self._not_fixed(spec)
        if player is self.run:  # the config's models, since an override may say where their code has moved
            models = self.roles.models(spec, self.config)
            check_fits(player.checkpoint, trained := learning(models), unused=models.keys() - groups.keys())
            frozen: dict[str, Model] = {name: FrozenModel(groups[name], model) for name, model in trained.items()}
            return frozen, weights_from(player.arrays, trained)
        models, weights = player.cast(groups, self.trusted)
        if self.run and (missing := groups.keys() - models.keys()):
            raise ConfigError(f"One of the players has no policy for the group {', '.join(sorted(missing))}.")
        return models, weights

    def players(
        self, player: PolicySource | Cast, against: PolicySource | None = None, deterministic: bool = False
    ) -> PlayersFor:
        """`against` plays the other teams. `player` plays at random in a group that it has no policy for."""
        models, weights = self.cast(player) if isinstance(player, PolicySource) else player
        weights = jax.device_put(weights)
        stored, opponents = self._opponents(against) if against else ({}, None)

        @cache
        def players_for(spec: WorldSpec) -> Players:
            at_random = {name: RandomModel(group) for name, group in spec.groups.items()}
            cast = {name: with_group(model, spec.groups[name]) for name, model in models.items() if name in spec.groups}
            players = Players(spec, at_random | cast | self.roles.fixed(spec), weights, deterministic=deterministic)
            if against is None or opponents is None:
                return players
            # A function, or random play, also takes the groups that appear later.
            theirs = stored if opponents.pool else against.cast(spec.groups, self.trusted)[0]
            lacking = {name: _unplayable(group) for name, group in self._not_fixed(spec).items()}
            return replace(players, opponent_models=lacking | theirs, opponents=opponents)

        return players_for

    def evaluator(self, keeps_decisions: bool) -> Evaluator:
        if keeps_decisions and self.worlds.is_python:
            self.worlds.configure(self.config.keeping_steps())
        return Evaluator(self.worlds, keeps_decisions, fixed=list(filter(self.config.is_fixed, self.config.groups)))

    def _not_fixed(self, spec: WorldSpec) -> dict[str, GroupSpec]:
        return {name: group for name, group in spec.groups.items() if not self.config.is_fixed(name)}

    def _opponents(self, against: PolicySource) -> tuple[dict[str, Model], Opponents]:
        spec = self.worlds.spec
        if spec.num_teams < 2:
            raise ConfigError(f"Playing against an opponent {NEEDS_TEAMS}")
        models, weights = against.cast(spec.groups, self.trusted)
        pool = jax.device_put(jax.tree.map(lambda array: array[None], weights))
        sides = np.asarray(spec.rule.sides(self.worlds.count, spec.num_teams), np.int32)
        return models, Opponents(pool, np.array([0, 1], np.float32), sides)


def _unplayable(group: GroupSpec) -> Model:
    """Stands in for a policy that the opponent lacks. Only play can tell whether the group is ever on its side."""

    def refuse(obs: object) -> NoReturn:
        raise ConfigError(
            f"The opponent has no policy for the group '{group.name}', and has to play it, since the two take the "
            "sides in turn. To let it play only a group that it has, set groups.NAME.plays instead."
        )

    return ScriptedModel(group, refuse)


@contextmanager
def open_eval_session(
    source: StoredRun | ConfigSource,
    env: object,
    overrides: Mapping[str, object],
    most_worlds: int,
    *,
    trust_code: bool = False,
    rendered: bool = False,
    known: Mapping[str, Spaces] | None = None,
    roles: Roles | None = None,
) -> Iterator[EvalSession]:
    """In the worlds of a stored run or of a config. `rendered` and `known` are as for `open_worlds`.

    A run under way passes its `roles`, so that the players in `groups.NAME.plays` are not read again.
    """
    if not isinstance(source, Config):
        overrides = {"platform": "auto", **overrides}  # a run trained on a GPU must still open on a laptop
    if isinstance(source, StoredRun):
        config, env = config_and_env(config_source(source.checkpoint.path), env, overrides)
        run, config, known = source, migrated(config), stored_spaces(source.checkpoint)
    else:
        run, (config, env) = None, config_and_env(source, env, overrides)
    config = config.for_playing(most_worlds)
    config = config.with_keys({"env.max_episode_ticks": config.env.max_episode_ticks or TICK_CAP})
    roles = roles or Roles(config)
    use_compilation_cache()
    with jax.default_device(find_device(config.platform)), open_worlds(config, env, known, rendered) as worlds:
        yield EvalSession(config, worlds, roles, None if trust_code else trusted_code(config), run)


def as_count(number: object) -> int:
    if isinstance(number, bool) or not isinstance(number, Real) or not float(number) >= 1 or number % 1:
        raise ConfigError(f"A number of episodes, lives or ticks must be a whole number of at least 1, not {number!r}.")
    return int(float(number))
