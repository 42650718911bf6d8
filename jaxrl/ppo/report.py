"""What a group's update says about itself."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.arrays.moments import Moments
from jaxrl.ppo.returns import Returns
from jaxrl.ppo.update import StepSums
from jaxrl.runtime import collectives


class LearnReport(struct.PyTreeNode):
    """The moments are of own plus team, over the decisions that were trained."""

    steps: StepSums
    bonuses: dict[str, jax.Array]  # the sum of each signal's rewards
    value: Moments
    target: Moments
    advantage: Moments

    @classmethod
    def of(cls, steps: StepSums, bonuses: dict[str, jax.Array], returns: Returns) -> Self:
        summed = jnp.stack([returns.value.sum(-1), returns.target.sum(-1), returns.advantage], axis=-1)
        all_three = Moments.of(summed, returns.ready).pooled()  # together, so that the devices exchange them once
        apart = (Moments(all_three.count, *pair) for pair in zip(all_three.mean, all_three.variance, strict=True))
        return cls(steps, collectives.total(jax.tree.map(jnp.sum, bonuses)), *apart)
