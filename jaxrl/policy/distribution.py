"""The distribution over an `Action`: a masked categorical for each branch, and a diagonal Gaussian."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.runtime.backend import backend
from jaxrl.slots.actions import Action, ActionLayout

# Not -inf, whose products with zero are NaN. It replaces the logit, so no logit can outweigh it.
FORBIDDEN = -1e30
_LOG_2PI = math.log(2 * math.pi)


class Distribution(struct.PyTreeNode):
    log_probs: jax.Array  # [..., branch, widest branch]
    mean: jax.Array  # [..., dimension]
    log_std: jax.Array  # [..., dimension]

    @classmethod
    def of(cls, outputs: jax.Array, log_std: jax.Array, mask: jax.Array, layout: ActionLayout) -> Self:
        """`outputs` holds the logits of every branch, then the means."""
        logits, mean = jnp.split(outputs, [layout.mask_width], axis=-1)
        logits = layout.by_branch(jnp.where(mask, logits, FORBIDDEN), FORBIDDEN)
        return cls(jax.nn.log_softmax(logits), mean, jnp.broadcast_to(log_std, mean.shape))

    def sample(self, key: jax.Array) -> Action:
        count = self.log_probs.size + self.mean.size
        if backend().hashed_noise:
            return self._given(_hashed_bits(key, jnp.arange(count, dtype=jnp.uint32)))
        return self._given(jax.random.bits(key, (count,), jnp.uint32))

    def sample_rows(self, key: jax.Array, first: jax.Array, rows: jax.Array) -> Action:
        """For the part from `first` on of a batch of `rows`. The draws do not depend on how the batch is cut."""
        discrete, continuous = self.log_probs[0].size, self.mean[0].size
        of_discrete = first * discrete + jnp.arange(self.log_probs.size)
        of_continuous = rows * discrete + first * continuous + jnp.arange(self.mean.size)
        return self._given(_hashed_bits(key, jnp.concatenate([of_discrete, of_continuous]).astype(jnp.uint32)))

    def by_branch(self, layout: ActionLayout) -> list[jax.Array]:
        """The log-probabilities, without their padding."""
        return [self.log_probs[..., branch, :size] for branch, size in enumerate(layout.branches)]

    def gaussian(self, layout: ActionLayout) -> tuple[jax.Array, jax.Array]:
        """The mean and the standard deviation, in the units of the action space."""
        if not layout.continuous_size:  # on several devices, JAX 0.11.2 segfaults on a constant of size 0
            return self.mean, self.log_std
        centre, radius = layout.continuous_scale()
        return centre + radius * self.mean, radius * jnp.exp(self.log_std)

    def mode(self) -> Action:
        return Action(_largest(self.log_probs), self.mean)

    def log_prob(self, action: Action) -> jax.Array:
        chosen = action.discrete[..., None] == jnp.arange(self.log_probs.shape[-1])
        z = (action.continuous - self.mean) * jnp.exp(-self.log_std)
        gaussian = -0.5 * (z * z + _LOG_2PI) - self.log_std
        return jnp.where(chosen, self.log_probs, 0).sum((-2, -1)) + gaussian.sum(-1)

    def entropy(self) -> jax.Array:
        finite = jnp.where(self.log_probs > FORBIDDEN / 2, self.log_probs, 0)
        gaussian = self.log_std + 0.5 * (1 + _LOG_2PI)
        return -(jnp.exp(self.log_probs) * finite).sum((-2, -1)) + gaussian.sum(-1)

    def _given(self, bits: jax.Array) -> Action:
        noise = ((bits >> 9).astype(jnp.float32) + 0.5) / 2**23  # strictly between 0 and 1
        gumbel = -jnp.log(-jnp.log(noise[: self.log_probs.size])).reshape(self.log_probs.shape)
        normal = jax.scipy.special.ndtri(noise[self.log_probs.size :]).reshape(self.mean.shape)
        return Action(_largest(self.log_probs + gumbel), self.mean + jnp.exp(self.log_std) * normal)


def _largest(scores: jax.Array) -> jax.Array:
    return scores.argmax(-1).astype(jnp.int32)  # also in 64-bit mode


def _hashed_bits(key: jax.Array, counters: jax.Array) -> jax.Array:
    """Each counter, hashed once with each word of the key.

    On a CPU `jax.random.bits` is a loop that cannot be fused, and costs a third of a small policy step. The
    key is already random, so MurmurHash3's finaliser is enough to stretch it.
    """
    bits = counters * jnp.uint32(0x9E3779B9)
    for word in jax.random.key_data(key):
        bits += word
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return bits
