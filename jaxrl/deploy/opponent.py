"""The other side of an evaluation: another run's policy, or random play."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from jaxrl.config.references import relocate
from jaxrl.errors import ConfigError
from jaxrl.policy.model import Model, RandomModel
from jaxrl.rollout.players import Players
from jaxrl.selfplay.matches import NEEDS_TEAMS
from jaxrl.selfplay.opponents import Opponents
from jaxrl.slots.spec import WorldSpec
from jaxrl.storage.checkpoints import Checkpoint
from jaxrl.storage.policies import counterparts, read_policies, rebuild, stored_network, weights_from
from jaxrl.storage.state_dict import StateDict

RANDOM = "random"
Rival = tuple[Checkpoint, StateDict, list[Path]]  # with its weights, and the folders that its files may have moved to


def read_rival(against: str | os.PathLike[str]) -> Rival | None:
    """Before the worlds are built, which may change the working directory."""
    if against == RANDOM:
        return None
    checkpoint, arrays = read_policies(against, best=False)
    return checkpoint, arrays, [checkpoint.run_dir.absolute(), Path.cwd()]


class Opponent:
    """It plays at random in the groups that it has no policy for."""

    def __init__(self, against: Rival | None, spec: WorldSpec, worlds: int, trusted: Collection[str] | None) -> None:
        """`trusted` is the code that it may import, or None for any."""
        if spec.num_teams < 2:
            raise ConfigError(f"Playing against an opponent {NEEDS_TEAMS}")
        self._models: dict[str, Model] = {}
        pool = {}
        if against:
            checkpoint, arrays, folders = against
            for name, source in counterparts(checkpoint, spec.groups).items():
                description = checkpoint.meta["groups"][source]
                if trusted is not None:
                    _refuse_other_code(stored_network(description).users_code, trusted, folders)
                model = rebuild(source, description, folders)
                pool[name] = jax.tree.map(lambda array: array[None], weights_from(arrays, {source: model})[source])
                self._models[name] = model
        sides = np.asarray(spec.rule.sides(worlds, spec.num_teams), np.int32)
        self._opponents = Opponents(jax.device_put(pool), np.array([0, 1], np.float32), sides)

    def joins(self, players: Players) -> Players:
        models = {name: self._models.get(name) or RandomModel(group) for name, group in players.spec.groups.items()}
        return replace(players, opponent_models=models, opponents=self._opponents)


def _refuse_other_code(references: list[str], trusted: Collection[str], folders: list[Path]) -> None:
    """A file that is imported anyway is trusted whole. In a package, such as `os`, only the same name is."""
    files = {file for reference in trusted if (file := reference.rpartition(":")[0]).endswith(".py")}
    found = [relocate(reference, folders) for reference in references]
    if others := [one for one in found if one not in trusted and one.rpartition(":")[0] not in files]:
        raise ConfigError(
            f"The opponent runs {', '.join(others)}. If you trust that code, pass trust_code=True or --trust-code."
        )
