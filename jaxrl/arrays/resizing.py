"""Making room for more slots, groups or worlds, with nothing lost."""

from typing import Any

import jax
import numpy as np


def transplant(old: Any, new: Any) -> Any:
    """Copy the tree `old` into the corner of each larger NumPy array of `new` that has the same path."""
    sources = dict(jax.tree.leaves_with_path(old))
    for path, array in jax.tree.leaves_with_path(new):
        if path in sources:
            array[tuple(slice(size) for size in sources[path].shape)] = sources[path]
    return new


def grown(old: Any, types: Any) -> Any:
    """`old` with zeros added until it has the shapes of `types`."""
    return transplant(old, jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), types))
