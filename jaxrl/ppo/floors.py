"""Keeping discrete actions in play early in a run, before it has seen what they are good for.

A fixed entropy bonus is too weak for one world and too strong for the next. These act only below their floors, so a
policy that stays varied by itself learns as if they were not there.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.arrays.masking import where_slots
from jaxrl.policy.distribution import FORBIDDEN
from jaxrl.ppo.hyper import Hyper
from jaxrl.runtime import collectives

_LEAST_USES = 4  # an action that random play would take less often in a minibatch is not judged by it


class Usage(NamedTuple):
    """Of each decision, or summed over them."""

    used: jax.Array  # [..., branch, action] its probability
    fair: jax.Array  # the same under random play
    entropy: jax.Array  # [..., branch]
    most: jax.Array  # the same under random play


def usage_of(log_probs: jax.Array, valid: jax.Array) -> Usage:
    allowed, probs = log_probs > FORBIDDEN / 2, jnp.exp(log_probs)
    choices = allowed.sum(-1, dtype=probs.dtype)
    entropy = -(probs * jnp.where(allowed, log_probs, 0)).sum(-1)
    return where_slots(valid, Usage(probs, allowed / choices[..., None], entropy, jnp.log(choices)), 0)


def floors_loss(usage: Usage, hyper: Hyper) -> jax.Array:
    """`usage` is summed over this device's decisions. It is 0, and only has a gradient.

    That is an entropy bonus's, whose weight for a branch is the share by which its entropy falls short; and that of
    `fair · relu(log(usage_floor · fair / used))` for each action. The entropy alone would not do: a policy can give up
    all its attacks, and stay varied among its moves.
    """
    used, fair, entropy, most = collectives.total(jax.lax.stop_gradient(usage))
    shortfall = jax.nn.relu(hyper.entropy_floor - entropy / (most + 1e-8))
    pull = jnp.where((used < hyper.usage_floor * fair) & (fair >= _LEAST_USES), fair / (used + 1e-6), 0)
    return _gradient_of(-(pull * usage.used).sum() - (shortfall * usage.entropy).sum())


_gradient_of = jax.custom_jvp(
    lambda loss: jnp.zeros_like(loss)
)  # a value that means nothing need not cost a GPU a kernel
_gradient_of.defjvp(lambda primals, tangents: (jnp.zeros_like(primals[0]), tangents[0]))
