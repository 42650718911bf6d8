"""A checkpoint's arrays as one safetensors file, each under `ITEM/NAME`.

An array of a type that safetensors lacks in NumPy, such as bfloat16, is stored as its bytes under `TYPE:ITEM/NAME`.
"""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxrl.storage.state_dict import StateDict


def to_bytes(items: Mapping[str, StateDict]) -> bytes:
    tensors = {}
    for item, arrays in items.items():
        for name, given in arrays.items():
            array = np.asarray(given, order="C")
            if np.issubdtype(array.dtype, np.integer) or array.dtype in (bool, np.float16, np.float32, np.float64):
                tensors[f"{item}/{name}"] = array
            else:
                tensors[f"{array.dtype.name}:{item}/{name}"] = array[..., None].view(np.uint8)
    return safetensors.numpy.save(tensors)


def from_bytes(data: bytes, item: str) -> StateDict:
    arrays = {}
    for key, array in safetensors.numpy.load(data).items():
        head, _, name = key.partition("/")
        dtype, _, its_item = head.rpartition(":")
        if its_item == item:
            arrays[name] = array.view(jnp.dtype(dtype))[..., 0] if dtype else array
    return arrays
