"""The results of matches. A match ends for a team at its `team_done`, if it has had a member since the last."""

import jax
import jax.numpy as jnp

from jaxrl.rollout.tally import Tally
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.slots import across
from jaxrl.slots.events import VOID
from jaxrl.slots.lifecycle import of_own_team


def results(trajectory: Trajectory, sums: Tally) -> tuple[jax.Array, jax.Array]:
    """`[time, world]`: where a match of the latest policy's side ended, and its result from 0 to 1.

    A declared result stands. Failing that it is the reverse of the others' best, and if no one has declared
    any, the larger return wins. Among parties, a match is known only from the opponent's world, which holds
    the policy that it was against, and only if a result is declared there.
    """
    assert trajectory.matchups is not None
    world, side = trajectory.world, trajectory.matchups.side[..., None]
    is_other = jnp.arange(world.team_done.shape[-1]) != side

    def own(per_team: jax.Array) -> jax.Array:
        return of_own_team(per_team, side)[..., 0]

    by_others = 1 - jnp.nanmax(jnp.where(is_other & world.team_done, world.team_result, jnp.nan), axis=-1)
    if trajectory.parties:
        return (is_other & world.team_done & (world.team_result >= 0)).any(-1), by_others
    lead = own(sums.match_return) - jnp.where(is_other, sums.match_return, -jnp.inf).max(-1)
    undeclared = jnp.where(jnp.isnan(by_others), (1 + jnp.sign(jnp.nan_to_num(lead))) / 2, by_others)
    declared = own(world.team_result)
    return own(world.team_done & sums.in_match) & (declared != VOID), jnp.where(
        jnp.isnan(declared), undeclared, declared
    )


def score_table(trajectory: Trajectory, sums: Tally, opponents: int) -> jax.Array:
    """`[1 + place, side, 2]`: how many matches were played against each opponent, and the sum of their results."""
    assert trajectory.matchups is not None
    ended, result = results(trajectory, sums)
    table = jnp.zeros((opponents, trajectory.world.team_done.shape[-1], 2), jnp.float32)
    played = jnp.stack([ended, jnp.where(ended, result, 0)], axis=-1)
    return across.total(table.at[trajectory.matchups.opponent + 1, trajectory.matchups.side].add(played))
