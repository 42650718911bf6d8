"""One gradient step: clipped, scaled by Adam or Muon, and skipped if it is not finite."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from jaxrl.policy.model import Params
from jaxrl.ppo.hyper import Hyper

_MOMENTUM = 0.9
_ORTHOGONALIZE = optax.contrib.scale_by_muon(beta=0.0, nesterov=False)  # the momentum is Adam's
_ADAM_RMS = 0.2  # of a typical step, which Muon's is scaled to so that the two take like learning rates


class OptimizerState(struct.PyTreeNode):
    """Adam's state under our own names, so that checkpoints do not depend on optax's."""

    steps: jax.Array
    mean: Any
    square: Any


def init_optimizer(params: Params) -> OptimizerState:
    state: Any = optax.scale_by_adam().init(params)
    return OptimizerState(state.count, state.mu, state.nu)


def descend(
    kind: str, params: Params, state: OptimizerState, grads: Params, hyper: Hyper, wanted: jax.Array
) -> tuple[Params, OptimizerState, jax.Array]:
    """The new parameters and state, and the gradient's norm. Nothing changes unless `wanted` and all is finite."""
    norm = optax.tree.norm(grads)

    def step() -> tuple[Params, OptimizerState]:
        clipped = optax.tree.scale(jnp.minimum(1, hyper.max_grad_norm / (norm + 1e-12)), grads)
        adam: Any
        scaling = optax.scale_by_adam(b1=_MOMENTUM, eps=hyper.adam_epsilon)
        direction, adam = scaling.update(clipped, optax.ScaleByAdamState(state.steps, state.mean, state.square))
        if kind == "muon":
            direction = jax.tree.map_with_path(_muon, direction, adam.mu, clipped)
        stepped = optax.tree.add_scale(params, -hyper.learning_rate, direction)
        return stepped, OptimizerState(adam.count, adam.mu, adam.nu)

    return *jax.lax.cond(wanted & jnp.isfinite(norm), step, lambda: (params, state)), norm


def _muon(path: Any, adams: jax.Array, momentum: jax.Array, grad: jax.Array) -> jax.Array:
    """For a hidden matrix, Nesterov momentum with its singular values evened out (Jordan et al., 2024)."""
    names = {getattr(part, "key", None) for part in path}
    if grad.ndim != 2 or names & {"output", "table"}:
        return adams
    ahead = _MOMENTUM * momentum + (1 - _MOMENTUM) * grad
    direction: Any = _ORTHOGONALIZE.update(ahead, _ORTHOGONALIZE.init(ahead))[0]
    return _ADAM_RMS * math.sqrt(max(grad.shape)) * direction
