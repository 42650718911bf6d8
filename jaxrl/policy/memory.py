"""Recurrent cells whose whole state is one flat vector, zero at birth.

Each is split in two. `project` reads only the input, so it runs once for a whole minibatch, outside the
scan over time. `advance` is the part that has to run step by step.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrl.policy.layers import dense


class Lstm(nnx.Module):
    """The state is the output followed by the cell. The gates are in the order input, forget, new, output."""

    def __init__(self, inputs: int, width: int, rngs: nnx.Rngs) -> None:
        self.size = 2 * width
        self.project = dense(inputs, 4 * width, rngs, gain=1.0)
        self.recur = _recurrent_kernel(width, 4 * width, rngs)

    def advance(self, state: jax.Array, projected: jax.Array) -> tuple[jax.Array, jax.Array]:
        output, cell = jnp.split(state, 2, axis=-1)
        write, forget, new, read = jnp.split(projected + output @ self.recur[...], 4, axis=-1)
        cell = _sigmoid(forget + 1) * cell + _sigmoid(write) * jnp.tanh(new)  # + 1: begin by remembering
        output = _sigmoid(read) * jnp.tanh(cell)
        return jnp.concatenate([output, cell], axis=-1), output


class Gru(nnx.Module):
    """The gates are in the order reset, keep, new."""

    def __init__(self, inputs: int, width: int, rngs: nnx.Rngs) -> None:
        self.size = width
        self.project = dense(inputs, 3 * width, rngs, gain=1.0)
        self.recur = _recurrent_kernel(width, 3 * width, rngs)

    def advance(self, state: jax.Array, projected: jax.Array) -> tuple[jax.Array, jax.Array]:
        reset, keep, new = jnp.split(projected, 3, axis=-1)
        past_reset, past_keep, past_new = jnp.split(state @ self.recur[...], 3, axis=-1)
        keep = _sigmoid(keep + past_keep + 1)  # + 1: begin by remembering
        state = keep * state + (1 - keep) * jnp.tanh(new + _sigmoid(reset + past_reset) * past_new)
        return state, state


CELLS: dict[str, type[Lstm | Gru]] = {"lstm": Lstm, "gru": Gru}


def remember(
    cell: Lstm | Gru, inputs: jax.Array, memory: jax.Array, reload: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Run `cell`, and return its last state and its outputs.

    With `reload=None` this is one step from `memory`. Otherwise all arrays lead with `[step, row]`, and
    wherever `reload` is true the state is replaced by that step's `memory`.
    """
    projected = cell.project(inputs)
    if reload is None:
        return cell.advance(memory, projected)

    def step(state: jax.Array, now: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        projected, stored, reload = now
        return cell.advance(jnp.where(reload[:, None], stored, state), projected)

    return jax.lax.scan(step, memory[0], (projected, memory, reload))


def _recurrent_kernel(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(jax.nn.initializers.orthogonal()(rngs.params(), (inputs, outputs), jnp.float32))


def _sigmoid(x: jax.Array) -> jax.Array:
    """Through tanh, which XLA computes on a CPU without a division by an exponential."""
    return 0.5 * jnp.tanh(0.5 * x) + 0.5
