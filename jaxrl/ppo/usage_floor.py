"""Keeping discrete actions in play early in a run, before it has seen what they are good for.

An entropy bonus would not do: a policy can give up all its attacks, and stay varied among its moves. This acts only
below its floor, so a policy that uses all its actions by itself learns as if it were not there.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxrl.arrays.masking import where_slots
from jaxrl.policy.distribution import FORBIDDEN
from jaxrl.runtime import collectives

_LEAST_USES = 4  # an action that random play would take less often in a minibatch is not judged by it


class Usage(NamedTuple):
    """Of each decision, or summed over them."""

    used: jax.Array  # [..., branch, action] its probability
    fair: jax.Array  # the same under random play


def usage_of(log_probs: jax.Array, valid: jax.Array) -> Usage:
    allowed = log_probs > FORBIDDEN / 2
    fair = allowed / allowed.sum(-1, dtype=log_probs.dtype, keepdims=True)
    return where_slots(valid, Usage(jnp.exp(log_probs), fair), 0)


def floor_loss(usage: Usage, floor: chex.Numeric) -> jax.Array:
    """0, with the gradient of `fair · relu(log(floor · fair / used))` for each action.

    `usage` is summed over this device's decisions.
    """
    used, fair = collectives.total(jax.lax.stop_gradient(usage))
    pull = jnp.where((used < floor * fair) & (fair >= _LEAST_USES), fair / (used + 1e-6), 0)
    return _gradient_of(-(pull * usage.used).sum())


# A value that means nothing need not cost a GPU a kernel.
_gradient_of = jax.custom_jvp(lambda loss: jnp.zeros_like(loss))
_gradient_of.defjvp(lambda primals, tangents: (jnp.zeros_like(primals[0]), tangents[0]))
