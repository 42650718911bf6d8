"""Trees as flat state dicts of NumPy arrays, which is all that is ever stored: no pickles, and no library's classes."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxrl.errors import ConfigError
from jaxrl.storage.stored_names import stored_path

StateDict = dict[str, np.ndarray]


def to_state_dict(tree: Any) -> StateDict:
    """Copies, so they stay whole when the tree's buffers are donated. Empty arrays need no storing.

    An array with parts in other processes is gathered, so all of them must call this.
    """
    raw: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if (name := stored_path(path)) in raw:
            raise ConfigError(f"Two arrays would be saved as {name}. Rename a key that has a slash in it.")
        if leaf.size:
            array = jax.random.key_data(leaf) if _is_key(leaf) else leaf
            raw[name] = process_allgather(array, tiled=True) if _is_elsewhere(array) else array
    return {name: np.array(array) for name, array in jax.device_get(raw).items()}


def from_state_dict(types: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """A tree like `types`, filled from `arrays`. Raises LookupError if one is missing or has another shape."""

    def fill(path: Any, like: Any) -> Any:
        if not like.size:
            return np.zeros(like.shape, like.dtype)
        array: Any = arrays[stored_path(path)]
        if _is_key(like):
            array = jax.random.wrap_key_data(array)
        if array.shape != like.shape or array.dtype != like.dtype:
            raise LookupError(f"{stored_path(path)} is {array.dtype}{array.shape}, not {like.dtype}{like.shape}")
        return array

    return jax.tree.map_with_path(fill, types)


def zeros_for(types: Any) -> StateDict:
    leaves = jax.tree.leaves_with_path(types)
    return {stored_path(path): np.zeros(like.shape, like.dtype) for path, like in leaves if not _is_key(like)}


def _is_elsewhere(array: Any) -> bool:
    return isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated)


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
