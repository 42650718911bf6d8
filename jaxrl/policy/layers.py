"""The dense layer that every part of the network is built from."""

import math

import jax
from flax import nnx


def dense(inputs: int, outputs: int, rngs: nnx.Rngs, gain: float = math.sqrt(2)) -> nnx.Linear:
    """Orthogonal weights times `gain`, and zero biases. The default gain suits a ReLU."""
    init = jax.nn.initializers.orthogonal(gain) if gain else jax.nn.initializers.zeros
    return nnx.Linear(inputs, outputs, kernel_init=init, rngs=rngs)
