"""Stacked layers of decaying traces: a diagonal state-space model, as the LRU of Orvieto et al. (2023).

Each trace is a complex number that fades and turns by a fixed amount at every decision. Together they hold a Fourier
transform of the recent past, from which one matrix product reads what came in exactly k decisions ago. Gates cannot
do that: they keep what happened, and blur when. The amounts are not learnt, since a small change of pace would turn an
old trace out of all recognition.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxrl.arrays.recurrence import linear_recurrence
from jaxrl.policy.layers import Dense, ModuleList, dense
from jaxrl.policy.memory.base import Memory, Recalled

_SPANS = (16, 256)  # decisions in which a trace fades to 1/e
_GOLDEN = 0.6180339887  # its multiples spread evenly, so that every span meets every pace


class Traces(Memory):
    """Its state is that of each layer, first to last: the real parts, then the imaginary ones."""

    fits_float16 = True

    def __init__(self, inputs: int, width: int, layers: int, rngs: nnx.Rngs) -> None:
        self.width, self.size = width, 2 * layers * width
        self.project = None if inputs == width else dense(inputs, width, rngs, gain=1.0)
        self.writers = ModuleList([dense(width, width, rngs, gain=1.0) for _ in range(layers)])
        self.readers = ModuleList([dense(2 * width, width, rngs, gain=1.0) for _ in range(layers)])

    @property
    def turn(self) -> np.ndarray:
        """What each trace is multiplied by at a decision."""
        places = np.arange(self.width)
        spans = np.geomspace(*_SPANS, 100)[(places * _GOLDEN % 1 * 100).astype(int)]
        return np.exp(-1 / spans + 1j * np.pi * places / self.width).astype(np.complex64)

    @property
    def gain(self) -> np.ndarray:
        """It gives a trace the variance of the noise that drives it."""
        return np.sqrt(1 - np.abs(self.turn) ** 2)

    def step(self, state: jax.Array, inputs: jax.Array) -> Recalled:
        x, states = self._fitted(inputs), []
        for writer, reader, before in zip(self.writers, self.readers, self._by_layer(state), strict=True):
            states.append(_as_real(self.turn * before + self._written(writer, x)))
            x += jax.nn.relu(reader(states[-1]))
        return jnp.concatenate(states, axis=-1), x

    def unroll(self, stored: jax.Array, inputs: jax.Array, reload: jax.Array) -> Recalled:
        x, last, reload = self._fitted(inputs), [], reload[..., None]
        for writer, reader, before in zip(self.writers, self.readers, self._by_layer(stored), strict=True):
            drive = self._written(writer, x) + self.turn * jnp.where(reload, before, 0)
            states = _as_real(linear_recurrence(jnp.where(reload, 0, self.turn), drive))
            x += jax.nn.relu(reader(states))
            last.append(states[-1])
        return jnp.concatenate(last, axis=-1), x

    def _fitted(self, inputs: jax.Array) -> jax.Array:
        return inputs if self.project is None else self.project(inputs)

    def _written(self, writer: Dense, x: jax.Array) -> jax.Array:
        return self.gain * writer(x).astype(jnp.float32)

    def _by_layer(self, state: jax.Array) -> list[jax.Array]:
        parts = jnp.split(state.astype(jnp.float32), 2 * len(self.writers), axis=-1)
        return list(map(jax.lax.complex, parts[::2], parts[1::2]))


def _as_real(traces: jax.Array) -> jax.Array:
    return jnp.concatenate([traces.real, traces.imag], axis=-1)
