"""The one clock by which a team's return is discounted, for its living and its dead alike.

It counts *rounds*. A round opens when a member decides who has already decided in the present one, or when a member
decides and all who saw the present one open are gone. So members who decide together have a round for each decision,
members who take turns have one for each lap, and a death that changes nothing else leaves the count as it was.
"""

from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.arrays.loops import short_scan
from jaxrl.rollout.open_decisions import append
from jaxrl.rollout.trajectory import GroupTrajectory
from jaxrl.slots.events import Presence
from jaxrl.slots.lifecycle import of_own_team, team_sum


class InRound(struct.PyTreeNode):
    """`[world, slot]`: each life's part in its team's present round."""

    saw_it_open: jax.Array
    has_decided: jax.Array

    @classmethod
    def none(cls, worlds: int, slots: int) -> Self:
        return cls(jnp.zeros((worlds, slots), bool), jnp.zeros((worlds, slots), bool))


Rounds = dict[str, InRound]  # by group


def count_rounds(groups: Mapping[str, GroupTrajectory], start: Rounds, num_teams: int) -> tuple[jax.Array, Rounds]:
    """`[time + 1, world, team]`: where a round opens, up to the next rollout's first tick; and its `start`."""

    def opening(rounds: Rounds, present: Mapping[str, Presence]) -> jax.Array:
        def anyone(flags: Mapping[str, jax.Array]) -> jax.Array:
            return sum(team_sum(flags[name], present[name].team, num_teams) for name in flags) > jnp.int32(0)

        decides = anyone({name: now.acting for name, now in present.items()})
        again = anyone({name: now.acting & rounds[name].has_decided for name, now in present.items()})
        return again | (decides & ~anyone({name: rounds[name].saw_it_open for name in present}))

    def tick(rounds: Rounds, now: tuple[dict[str, Presence], dict[str, jax.Array]]) -> tuple[Rounds, jax.Array]:
        present, ended = now
        opens = opening(rounds, present)
        return {name: _after(rounds[name], present[name], ended[name], opens) for name in rounds}, opens

    ticks = {name: g.presence for name, g in groups.items()}, {name: g.outcome.ended for name, g in groups.items()}
    end, opens = short_scan(tick, start, ticks)
    return append(opens, opening(end, {name: group.next_presence for name, group in groups.items()})), end


def _after(before: InRound, presence: Presence, ended: jax.Array, opens: jax.Array) -> InRound:
    is_new, lives_on = of_own_team(opens, presence.team), presence.alive & ~ended
    return InRound(
        lives_on & (is_new | before.saw_it_open), lives_on & (presence.acting | before.has_decided & ~is_new)
    )
