"""Trees as named NumPy arrays, which is all that is ever stored: no pickles, and no library's classes."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Arrays = dict[str, np.ndarray]


def to_named(tree: Any) -> Arrays:
    """Copies, so they stay whole when the tree's buffers are donated. Empty arrays need no storing.

    An array with parts in other processes stays as it is, for each to write its own.
    """
    leaves = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree) if leaf.size}
    raw: dict[str, Any] = {name: jax.random.key_data(leaf) if _is_key(leaf) else leaf for name, leaf in leaves.items()}
    here = {name: own for name, own in raw.items() if not _is_elsewhere(own)}
    return raw | {name: np.array(array) for name, array in jax.device_get(here).items()}


def from_named(types: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """A tree like `types`, filled from `arrays`. Raises LookupError if one is missing or has another shape."""

    def fill(path: Any, like: Any) -> Any:
        if not like.size:
            return np.zeros(like.shape, like.dtype)
        array: Any = arrays[_name(path)]
        if _is_key(like):
            array = jax.random.wrap_key_data(array)
        if array.shape != like.shape or array.dtype != like.dtype:
            raise LookupError(f"{_name(path)} is {array.dtype}{array.shape}, not {like.dtype}{like.shape}")
        return array

    return jax.tree.map_with_path(fill, types)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is_elsewhere(array: Any) -> bool:
    return isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated)


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
