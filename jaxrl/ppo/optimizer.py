"""One gradient step: clipped, scaled by Adam or Muon, and skipped if it is not finite."""

from typing import Any, TypeVar

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.flatten_util import ravel_pytree

from jaxrl.policy.layers import Table
from jaxrl.ppo.hyper import Hyper
from jaxrl.runtime.backend import backend

_MOMENTUM = 0.9
_ADAM_RMS = 0.2  # of a typical step, which Muon's is scaled to so that the two take like learning rates
_MUON = optax.contrib.muon(-1.0, beta=0.0, nesterov=False, consistent_rms=_ADAM_RMS)  # the momentum is Adam's
P = TypeVar("P", bound=chex.ArrayTree)


class OptimizerState(struct.PyTreeNode):
    """Adam's state under our own names, so that checkpoints do not depend on optax's."""

    steps: jax.Array
    mean: chex.ArrayTree
    square: chex.ArrayTree


def init_optimizer(params: chex.ArrayTree) -> OptimizerState:
    state: Any = optax.scale_by_adam().init(params)
    return OptimizerState(state.count, state.mu, state.nu)


def apply_gradients(
    params: P, state: OptimizerState, grads: P, hyper: Hyper, wanted: jax.Array, muon_roles: P | None = None
) -> tuple[P, OptimizerState, jax.Array]:
    """The new parameters and state, and the gradient's norm. Nothing changes unless `wanted` and all is finite.

    Given the parameters' roles, it steps by Muon where they allow it.
    """
    norm = optax.tree.norm(ravel_pytree(grads)[0] if backend().is_accelerator else grads)  # one kernel, not one each

    def step() -> tuple[P, OptimizerState]:
        # optax's `clip_by_global_norm` would take the norm again, and its rounding would change every seed's run.
        clipped = optax.tree.scale(jnp.minimum(1, hyper.max_grad_norm / (norm + 1e-12)), grads)
        adam: Any
        scaling = optax.scale_by_adam(b1=_MOMENTUM, eps=hyper.adam_epsilon)
        direction, adam = scaling.update(clipped, optax.ScaleByAdamState(state.steps, state.mean, state.square))
        if muon_roles is not None:
            direction = jax.tree.map(_muon, direction, adam.mu, clipped, muon_roles)
        stepped = optax.tree.add_scale(params, -hyper.learning_rate, direction)
        return stepped, OptimizerState(adam.count, adam.mu, adam.nu)

    return *jax.lax.cond(wanted & jnp.isfinite(norm), step, lambda: (params, state)), norm


def _muon(adams: jax.Array, momentum: jax.Array, grad: jax.Array, role: type) -> chex.ArrayTree:
    """For a matrix, Nesterov momentum with its singular values evened out (Jordan et al., 2024)."""
    if grad.ndim != 2 or role is Table:
        return adams
    ahead = _MOMENTUM * momentum + (1 - _MOMENTUM) * grad
    return _MUON.update(ahead, _MUON.init(ahead), ahead)[0]
