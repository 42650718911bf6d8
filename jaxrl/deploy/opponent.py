"""The other side of an evaluation."""

from dataclasses import replace

import jax
import numpy as np

from jaxrl.deploy.contenders import Contender, Trusted
from jaxrl.errors import ConfigError
from jaxrl.policy.model import RandomModel
from jaxrl.rollout.players import Players
from jaxrl.selfplay.matches import NEEDS_TEAMS
from jaxrl.selfplay.opponents import Opponents
from jaxrl.slots.spec import WorldSpec


class Opponent:
    """It plays at random in the groups that it has no policy for."""

    def __init__(self, against: Contender, spec: WorldSpec, worlds: int, trusted: Trusted) -> None:
        if spec.num_teams < 2:
            raise ConfigError(f"Playing against an opponent {NEEDS_TEAMS}")
        self._models, weights = against.cast(spec.groups, trusted)
        pool = jax.device_put(jax.tree.map(lambda array: array[None], weights))
        sides = np.asarray(spec.rule.sides(worlds, spec.num_teams), np.int32)
        self._opponents = Opponents(pool, np.array([0, 1], np.float32), sides)

    def joins(self, players: Players) -> Players:
        models = {name: self._models.get(name) or RandomModel(group) for name, group in players.spec.groups.items()}
        return replace(players, opponent_models=models, opponents=self._opponents)
