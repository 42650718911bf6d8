"""The other side of an evaluation: another run's policy, or random play."""

import os
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from jaxrl.errors import ConfigError
from jaxrl.policy.model import Model, RandomModel
from jaxrl.rollout.players import Players
from jaxrl.selfplay.matches import NEEDS_TEAMS
from jaxrl.selfplay.opponents import Opponents
from jaxrl.slots.spec import WorldSpec
from jaxrl.storage.policies import counterparts, read_policies, rebuild, weights_from

RANDOM = "random"


class Opponent:
    """It plays at random in the groups that it has no policy for."""

    def __init__(self, against: str | os.PathLike[str], spec: WorldSpec, worlds: int) -> None:
        if spec.num_teams < 2:
            raise ConfigError(f"Playing against an opponent {NEEDS_TEAMS}")
        self._models: dict[str, Model] = {}
        pool = {}
        if against != RANDOM:
            checkpoint, arrays = read_policies(against, best=False)
            for name, source in counterparts(checkpoint, spec.groups).items():
                model = rebuild(source, checkpoint.meta["groups"][source], [checkpoint.run_dir, Path.cwd()])
                pool[name] = jax.tree.map(lambda array: array[None], weights_from(arrays, {source: model})[source])
                self._models[name] = model
        sides = np.asarray(spec.rule.sides(worlds, spec.num_teams), np.int32)
        self._opponents = Opponents(jax.device_put(pool), np.array([0, 1], np.float32), sides)

    def joins(self, players: Players) -> Players:
        models = {name: self._models.get(name) or RandomModel(group) for name, group in players.spec.groups.items()}
        return replace(players, opponent_models=models, opponents=self._opponents)
