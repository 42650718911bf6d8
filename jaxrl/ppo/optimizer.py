"""One gradient step: clipped, scaled by Adam, and skipped if it is not finite."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from jaxrl.policy.model import Params
from jaxrl.ppo.hyper import Hyper

_ADAM = optax.scale_by_adam(eps=1e-5)


class OptimizerState(struct.PyTreeNode):
    """Adam's state under our own names, so that checkpoints do not depend on optax's."""

    steps: jax.Array
    mean: Any
    square: Any


def init_optimizer(params: Params) -> OptimizerState:
    state: Any = _ADAM.init(params)
    return OptimizerState(state.count, state.mu, state.nu)


def descend(
    params: Params, state: OptimizerState, grads: Params, hyper: Hyper, wanted: jax.Array
) -> tuple[Params, OptimizerState, jax.Array]:
    """The new parameters and state, and the gradient's norm. Nothing changes unless `wanted` and all is finite."""
    norm = optax.tree.norm(grads)

    def step() -> tuple[Params, OptimizerState]:
        clipped = optax.tree.scale(jnp.minimum(1, hyper.max_grad_norm / (norm + 1e-12)), grads)
        adam: Any
        direction, adam = _ADAM.update(clipped, optax.ScaleByAdamState(state.steps, state.mean, state.square))
        stepped = optax.tree.add_scale(params, -hyper.learning_rate, direction)
        return stepped, OptimizerState(adam.count, adam.mu, adam.nu)

    return *jax.lax.cond(wanted & jnp.isfinite(norm), step, lambda: (params, state)), norm
