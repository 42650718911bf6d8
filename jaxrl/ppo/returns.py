"""λ-returns for each life's decisions, through waiting, death, truncation and the ends of the rollout."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.ppo.hyper import Hyper
from jaxrl.ppo.open_decisions import OpenDecisions, prepend, take_decisions
from jaxrl.ppo.team_credit import TeamOutlook, team_continuation
from jaxrl.rollout.trajectory import GroupTrajectory
from jaxrl.slots.events import WorldOutcome, where_slots
from jaxrl.slots.lifecycle import of_own_team


class Returns(struct.PyTreeNode):
    """Arrays lead with `[1 + time, world, slot]`. Row 0 holds the decisions carried over."""

    decided: jax.Array
    ready: jax.Array  # decided, to be trained, and with its outcome known
    ended: jax.Array
    value: jax.Array  # [..., 2] own and team, as predicted when acting
    target: jax.Array  # [..., 2]

    @property
    def advantage(self) -> jax.Array:
        """Own plus team, in reward units."""
        return (self.target - self.value).sum(-1)


def lambda_returns(
    group: GroupTrajectory, carried: OpenDecisions, world: WorldOutcome, outlook: TeamOutlook, hyper: Hyper
) -> tuple[Returns, OpenDecisions]:
    """The targets, and the decisions to carry into the next rollout.

    For each of the two heads, a decision's target is all the reward up to its life's next decision, plus
        γ · ((1 - λ) · value' + λ · target')   of that next decision,
        γ · value'                             if that one is itself still open, or opens the next rollout,
    or, where the return stops first, the tail that `_ticks` has added to the last reward.
    """
    reward, stops = _ticks(group, world, team_continuation(outlook, world, hyper), hyper.gamma)
    decided = prepend(carried.held, group.presence.acting)
    trained = prepend(carried.trained, group.trained)
    ended = prepend(jnp.zeros_like(carried.held), group.outcome.ended)
    value = prepend(carried.decision.choice.value, group.decision.choice.value)

    def back(later: Any, now: Any) -> tuple[Any, Any]:
        (future, stopped, settled), (reward, stops, decided, ended, value) = later, now
        earned = reward + jnp.where(stops, 0, future)
        stopped, settled = stopped | stops, settled | ended
        mixed = where_slots(settled, (1 - hyper.gae_lambda) * value + hyper.gae_lambda * earned, value)
        return (where_slots(decided, hyper.gamma * mixed, earned), stopped, settled | decided), (
            earned,
            stopped,
            settled,
        )

    end = (hyper.gamma * group.next_value, jnp.zeros_like(carried.stopped), group.next_presence.acting)
    rows = (prepend(carried.earned, reward), prepend(carried.stopped, stops), decided, ended, value)
    _, (target, stopped, settled) = jax.lax.scan(back, end, rows, reverse=True)

    still_open = decided & ~settled
    held = still_open.any(0)
    index = still_open.argmax(0) * held.size + jnp.arange(held.size).reshape(held.shape)
    kept = OpenDecisions(
        held=held,
        trained=trained.ravel()[index],
        decision=take_decisions(carried.decision, group.decision, index),
        earned=target.reshape(-1, 2)[index],
        stopped=stopped.reshape(-1, 2)[index],
    )
    return Returns(decided, decided & trained & settled, ended, value, target), where_slots(held, kept, 0)


def _ticks(
    group: GroupTrajectory, world: WorldOutcome, continuation: jax.Array, gamma: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`[time, world, slot, 2]`: each tick's reward, and whether the return stops there, for both heads.

    Where it stops, the reward includes the tail: a truncated life's final values, or else nothing of its
    own and its team's continuation.
    """
    team, outcome = group.presence.team, group.outcome
    stops = jnp.stack([outcome.ended, outcome.ended | of_own_team(world.team_done, team)], axis=-1)
    reward = jnp.stack([outcome.reward, of_own_team(world.team_reward, team)], axis=-1)
    after_death = jnp.stack([jnp.zeros_like(outcome.reward), of_own_team(continuation, team)], axis=-1)
    tail = where_slots(outcome.truncated, gamma * group.final_value, after_death)
    return where_slots(group.presence.alive, (reward + jnp.where(stops, tail, 0), stops), 0)
