"""Observations and infos as other JAX libraries send them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.envs.stats import MOST_NAMES, TOO_MANY, named_leaves
from jaxrl.errors import warn

_WARNED: set[str] = set()  # a world is traced several times


def as_dicts(value: Any) -> Any:
    """Named tuples and dataclasses become dicts, at any depth."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, Mapping):
        return {key: as_dicts(part) for key, part in value.items() if part is not None}
    return value


def one_slot(obs: Any) -> Any:
    return jax.tree.map(lambda part: jnp.asarray(part)[None], obs)


def only_action(action: Any) -> Any:
    return jax.tree.map(lambda part: part[0], action)


def flag(value: Any) -> jax.Array:
    return jnp.reshape(value, ()).astype(bool)


def stats_in(info: Any, agents: int = 1) -> dict[str, jax.Array]:
    """An array with an entry for each agent gives its mean."""
    arrays = {
        name: jnp.asarray(value) for name, value in named_leaves(info) if isinstance(value, jax.Array | int | float)
    }
    numbers = {
        name: array.astype(jnp.float32).mean()
        for name, array in arrays.items()
        if (array.size == 1 or array.shape == (agents,)) and not jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    }
    if len(numbers) > MOST_NAMES:
        warn(TOO_MANY, _WARNED)
    return dict(list(numbers.items())[:MOST_NAMES])
