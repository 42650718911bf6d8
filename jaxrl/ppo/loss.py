"""The PPO loss on one minibatch of packed rows."""

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.policy.model import Model, Params, Weights
from jaxrl.policy.normalize import value_scale
from jaxrl.ppo.hyper import Hyper
from jaxrl.rollout.trajectory import Decision


class Batch(struct.PyTreeNode):
    """Arrays lead with `[step, row]`."""

    decision: Decision
    advantage: jax.Array
    target: jax.Array  # [..., 2] in reward units
    valid: jax.Array
    reload: jax.Array


class LossSums(struct.PyTreeNode):
    """Sums over the valid decisions, and their `count`."""

    count: jax.Array
    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    approx_kl: jax.Array
    clip_fraction: jax.Array


def ppo_loss(params: Params, model: Model, weights: Weights, batch: Batch, hyper: Hyper) -> tuple[jax.Array, LossSums]:
    """The mean over the valid decisions of

        -min(r · A, clip(r, 1 - ε, 1 + ε) · A) + value_coef · ½ Σ_heads ((V - target) / scale)² - entropy_coef · H

    where r is the action's probability now over its probability when it was taken.
    """
    decision = batch.decision
    distribution, value, _ = model.apply(
        weights.replace(params=params), decision.obs, decision.mask, decision.memory, batch.reload
    )
    # Padding is zeroed before anything is squared or exponentiated, or it could put a NaN in the gradient.
    log_ratio = jnp.where(batch.valid, distribution.log_prob(decision.choice.action) - decision.choice.log_prob, 0)
    error = jnp.where(batch.valid[..., None], value - batch.target, 0) / value_scale(weights.value_moments)
    ratio = jnp.exp(log_ratio)
    clipped = jnp.clip(ratio, 1 - hyper.clip, 1 + hyper.clip)

    def total(term: jax.Array) -> jax.Array:
        return jnp.where(batch.valid, term, 0).sum(dtype=jnp.float32)

    sums = LossSums(
        count=batch.valid.sum(dtype=jnp.float32),
        policy_loss=total(-jnp.minimum(ratio * batch.advantage, clipped * batch.advantage)),
        value_loss=total(0.5 * jnp.square(error).sum(-1)),
        entropy=total(distribution.entropy()),
        approx_kl=total(ratio - 1 - log_ratio),
        clip_fraction=total(ratio != clipped),
    )
    loss = sums.policy_loss + hyper.value_coef * sums.value_loss - hyper.entropy_coef * sums.entropy
    return loss / jnp.maximum(sums.count, 1), sums
