"""Demonstrations as the learner takes them."""

from typing import Any, Self

import jax
import numpy as np
from flax import struct

from jaxrl.slots.actions import Action
from jaxrl.slots.events import Obs


class Demonstrations(struct.PyTreeNode):
    """One group's decisions, life after life. Arrays lead with `[decision]`."""

    obs: Obs
    mask: Any
    action: Action
    reward: Any  # all that the life earned until its next decision
    born: Any  # it is its life's first

    def __len__(self) -> int:
        return len(self.born)

    def where(self, flags: np.ndarray) -> Self:
        return jax.tree.map(lambda array: array[flags], self)
