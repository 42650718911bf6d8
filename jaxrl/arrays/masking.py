"""Choosing between trees, slot by slot."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def where_slots(flag: jax.Array, chosen: T, other: T | float) -> T:
    """`jnp.where` over a tree whose arrays lead with the axes of `flag`. `other` is a like tree or a number."""

    def select(a: jax.Array, b: Any) -> jax.Array:
        wide = flag.reshape(flag.shape + (1,) * (a.ndim - flag.ndim))
        return jnp.where(wide, a, jnp.asarray(b, a.dtype))

    if isinstance(other, int | float):
        return jax.tree.map(lambda a: select(a, other), chosen)
    return jax.tree.map(select, chosen, other)
