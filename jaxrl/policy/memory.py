"""Recurrent cells whose whole state is one flat vector, zero at birth.

Only what has to run step by step is inside the scan over time. The input's projection runs once for a whole
minibatch, and so does the gradient of the recurrent kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxrl.policy.layers import dense, kernel_gradient, times

Gates = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # state, projected input, projected output -> state
# The scale and shift inside a tanh. `_KEEP` is sigmoid(x + 1), so that a cell begins by remembering.
_TANH, _SIGMOID, _KEEP = (1.0, 0.0), (0.5, 0.0), (0.5, 0.5)


def lstm_gates(state: jax.Array, projected: jax.Array, recurred: jax.Array) -> jax.Array:
    """The state is the output followed by the cell."""
    _, cell = jnp.split(state, 2, axis=-1)
    write, forget, new, read = _activate(projected + recurred, _SIGMOID, _KEEP, _TANH, _SIGMOID)
    cell = forget * cell + write * new
    return jnp.concatenate([read * jnp.tanh(cell), cell], axis=-1)


def gru_gates(state: jax.Array, projected: jax.Array, recurred: jax.Array) -> jax.Array:
    cut = 2 * state.shape[-1]
    reset, keep = _activate(projected[..., :cut] + recurred[..., :cut], _SIGMOID, _KEEP)
    return keep * state + (1 - keep) * jnp.tanh(projected[..., cut:] + reset * recurred[..., cut:])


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
            state = self.gates(memory, projected, times(memory[..., : self.width], kernel))
            return state, state[..., : self.width]
        return _unroll(self.gates, kernel, projected, memory, reload)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _unroll(gates: Gates, kernel: jax.Array, projected: jax.Array, memory: jax.Array, reload: jax.Array) -> Any:
    """Left to itself, autodiff would store a dozen arrays a step, and add up the kernel's gradient step by step."""
    return _unroll_forward(gates, kernel, projected, memory, reload)[0]


def _unroll_forward(gates: Gates, kernel: jax.Array, projected: jax.Array, memory: jax.Array, reload: Any) -> Any:
    width = len(kernel)

    def step(state: jax.Array, now: tuple[jax.Array, ...]) -> Any:
        stored, reload, projected = now
        entering = jnp.where(reload[:, None], stored, state)
        recurred = times(entering[:, :width], kernel)
        state = gates(entering, projected, recurred)
        return state, (state[:, :width], entering, recurred)

    last, (outputs, entering, recurred) = jax.lax.scan(step, memory[0], (memory, reload, projected))
    return (last, outputs), (kernel, reload, (entering, projected, recurred))


def _unroll_backward(gates: Gates, saved: Any, cotangent: Any) -> Any:
    """The gates are cheaper to compute again than to store."""
    (kernel, reload, arguments), (of_last, of_outputs) = saved, cotangent
    width = len(kernel)

    def as_state(output: jax.Array) -> jax.Array:
        return jnp.pad(output, [(0, 0), (0, of_last.shape[-1] - width)])

    def step(of_state: jax.Array, now: Any) -> Any:
        reload, arguments, of_output = now
        of_entering, of_projected, of_recurred = jax.vjp(gates, *arguments)[1](of_state + as_state(of_output))
        of_state = jnp.where(reload[:, None], 0, of_entering + as_state(times(of_recurred, kernel.T)))
        return of_state, (of_projected,) if gates is lstm_gates else (of_projected, of_recurred)  # an LSTM adds them

    _, of_sides = jax.lax.scan(step, of_last, (reload, arguments, of_outputs), reverse=True)
    return kernel_gradient(arguments[0][..., :width], of_sides[-1], kernel.dtype), of_sides[0], None, None


_unroll.defvjp(_unroll_forward, _unroll_backward)


def _activate(gates: jax.Array, *kinds: tuple[float, float]) -> list[jax.Array]:
    """One tanh for all gates: on a CPU it is cheaper than a sigmoid, and a kernel with several is not vectorised."""
    scale, shift = np.repeat(np.array(kinds, np.float32).T, gates.shape[-1] // len(kinds), axis=1)
    parts = jnp.split(jnp.tanh(scale * gates + shift), len(kinds), axis=-1)
    return [part if kind is _TANH else 0.5 * part + 0.5 for part, kind in zip(parts, kinds, strict=True)]
