"""Sums across the devices that share a run's worlds. On one device, each function changes nothing."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

T = TypeVar("T")
DEVICES = "devices"  # the mesh's one axis


def device_count() -> int:
    """Of the function that is being traced."""
    try:
        return jax.lax.axis_size(DEVICES)
    except NameError:
        return 1


def total(tree: T) -> T:
    """With one exchange for each dtype, since small ones cost as much as large ones."""
    if device_count() == 1:
        return tree
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
    summed: dict[int, Any] = {}
    for dtype in dict.fromkeys(leaf.dtype for leaf in leaves):
        flat, unflatten = ravel_pytree({place: leaf for place, leaf in enumerate(leaves) if leaf.dtype == dtype})
        summed |= unflatten(jax.lax.psum(flat, DEVICES).astype(dtype))  # flags add up as `or`
    return jax.tree.unflatten(structure, [summed[place] for place in range(len(leaves))])


def weighted_mean(means: T, count: jax.Array, sums: Any = None) -> tuple[T, Any]:
    """The mean of all devices' `means`, each over `count` entries, and in the same exchange the total of `sums`."""
    if device_count() == 1:
        return means, sums
    weighted, count, sums = total(
        (jax.tree.map(lambda mean: jnp.where(count > 0, mean * count, 0), means), count, sums)
    )
    return jax.tree.map(lambda summed: summed / jnp.maximum(count, 1), weighted), sums


def gathered(tree: T) -> T:
    """All devices' arrays, end to end."""
    return tree if device_count() == 1 else jax.lax.all_gather(tree, DEVICES, tiled=True)


def largest(value: jax.Array) -> jax.Array:
    return value if device_count() == 1 else jax.lax.pmax(value, DEVICES)


def total_before(value: Any) -> Any:
    """Over the devices that come before this one."""
    if device_count() == 1:
        return 0
    return jnp.where(jnp.arange(device_count()) < device_number(), jax.lax.all_gather(value, DEVICES), 0).sum()


def device_number() -> Any:
    return 0 if device_count() == 1 else jax.lax.axis_index(DEVICES)


def own_key(key: jax.Array) -> jax.Array:
    """Another on each device."""
    return key if device_count() == 1 else jax.random.fold_in(key, device_number())
