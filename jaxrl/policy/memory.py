"""Recurrent cells whose whole state is one flat vector, zero at birth.

Only what has to run step by step is inside the scan over time. The input's projection runs once for a whole
minibatch, and so does the gradient of the recurrent kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrl.policy.layers import dense

Gates = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # state, projected input, projected output -> state


def lstm_gates(state: jax.Array, projected: jax.Array, recurred: jax.Array) -> jax.Array:
    """The state is the output followed by the cell."""
    _, cell = jnp.split(state, 2, axis=-1)
    write, forget, new, read = jnp.split(projected + recurred, 4, axis=-1)
    cell = _sigmoid(forget + 1) * cell + _sigmoid(write) * jnp.tanh(new)  # + 1: begin by remembering
    return jnp.concatenate([_sigmoid(read) * jnp.tanh(cell), cell], axis=-1)


def gru_gates(state: jax.Array, projected: jax.Array, recurred: jax.Array) -> jax.Array:
    reset, keep, new = jnp.split(projected, 3, axis=-1)
    past_reset, past_keep, past_new = jnp.split(recurred, 3, axis=-1)
    keep = _sigmoid(keep + past_keep + 1)  # + 1: begin by remembering
    return keep * state + (1 - keep) * jnp.tanh(new + _sigmoid(reset + past_reset) * past_new)


CELLS = {"lstm": (lstm_gates, 4, 2), "gru": (gru_gates, 3, 1)}  # with how many gates, and widths of state


class Cell(nnx.Module):
    """The first `width` entries of its state are its output."""

    def __init__(self, kind: str, inputs: int, width: int, rngs: nnx.Rngs) -> None:
        self.gates, gate_count, state_widths = CELLS[kind]
        self.width, self.size = width, state_widths * width
        self.project = dense(inputs, gate_count * width, rngs, gain=1.0)
        init = jax.nn.initializers.orthogonal()
        self.recur = nnx.Param(init(rngs.params(), (width, gate_count * width), jnp.float32))

    def __call__(self, inputs: jax.Array, memory: jax.Array, reload: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """The last state, and the outputs.

        With `reload=None` this is one step from `memory`. Otherwise all arrays lead with `[step, row]`, and
        wherever `reload` is true the state is replaced by that step's `memory`, which gets no gradient.
        """
        projected, kernel = self.project(inputs), self.recur[...]
        if reload is None:
            state = self.gates(memory, projected, memory[..., : self.width] @ kernel)
            return state, state[..., : self.width]
        return _unroll(self.gates, kernel, projected, memory, reload)


def _scan(
    gates: Gates, kernel: jax.Array, memory: jax.Array, reload: jax.Array, projected: jax.Array, probe: jax.Array
) -> Any:
    """`probe` is zeros added to each product with `kernel`, so its gradient is that product's.

    Returns the last state and the outputs, then what each step multiplied the kernel by.
    """
    width = len(kernel)

    def step(state: jax.Array, now: tuple[jax.Array, ...]) -> Any:
        stored, reload, projected, probe = now
        entering = jnp.where(reload[:, None], stored, state)
        state = gates(entering, projected, entering[:, :width] @ kernel + probe)
        return state, (state[:, :width], entering[:, :width])

    last, (outputs, factors) = jax.lax.scan(step, memory[0], (memory, reload, projected, probe))
    return (last, outputs), factors


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _unroll(gates: Gates, kernel: jax.Array, projected: jax.Array, memory: jax.Array, reload: jax.Array) -> Any:
    """Left to itself, autodiff would add a thin outer product to the kernel's gradient on every step."""
    return _scan(gates, kernel, memory, reload, projected, jnp.zeros_like(projected))[0]


def _unroll_forward(gates: Gates, kernel: jax.Array, projected: jax.Array, memory: jax.Array, reload: Any) -> Any:
    scan = partial(_scan, gates, kernel, memory, reload)
    result, pull_back, factors = jax.vjp(scan, projected, jnp.zeros_like(projected), has_aux=True)
    return result, (pull_back, factors)


def _unroll_backward(gates: Gates, saved: Any, cotangent: Any) -> Any:
    pull_back, factors = saved
    of_projected, of_products = pull_back(cotangent)
    of_kernel = jax.lax.collapse(factors, 0, 2).T @ jax.lax.collapse(of_products, 0, 2)
    return of_kernel, of_projected, None, None


_unroll.defvjp(_unroll_forward, _unroll_backward)


def _sigmoid(x: jax.Array) -> jax.Array:
    return 0.5 * jnp.tanh(0.5 * x) + 0.5  # XLA's tanh is a cheap rational function on a CPU
