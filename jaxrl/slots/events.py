"""A tick in the trainer's own terms, the same for every kind of environment.

A `TimeStep` mixes two moments: how the last tick ended and what the next one starts from. Here they are
apart, as an `Outcome` and a `View`, with every default filled in and every unread entry zeroed. Arrays
lead with `[slot]` for one world, `[world, slot]` for a batch and `[time, world, slot]` for a rollout.
"""

import operator
from dataclasses import dataclass
from functools import reduce
from typing import TypeVar

import jax
import numpy as np
from flax import struct

Obs = dict[str, jax.Array]  # by part name; see `GroupSpec.inputs`
VOID = -1.0  # as a team's result: the match was broken off, and is not rated
T = TypeVar("T")
ANY = -1  # as a side: it is drawn for each episode
NO_GROUP = ""  # of an id that was paid, and whose spaces are unknown


class Presence(struct.PyTreeNode):
    """Who is in a group's slots at the start of a tick."""

    alive: jax.Array
    acting: jax.Array
    born: jax.Array  # the life's first tick
    birth_reward: jax.Array  # given with the birth, so no decision earned it
    team: jax.Array


class View(struct.PyTreeNode):
    """What a group's slots decide on."""

    obs: Obs
    mask: jax.Array  # [slot, mask_width]
    unblocked: jax.Array  # the mask forbade a whole branch, so all of that branch was allowed
    presence: Presence


class Outcome(struct.PyTreeNode):
    """What a tick did to the lives that were present at its start.

    In a Python world, a dead agent that may still be paid keeps its slot and team for a while. It is no longer `alive`,
    its `reward` still counts, and its life has `ended` only when the slot is freed.
    """

    reward: jax.Array
    ended: jax.Array
    truncated: jax.Array  # ended, and cut short
    counted: jax.Array  # it enters the training metrics: when it has ended, or earlier if no pay is expected
    costs: dict[str, jax.Array] = struct.field(default_factory=dict)  # by `WorldSpec.costs`


class WorldOutcome(struct.PyTreeNode):
    """What a tick did to the world and its teams."""

    done: jax.Array
    timed_out: jax.Array  # done because of `env.max_episode_ticks`
    stray_by_group: dict[str, jax.Array]  # [team] paid to ids that hold no slot; it is counted, and trains nothing
    team_reward: jax.Array  # [team]
    team_done: jax.Array  # [team]
    team_cut: jax.Array  # [team] its end is a truncation, so its return is bootstrapped
    team_result: jax.Array  # [team] where `team_done`; NaN if none was declared
    stats: dict[str, jax.Array]
    duration: jax.Array

    @property
    def stray_reward(self) -> jax.Array:
        """`[team]`, over all groups."""
        return reduce(operator.add, self.stray_by_group.values())


class Tick(struct.PyTreeNode):
    """All that follows from one set of actions. If the episode ended, `views` opens the next one."""

    outcomes: dict[str, Outcome]
    final_obs: dict[str, Obs]  # of truncated lives
    world: WorldOutcome
    views: dict[str, View]


class EpisodeIndex:
    """Numbers each world's episodes as they begin. `ended` counts each world's finished episodes."""

    def __init__(self, worlds: int) -> None:
        self.ended = np.zeros(worlds, int)

    def number(self, done: np.ndarray, births: np.ndarray, ours: np.ndarray) -> np.ndarray:
        """All are `[time, world]`. `births` is where anyone is born, and `ours` where it is on the policy's side."""
        episode = self.ended + np.cumsum(done, axis=0) - done
        self.ended += done.sum(0)
        return episode


@dataclass(frozen=True)
class EpisodeRule:
    """Each world plays whole episodes, with all teams and groups in it. Worlds that differ supply a subclass."""

    groups_meet = True  # members of different groups can be team-mates
    has_time = True  # ticks measure time, so that returns can be discounted by it

    def counted(self, done: jax.Array, took_part: jax.Array) -> jax.Array:
        """`[time, world]`: the ends of episodes that count for a group, which `took_part` in some of them."""
        return done

    def match_end(self, ours: T, theirs: T) -> T:
        """Chooses what ends a match: the learning team's own end, or the result that its opponents declare."""
        return ours

    def sides(self, worlds: int, teams: int) -> np.ndarray | int:
        """The team that an evaluated policy takes in each world. If the worlds divide evenly, all get as many."""
        return np.arange(worlds) % teams if worlds % teams == 0 else ANY

    def index(self, worlds: int) -> EpisodeIndex:
        return EpisodeIndex(worlds)
