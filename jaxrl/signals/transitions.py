"""Pairing each decision with its life's next observation, through waiting, death, truncation and the rollout's ends."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.arrays.loops import short_scan
from jaxrl.arrays.moments import Moments
from jaxrl.arrays.packed import chunk_size, fold_flagged, merge_axes, take, where_slots
from jaxrl.rollout.trajectory import GroupTrajectory, OpenDecisions, prepend, take_decisions
from jaxrl.runtime import collectives
from jaxrl.slots.spaces import join
from jaxrl.slots.spec import GroupSpec

T = TypeVar("T")


class Transitions(struct.PyTreeNode):
    """The `batch` that a `Signal` gets: decisions in no particular order. Each array's first axis is the decision.

    Attributes:
        obs: The observation that the agent decided on, nested like the observation space and not normalised.
        action: The action, as the environment received it.
        action_mask: The mask that came with `obs`, with all branches concatenated.
        next_obs: The observation at the same life's next decision, however much later. After a truncation it is the
            life's final observation. After a death there is none, so it repeats `obs`.
        terminated: Whether the agent died before it could decide again.
        truncated: Whether the life was cut short before the agent could decide again.
        valid: False for the padding that fills up a batch.
    """

    obs: Any
    action: Any
    action_mask: jax.Array
    next_obs: Any
    terminated: jax.Array
    truncated: jax.Array
    valid: jax.Array


class Costs(NamedTuple):
    """Arrays are `[1 + time, world, slot]`, and have a meaning where a decision is ready."""

    by_name: dict[str, jax.Array]  # up to the life's next decision or its end, discounted to this one
    discount: jax.Array  # of a value at that time
    gaps: jax.Array  # that time, in usual gaps
    life_sums: Mapping[str, Moments] = {}  # of the lives that ended in this rollout, on all devices


class Experience:
    """A group's decisions in one rollout. Those that are `ready` are to be trained, and their outcome is known.

    Arrays are `[1 + time, world, slot]`, and indices are into that shape flattened, as in packing.
    """

    def __init__(
        self, spec: GroupSpec, group: GroupTrajectory, carried: OpenDecisions, costs: Costs | None = None
    ) -> None:
        self.costs = costs  # if the run has limits
        self._spec, self._group, self._carried = spec, group, carried.decision
        decided = prepend(carried.held, group.presence.acting)
        self._ended = ended = prepend(jnp.zeros_like(carried.held), group.outcome.ended)
        # Events in order of time: 2t for a decision in row t, and 2t + 1 for an end that follows it.
        now, never = 2 * jnp.arange(len(decided))[:, None, None], 2 * len(decided) + 1
        first = jnp.where(decided, now, jnp.where(ended, now + 1, never))
        beyond = jnp.where(group.next_presence.acting, 2 * len(decided), never)
        later = jax.lax.cummin(jnp.concatenate([first[1:], beyond[None]]), reverse=True)
        self._next_event = jnp.where(ended, now + 1, later)
        self.ready = decided & prepend(carried.trained, group.trained) & (self._next_event < never)
        self._chunk = chunk_size(self.ready.size, smallest_on_cpu=256)

    @property
    def terminated(self) -> jax.Array:
        """Whether the agent died before it could decide again."""
        cut = jnp.take_along_axis(self._group.outcome.truncated, self._next_event // 2 - 1, axis=0, mode="clip")
        return (self._next_event % 2 == 1) & ~cut

    @property
    def population(self) -> jax.Array:
        """The mean number of lives under way, on all devices."""
        return collectives.total(self._group.presence.alive.sum()) / len(self._group.trained)

    def map(self, function: Callable[[Transitions], jax.Array], shape: tuple[int, ...] = ()) -> jax.Array:
        """`[1 + time, world, slot, *shape]`: `function` of the ready decisions, in batches, and 0 elsewhere."""
        return self.map_with_memory(lambda batch, _: function(batch), shape)

    def map_with_memory(
        self, function: Callable[[Transitions, jax.Array], jax.Array], shape: tuple[int, ...]
    ) -> jax.Array:
        """`function` also gets the actor's memory as it entered each decision, which needs a `stride` of 1."""
        flags = self.ready.ravel()

        def fill(results: jax.Array, index: jax.Array) -> jax.Array:
            valid = index < flags.size
            memory = take_decisions(self._carried, self._group, without_padding(index, valid)).memory.actor
            return results.at[index].set(function(self.take(index, valid), memory.astype(jnp.float32)), mode="drop")

        results = fold_flagged(fill, jnp.zeros((flags.size, *shape), jnp.float32), flags, self._chunk)
        return results.reshape(*self.ready.shape, *shape)

    def fold(self, function: Callable[[T, Transitions], T], state: T) -> T:
        """Pass `state` through batches of the ready decisions of all devices, so that it stays equal on each."""
        flags = self.ready.ravel()

        def step(state: T, index: jax.Array) -> T:
            return function(state, collectives.all_gather(self.take(index, index < flags.size)))

        return fold_flagged(step, state, flags, self._chunk, collectives.largest(flags.sum()))

    def discounted_sum(self, errors: jax.Array, decay: jax.typing.ArrayLike) -> jax.Array:
        """Each ready decision's error, plus `decay` times this sum for its life's next decision, as in GAE.

        `decay` is one number, or one for each decision.
        """

        def back(later: jax.Array, now: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            error, ready, ended, *own_decay = now
            later = jnp.where(ended, 0, later)
            total = jnp.where(ready, error + (own_decay[0] if own_decay else decay) * later, 0)
            return jnp.where(ready, total, later), total

        rows = (errors, self.ready, self._ended, *[decay] * bool(jnp.ndim(decay)))
        return short_scan(back, jnp.zeros_like(errors[0]), rows, reverse=True)[1]

    def take(self, index: jax.Array, valid: jax.Array) -> Transitions:
        """`next_obs` is None if the collector does not keep it, as when cloning is the only signal."""
        group, slots, space = self._group, self.ready[0].size, self._spec.observation_space
        index = without_padding(index, valid)
        event, slot = self._next_event.ravel()[index], index % slots
        following, ended = event // 2 * slots + slot, event % 2 == 1
        truncated = ended & take(group.outcome.truncated.ravel(), following - slots)

        decision = take_decisions(self._carried, group, index)
        obs, next_obs = join(space, decision.obs, "obs"), None
        if group.final_obs is not None and group.next_obs is not None:
            within = take(merge_axes(group.decision.obs, 3), following - slots)
            final = take(merge_axes(group.final_obs, 3), following - slots)
            beyond = take(merge_axes(group.next_obs, 2), slot)
            within, final, beyond = (join(space, parts, "obs") for parts in (within, final, beyond))
            if_ended = where_slots(truncated, final, obs)
            if_alive = where_slots(following < self.ready.size, within, beyond)
            next_obs = where_slots(ended, if_ended, if_alive)
        action = self._spec.actions.for_env(decision.choice.action)
        return Transitions(obs, action, decision.mask, next_obs, ended & ~truncated, truncated, valid)


def without_padding(index: jax.Array, valid: jax.Array) -> jax.Array:
    """Make the padding repeat a real decision. A made-up one could put a NaN in the gradient of the user's loss."""
    return jnp.where(valid, index, index[valid.argmax()])
