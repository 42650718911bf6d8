"""Each team's own return, which a member's last decision goes on earning after its death.

It is kept per team and not per slot, so a slot's next occupant does not inherit it and no dead agent has to
pass through the network. Teams may span groups, so this looks at all groups at once.
"""

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.arrays.loops import short_scan
from jaxrl.policy.network import TEAM
from jaxrl.ppo.hyper import Hyper
from jaxrl.rollout.open_decisions import OpenDecisions
from jaxrl.rollout.trajectory import GroupTrajectory, Trajectory
from jaxrl.slots.events import WorldOutcome
from jaxrl.slots.lifecycle import team_sum

_Arrays = tuple[jax.Array, ...]


class TeamOutlook(struct.PyTreeNode):
    """Arrays are `[time, world, team]`."""

    estimate: jax.Array  # the mean of the living members' latest team values; the last one, while there are none
    next_estimate: jax.Array  # the same, one tick later
    next_decides: jax.Array  # a member decides on the next tick
    final_value: jax.Array  # what is bootstrapped if the team's episode ends here


def team_outlook(trajectory: Trajectory, carried: dict[str, OpenDecisions], last_estimate: jax.Array) -> TeamOutlook:
    """`last_estimate` is `[world, team]`: the last row of the previous rollout's `estimate`."""
    num_teams = last_estimate.shape[-1]
    per_group = [_member_sums(group, carried[name], num_teams) for name, group in trajectory.groups.items()]
    total, members, deciding, final_total, truncated = jax.tree.map(lambda *parts: sum(parts), *per_group)

    def hold(last: jax.Array, now: _Arrays) -> tuple[jax.Array, jax.Array]:
        total, members = now
        estimate = jnp.where(members > 0, total / jnp.maximum(members, 1), last)
        return estimate, estimate

    _, estimate = short_scan(hold, last_estimate, (total, members))
    none_left = jnp.where(trajectory.world.team_cut, estimate[:-1], 0)
    final_value = jnp.where(truncated > 0, final_total / jnp.maximum(truncated, 1), none_left)
    return TeamOutlook(estimate[:-1], estimate[1:], deciding[1:] > 0, final_value)


def team_continuation(outlook: TeamOutlook, world: WorldOutcome, hyper: Hyper) -> jax.Array:
    """`[time, world, team]`: the λ-return that follows each tick's team reward, already discounted.

    With G[t] = reward[t] + continuation[t], the continuation is
        γ · final_value[t]                           if the team's episode ends on tick t,
        γ · ((1 - λ) · estimate[t+1] + λ · G[t+1])   if a member decides on tick t + 1,
        G[t+1]                                       otherwise,
    and γ · estimate after the rollout's last tick.
    """

    def back(later: jax.Array, now: tuple[TeamOutlook, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        outlook, reward, done = now
        mixed = hyper.gamma * ((1 - hyper.gae_lambda) * outlook.next_estimate + hyper.gae_lambda * later)
        continuation = jnp.where(done, hyper.gamma * outlook.final_value, jnp.where(outlook.next_decides, mixed, later))
        return reward + continuation, continuation

    outlook = outlook.replace(next_decides=outlook.next_decides.at[-1].set(True))
    ticks = (outlook, world.team_reward, world.team_done)
    return short_scan(back, outlook.next_estimate[-1], ticks, reverse=True)[1]


def _member_sums(group: GroupTrajectory, carried: OpenDecisions, num_teams: int) -> tuple[jax.Array, ...]:
    """One group's share of each team's sums. The first three have an extra row, for the next rollout's start."""

    def append(rows: jax.Array, row: jax.Array) -> jax.Array:
        return jnp.concatenate([rows, row[None]])

    def track(state: _Arrays, now: _Arrays) -> tuple[_Arrays, _Arrays]:
        (latest, known), (acting, value, ended) = state, now
        latest, known = jnp.where(acting, value, latest), known | acting
        return (latest, known & ~ended), (jnp.where(known, latest, 0), known)

    acting = append(group.presence.acting, group.next_presence.acting)
    team = append(group.presence.team, group.next_presence.team)
    value = append(group.decision.choice.value, group.next_value)[..., TEAM]
    ended = append(group.outcome.ended, jnp.zeros_like(carried.held))
    start: _Arrays = (carried.decision.choice.value[..., TEAM], carried.held)
    _, (latest, known) = short_scan(track, start, (acting, value, ended))
    final = (group.final_value[..., TEAM], group.outcome.truncated)
    return (
        *(team_sum(part, team, num_teams) for part in (latest, known, acting)),
        *(team_sum(part, group.presence.team, num_teams) for part in final),
    )
