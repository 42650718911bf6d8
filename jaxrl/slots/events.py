"""A tick in the trainer's own terms, the same for every kind of environment.

A `TimeStep` mixes two moments: how the last tick ended and what the next one starts from. Here they are
apart, as an `Outcome` and a `View`, with every default filled in and every unread entry zeroed. Arrays
lead with `[slot]` for one world, `[world, slot]` for a batch and `[time, world, slot]` for a rollout.
"""

import jax
from flax import struct

Obs = dict[str, jax.Array]  # by part name; see `GroupSpec.inputs`
VOID = -1.0  # as a team's result: the match was broken off, and is not rated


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
    unblocked: jax.Array  # the mask forbade a whole branch, and that was overruled
    presence: Presence


class Outcome(struct.PyTreeNode):
    """What a tick did to the lives that were present at its start."""

    reward: jax.Array
    ended: jax.Array
    truncated: jax.Array  # ended, and cut short


class WorldOutcome(struct.PyTreeNode):
    """What a tick did to the world and its teams."""

    done: jax.Array
    timed_out: jax.Array  # done because of `env.max_episode_ticks`
    stray_reward: jax.Array  # paid to agents that hold no slot; it is counted, and trains nothing
    team_reward: jax.Array  # [team]
    team_done: jax.Array  # [team]
    team_cut: jax.Array  # [team] its end is a truncation, so its return is bootstrapped
    team_result: jax.Array  # [team] where `team_done`; NaN if none was declared
    stats: dict[str, jax.Array]


class Tick(struct.PyTreeNode):
    """All that follows from one set of actions. If the episode ended, `views` opens the next one."""

    outcomes: dict[str, Outcome]
    final_obs: dict[str, Obs]  # of truncated lives
    world: WorldOutcome
    views: dict[str, View]
