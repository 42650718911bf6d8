"""The policy step for a group's slots in all worlds, computed only for the slots that need it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrl.policy.model import Model
from jaxrl.policy.network import Memory
from jaxrl.rollout.trajectory import Choice, Decision
from jaxrl.slots.events import Obs, View, where_slots
from jaxrl.slots.packed import chunk_size, map_flagged, merge_axes

T = TypeVar("T")


def tick_keys(key: jax.Array, length: int, groups: int) -> jax.Array:
    """`[time, 1 + group]`: for each tick of a rollout, a key for the worlds and one for each group's actions."""
    return jax.random.split(key, (length, 1 + groups))


def decide(
    model: Model, weights: Any, view: View, memory: Memory, key: jax.Array | None, first_world: Any = 0
) -> tuple[Decision, Memory]:
    """Decide for the acting slots; the others keep their memory. Arrays lead with `[world, slot]`.

    With no `key`, the most likely action is taken. A slot's random draw depends only on the numbers of its
    world and itself, so neither the capacity, nor who else is alive, nor who steps the world changes it.
    """
    acting = view.presence.acting
    world, slot = jnp.indices(acting.shape)

    def choose(inputs: tuple[Any, ...]) -> tuple[Choice, Memory]:
        obs, mask, memory, world, slot = inputs
        distribution, value, memory = model.apply(weights, obs, mask, memory)
        if key is None:
            action = distribution.mode()
        else:
            keys = jax.vmap(lambda w, s: jax.random.fold_in(jax.random.fold_in(key, w), s))(world, slot)
            action = jax.vmap(type(distribution).sample)(distribution, keys)
        return Choice(action, distribution.log_prob(action), value), memory

    inputs = (view.obs, view.mask, memory, world + first_world, slot)
    choice, next_memory = _over_slots(choose, inputs, (Choice.zeros(model, acting.shape), memory), acting)
    return Decision(view.obs, view.mask, memory, choice), next_memory


def bootstrap(model: Model, weights: Any, obs: Obs, wanted: jax.Array, memory: Memory) -> jax.Array:
    """`[world, slot, 2]`: the values of `obs` where they are `wanted`, and 0 elsewhere."""

    def value(inputs: tuple[Obs, Memory]) -> jax.Array:
        obs, memory = inputs
        unmasked = jnp.ones((len(memory.actor), model.group.actions.mask_width), bool)
        return model.apply(weights, obs, unmasked, memory)[1]

    return _over_slots(value, (obs, memory), jnp.zeros((*wanted.shape, 2), jnp.float32), wanted)


def forget(memory: Memory, ended: jax.Array) -> Memory:
    """Wiped as a life ends, so that the slot's next occupant starts fresh."""
    return where_slots(~ended, memory, 0)


def _over_slots(function: Callable[[Any], T], inputs: Any, outputs: T, flags: jax.Array) -> T:
    flat = map_flagged(function, merge_axes(inputs, 2), merge_axes(outputs, 2), flags.ravel(), chunk_size(flags.size))
    return jax.tree.map(lambda result, like: result.reshape(like.shape), flat, outputs)
