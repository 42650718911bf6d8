"""The look-alike spaces of JaxMARL and gymnax, as gymnasium's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from jaxrl.errors import ContractError


def to_gymnasium(space: Any) -> spaces.Space:
    match type(space).__name__:
        case _ if isinstance(space, spaces.Space):
            return space
        case "Discrete":
            return spaces.Discrete(int(space.n))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(np.asarray(space.num_categories))
        case "Box":
            shape = tuple(np.atleast_1d(space.shape).astype(int).tolist()) if space.shape != () else ()
            low, high = (np.broadcast_to(np.asarray(side, np.float32), shape) for side in (space.low, space.high))
            return spaces.Box(low, high, shape)
        case "Dict":
            return spaces.Dict({key: to_gymnasium(part) for key, part in space.spaces.items()})
        case "Tuple":
            return spaces.Tuple([to_gymnasium(part) for part in space.spaces])
    raise ContractError(f"A space of type {type(space).__name__} is not supported.")


def space_of_sample(sample: Any, declared: Any = None) -> spaces.Space:
    """The space of an observation as it is really sent, since what these libraries declare can be wrong.

    `declared` is believed only where the sample cannot tell: that an integer is a category.
    """
    if isinstance(sample, Mapping):
        parts = getattr(declared, "spaces", {})
        return spaces.Dict({key: space_of_sample(part, parts.get(key)) for key, part in sample.items()})
    if isinstance(sample, tuple | list):
        return spaces.Tuple([space_of_sample(part) for part in sample])
    if not hasattr(sample, "shape"):
        raise ContractError(f"An observation of type {type(sample).__name__} is not supported.")
    if type(declared).__name__ == "Discrete" and sample.shape == () and np.issubdtype(sample.dtype, np.integer):
        return to_gymnasium(declared)
    if sample.dtype == np.uint8:
        return spaces.Box(0, 255, sample.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, sample.shape)
