"""Decisions whose outcome falls in a later rollout, because the agent is still waiting when this one ends."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.arrays.masking import where_slots
from jaxrl.arrays.packed import merge_axes, take
from jaxrl.policy.model import Model
from jaxrl.rollout.trajectory import Decision


class OpenDecisions(struct.PyTreeNode):
    """At most one a slot. The learner treats them as row 0, in front of the next rollout's ticks."""

    held: jax.Array  # [world, slot]
    trained: jax.Array
    decision: Decision
    earned: jax.Array  # [world, slot, 2] own and team reward since the decision
    rounds: jax.Array  # [world, slot] of its team, that have opened since
    stopped: jax.Array  # [world, slot, 2] that return is complete: the team's episode ended meanwhile

    @classmethod
    def none(cls, model: Model, worlds: int) -> Self:
        batch = (worlds, model.group.capacity)
        return cls(
            held=jnp.zeros(batch, bool),
            trained=jnp.zeros(batch, bool),
            decision=Decision.zeros(model, batch),
            earned=jnp.zeros((*batch, 2), jnp.float32),
            rounds=jnp.zeros(batch, jnp.float32),
            stopped=jnp.zeros((*batch, 2), bool),
        )


def prepend(row: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.concatenate([row[None], rows])


def append(rows: jax.Array, row: jax.Array) -> jax.Array:
    return jnp.concatenate([rows, row[None]])


def take_decisions(carried: Decision, rollout: Decision, index: jax.Array) -> Decision:
    """Gather from `prepend(carried, rollout)` flattened, without making that copy of the whole rollout."""
    slots = carried.choice.log_prob.size
    old = take(merge_axes(carried, 2), index)
    new = take(merge_axes(rollout, 3), jnp.maximum(index - slots, 0))
    return where_slots(index < slots, old, new)
