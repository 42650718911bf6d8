"""The policy step for a group's slots in all worlds, computed only for the slots that need it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrl.policy.model import Model, Weights
from jaxrl.policy.network import Memory
from jaxrl.rollout.trajectory import Choice
from jaxrl.slots.events import Obs, where_slots
from jaxrl.slots.packed import chunk_size, map_flagged, merge_axes

T = TypeVar("T")


def act(
    model: Model, weights: Weights, obs: Obs, mask: jax.Array, acting: jax.Array, memory: Memory, key: jax.Array | None
) -> tuple[Choice, Memory]:
    """Decide for the `acting` slots; the others keep their memory. Arrays lead with `[world, slot]`.

    With no `key`, the most likely action is taken. A slot's random draw depends only on its world and its
    index, so neither the capacity nor who else is alive changes it.
    """
    world, slot = jnp.indices(acting.shape, jnp.uint32)

    def decide(inputs: tuple[Any, ...]) -> tuple[Choice, Memory]:
        obs, mask, memory, world, slot = inputs
        distribution, value, memory = model.apply(weights, obs, mask, memory)
        if key is None:
            action = distribution.mode()
        else:
            keys = jax.vmap(lambda w, s: jax.random.fold_in(jax.random.fold_in(key, w), s))(world, slot)
            action = jax.vmap(type(distribution).sample)(distribution, keys)
        return Choice(action, distribution.log_prob(action), value), memory

    return _over_slots(decide, (obs, mask, memory, world, slot), (Choice.zeros(model, acting.shape), memory), acting)


def bootstrap(model: Model, weights: Weights, obs: Obs, wanted: jax.Array, memory: Memory) -> jax.Array:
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
