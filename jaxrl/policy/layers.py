"""The dense layer that every part of the network is built from."""

import math
from typing import Any

import jax
from flax import nnx


def dense(inputs: int, outputs: int, rngs: nnx.Rngs, gain: float = math.sqrt(2)) -> nnx.Linear:
    """Orthogonal weights times `gain`, and zero biases. The default gain suits a ReLU."""
    init = jax.nn.initializers.orthogonal(gain) if gain else jax.nn.initializers.zeros
    return nnx.Linear(inputs, outputs, kernel_init=init, dot_general=_last_axis_product, rngs=rngs)


def kernel_gradient(x: jax.Array, of_product: jax.Array) -> jax.Array:
    """Of `x @ kernel`, summed over all leading axes.

    XLA's fast matrix product on a CPU takes no transposed left side, and its other one is three times slower. So
    there the smaller side is transposed in memory first.
    """
    x, of_product = (own.reshape(-1, own.shape[-1]) for own in (x, of_product))
    if jax.default_backend() != "cpu":
        return x.T @ of_product
    if x.size <= of_product.size:
        return jax.lax.optimization_barrier(x.T) @ of_product
    return jax.lax.optimization_barrier(jax.lax.optimization_barrier(of_product.T) @ x).T


def _last_axis_product(x: jax.Array, kernel: jax.Array, *unused: Any, **options: Any) -> jax.Array:
    return _product(x, kernel)


@jax.custom_vjp
def _product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


def _product_backward(saved: tuple[jax.Array, jax.Array], of_product: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    return of_product @ kernel.T, kernel_gradient(x, of_product)


_product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _product_backward)
