"""The seam that every memory fits."""

import jax
import jax.numpy as jnp
from flax import nnx

Recalled = tuple[jax.Array, jax.Array]  # the state afterwards, and the outputs


class Memory(nnx.Module):
    size: int  # of its state
    width: int  # of its outputs
    fits_float16 = False  # its state is small enough, and needs few enough digits, to be stored so

    def step(self, state: jax.Array, inputs: jax.Array) -> Recalled:
        """One decision. Arrays lead with `[agent]`."""
        raise NotImplementedError

    def unroll(self, stored: jax.Array, inputs: jax.Array, reload: jax.Array) -> Recalled:
        """Truncated BPTT over packed rows. Arrays lead with `[step, row]`.

        Wherever `reload` is true, as it is on the first step, the state is replaced by that step's `stored` one.
        """

        def step(state: jax.Array, now: tuple[jax.Array, jax.Array, jax.Array]) -> Recalled:
            stored, inputs, reload = now
            return self.step(jnp.where(reload[:, None], stored, state), inputs)

        return jax.lax.scan(step, stored[0], (stored, inputs, reload))
