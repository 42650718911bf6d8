"""The dense layer that every part of the network is built from.

A product is taken in its kernel's type, which `network.precision` sets, and is summed in float32.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx


class Dense(nnx.Linear):
    def __call__(self, inputs: jax.Array, *unused: Any, **options: Any) -> jax.Array:
        assert self.bias is not None
        return _product(inputs, self.kernel[...]) + self.bias[...]


def dense(inputs: int, outputs: int, rngs: nnx.Rngs, gain: float = math.sqrt(2)) -> Dense:
    """Orthogonal weights times `gain`, and zero biases. The default gain suits a ReLU."""
    init = jax.nn.initializers.orthogonal(gain) if gain else jax.nn.initializers.zeros
    return Dense(inputs, outputs, kernel_init=init, rngs=rngs)


def times(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jnp.matmul(x.astype(kernel.dtype), kernel, preferred_element_type=jnp.float32)


def kernel_gradient(x: jax.Array, of_product: jax.Array, dtype: Any) -> jax.Array:
    """Of `times(x, kernel)`, summed over all leading axes.

    XLA's fast matrix product on a CPU takes no transposed left side, and its other one is three times slower. So
    there the smaller side is transposed in memory first.
    """
    x, of_product = (own.reshape(-1, own.shape[-1]).astype(dtype) for own in (x, of_product))
    apart = jax.lax.optimization_barrier
    if jax.default_backend() != "cpu":
        gradient = times(x.T, of_product)
    elif x.size <= of_product.size:
        gradient = times(apart(x.T), of_product)
    else:
        gradient = apart(times(apart(of_product.T), x)).T
    return gradient.astype(dtype)


def _product_backward(saved: tuple[jax.Array, jax.Array], of_product: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    return times(of_product, kernel.T).astype(x.dtype), kernel_gradient(x, of_product, kernel.dtype)


_product = jax.custom_vjp(times)
_product.defvjp(lambda x, kernel: (times(x, kernel), (x, kernel)), _product_backward)
