"""Undiscounted returns of lives and episodes, which may span any number of rollouts."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.arrays.loops import short_scan, wide_scan
from jaxrl.arrays.packed import where_slots
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.selfplay.opponents import results, score_table
from jaxrl.slots.events import NO_GROUP, Outcome, Presence, WorldOutcome
from jaxrl.slots.lifecycle import of_own_team, team_sum
from jaxrl.slots.spec import WorldSpec

_TickEvents = tuple[dict[str, tuple[Presence, Outcome]], WorldOutcome, tuple[jax.Array, jax.Array]]


class GroupStats(struct.PyTreeNode):
    life_return: jax.Array  # [world, slot] own reward, and the team's while alive
    life_length: jax.Array  # [world, slot] in decisions
    own_return: jax.Array  # [world] all that its ids were paid in the episode, alive or not
    teams: jax.Array  # [world, team] in which the group has had a member this episode
    costs: dict[str, jax.Array]  # [world, slot] summed over the life


class EpisodeStats(struct.PyTreeNode):
    """Sums so far. As the output of `accumulate`, arrays lead with `[time]` and hold the sums after each tick."""

    groups: dict[str, GroupStats]
    team_return: jax.Array  # [world, team]
    stray_return: jax.Array  # [world] paid to ids of no group
    match_return: jax.Array  # [world, team] the team's reward and its members' own, since its last end
    in_match: jax.Array  # [world, team] it has had a member since then
    lost: "EpisodeStats | None" = None  # what rounding has left out of each sum. The sums after each tick have none

    @classmethod
    def zeros(cls, spec: WorldSpec, worlds: int) -> Self:
        groups = {
            name: GroupStats(
                life_return=jnp.zeros((worlds, group.capacity), jnp.float32),
                life_length=jnp.zeros((worlds, group.capacity), jnp.float32),
                own_return=jnp.zeros(worlds, jnp.float32),
                teams=jnp.zeros((worlds, spec.num_teams), bool),
                costs={cost: jnp.zeros((worlds, group.capacity), jnp.float32) for cost in spec.costs},
            )
            for name, group in spec.groups.items()
        }
        teams = (worlds, spec.num_teams)
        team_return, stray_return, match_return = (jnp.zeros(shape, jnp.float32) for shape in (teams, worlds, teams))
        sums = cls(groups, team_return, stray_return, match_return, jnp.zeros(teams, bool))
        return sums.replace(lost=jax.tree.map(jnp.zeros_like, sums))

    def episode_return(self, group: str | None = None) -> jax.Array:
        """Summed over the episode's lives, or one group's, with each team's reward counted once."""
        if group is None:
            return (
                sum(group.own_return for group in self.groups.values()) + self.team_return.sum(-1) + self.stray_return
            )
        return self.groups[group].own_return + (self.team_return * self.groups[group].teams).sum(-1)


def accumulate(stats: EpisodeStats, trajectory: Trajectory) -> tuple[EpisodeStats, EpisodeStats]:
    """The stats for the next rollout, and the sums after each tick, to be read where a life or an episode ends."""

    def tick(stats: EpisodeStats, terms: list[_TickEvents]) -> tuple[EpisodeStats, EpisodeStats]:
        assert stats.lost is not None
        sums, lost = stats.replace(lost=None), stats.lost
        for number, term in enumerate(terms):
            added = jax.tree.map(_add, sums, lost, _gains(term, is_first_term=number == 0))
            sums, lost = jax.tree.transpose(jax.tree.structure(sums), None, added)
        events, world, _ = terms[0]
        ended = {name: outcome.ended for name, (_, outcome) in events.items()}
        return _reset_finished(sums, ended, world).replace(lost=_reset_finished(lost, ended, world)), sums

    terms = [trajectory.with_rewards(rewards) for rewards in trajectory.exact_rewards or ()] or [trajectory]
    return wide_scan(tick, stats, [_events(term) for term in terms], short_scan)


def match_results(trajectory: Trajectory, sums: EpisodeStats) -> tuple[jax.Array, jax.Array]:
    assert trajectory.matchups is not None
    return results(trajectory.world, trajectory.matchups, sums.match_return, sums.in_match, trajectory.rule)


def match_scores(trajectory: Trajectory, sums: EpisodeStats, places: int) -> jax.Array | None:
    """The `score_table` against a pool of that many `places`, under self-play."""
    if trajectory.matchups is None:
        return None
    return score_table(trajectory.matchups, *match_results(trajectory, sums), places, sums.in_match.shape[-1])


def _events(trajectory: Trajectory) -> _TickEvents:
    ours = trajectory.learner_side()
    events = {name: (group.presence, group.outcome) for name, group in ours.groups.items()}
    return events, ours.world, _by_team(trajectory)


def _by_team(trajectory: Trajectory) -> tuple[jax.Array, jax.Array]:
    """`[time, world, team]`: all that each team earned, and whether it had a member."""
    earned, members = trajectory.world.team_reward + trajectory.world.stray_reward, jnp.zeros((), jnp.int32)
    for group in trajectory.groups.values():
        presence = group.presence
        earned = earned + team_sum(presence.birth_reward + group.outcome.reward, presence.team, earned.shape[-1])
        members = members + team_sum(presence.alive, presence.team, earned.shape[-1])
    return earned, members > 0


def _gains(now: _TickEvents, is_first_term: bool) -> EpisodeStats:
    (events, world, (earned, has_member)), groups = now, {}
    for name, (presence, outcome) in events.items():
        reward = presence.birth_reward + outcome.reward
        shared = of_own_team(world.team_reward, presence.team)
        groups[name] = GroupStats(
            life_return=reward + jnp.where(presence.alive, shared, 0),
            life_length=(presence.acting & is_first_term).astype(jnp.float32),
            own_return=reward.sum(-1) + world.stray_by_group[name].sum(-1),
            teams=team_sum(presence.alive, presence.team, world.team_reward.shape[-1]) > 0,
            costs={cost: values * is_first_term for cost, values in outcome.costs.items()},
        )
    stray = world.stray_by_group.get(NO_GROUP, jnp.zeros_like(earned)).sum(-1)
    return EpisodeStats(groups, world.team_reward, stray, earned, has_member)


def _add(total: jax.Array, lost: jax.Array, gain: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Adds to `total + lost`, a number of twice float32's precision.

    A plain float32 sum of 0.1 a tick is 1% off after a million ticks, and loses it altogether beside a large reward.
    """
    if total.dtype == bool:
        return total | gain, lost
    total, error = _two_sum(total, gain)
    return _two_sum(total, error + lost)


def _two_sum(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rounded sum and its exact error (Knuth's TwoSum)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _reset_finished(sums: EpisodeStats, ended: dict[str, jax.Array], world: WorldOutcome) -> EpisodeStats:
    living = {name: _drop_ended(group, ended[name]) for name, group in sums.groups.items()}
    match_return, in_match = where_slots(~world.team_done, (sums.match_return, sums.in_match), 0)
    return where_slots(~world.done, sums.replace(groups=living, match_return=match_return, in_match=in_match), 0)


def _drop_ended(stats: GroupStats, ended: jax.Array) -> GroupStats:
    life_return, life_length, costs = where_slots(~ended, (stats.life_return, stats.life_length, stats.costs), 0)
    return stats.replace(life_return=life_return, life_length=life_length, costs=costs)
