"""How the ticks of a batch of worlds make up episodes and matches."""

from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np

T = TypeVar("T")
ANY = -1  # as a side: it is drawn for each episode


class EpisodeIndex:
    """Numbers each world's episodes as they begin. `ended` is how many of each one's first are over."""

    def __init__(self, worlds: int) -> None:
        self.ended = np.zeros(worlds, int)

    def number(self, done: np.ndarray, births: np.ndarray, ours: np.ndarray) -> np.ndarray:
        """All are `[time, world]`. `births` is where anyone is born, and `ours` where it is on the policy's side."""
        episode = self.ended + np.cumsum(done, axis=0) - done
        self.ended += done.sum(0)
        return episode


@dataclass(frozen=True)
class EpisodeRule:
    """Each world plays whole episodes, with all teams and groups in it. One that does not supplies its own rule."""

    groups_meet = True  # members of different groups can be team-mates

    def counted(self, done: jax.Array, took_part: jax.Array) -> jax.Array:
        """`[time, world]`: the ends of episodes that count for a group, which `took_part` in some of them."""
        return done

    def match_end(self, ours: T, theirs: T) -> T:
        """Whether a match is known from the end of the learning team, or from what its opponents declare."""
        return ours

    def sides(self, worlds: int, teams: int) -> np.ndarray | int:
        """The team that an evaluated policy takes in each world. If they divide evenly, none gets more by chance."""
        return np.arange(worlds) % teams if worlds % teams == 0 else ANY

    def index(self, worlds: int) -> EpisodeIndex:
        return EpisodeIndex(worlds)
