"""A memory from the user's own file, held to what the trainer expects of one."""

from functools import partial
from numbers import Integral

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxrl.arrays.packed import take
from jaxrl.errors import ConfigError, users_code
from jaxrl.policy.memory.base import Memory, Recalled
from jaxrl.policy.users_modules import users_module

_KEY = "network.memory"


class UsersMemory(Memory):
    def __init__(self, reference: str, inputs: int, width: int, rngs: nnx.Rngs) -> None:
        self.reference, self.inputs, self.asked_width = reference, inputs, width
        self.module = users_module(_KEY, reference, rngs, inputs=inputs, width=width)
        size = getattr(self.module, "size", None)
        if not isinstance(size, Integral) or int(size) < 1 or not callable(getattr(self.module, "step", None)):
            raise ConfigError(f"{_KEY}: {reference} needs `size`, the length of its state, and step(state, inputs).")
        self.size = int(size)
        state, sample = (jax.ShapeDtypeStruct((3, columns), jnp.float32) for columns in (self.size, inputs))
        result = jax.eval_shape(lambda *arguments: self._call("step", *arguments), state, sample)
        shapes = jax.tree.map(lambda array: list(array.shape), result)
        match shapes:
            case [[3, self.size], [3, int(outputs)]]:
                self.width = outputs
            case _:
                raise ConfigError(
                    f"{_KEY}: for 3 agents, the step of {reference} must return a state of [3, {self.size}] and "
                    f"outputs of [3, width], but it returned {shapes}."
                )

    def step(self, state: jax.Array, inputs: jax.Array) -> Recalled:
        return _float32(self._call("step", state, inputs.astype(jnp.float32)))

    def unroll(self, stored: jax.Array, inputs: jax.Array, reload: jax.Array) -> Recalled:
        if not hasattr(self.module, "unroll"):
            return super().unroll(stored, inputs, reload)
        return _float32(self._call("unroll", stored, inputs.astype(jnp.float32), reload))

    def check(self) -> None:
        """Either mistake would train another policy than the one that acted, and nothing would show."""
        with jax.default_matmul_precision("highest"):
            (alone, among), (stepped, unrolled) = jax.jit(self._trial)()
        if not _agree(alone, among):
            raise ConfigError(f"{_KEY}: the step of {self.reference} lets one agent's row affect another's.")
        if not _agree(stepped, unrolled):
            raise ConfigError(
                f"{_KEY}: the unroll of {self.reference} does not give what its step does. It must return the last "
                "state and all outputs, and go on from `stored` wherever `reload` is true."
            )

    def _trial(self) -> tuple[tuple[Recalled, Recalled], tuple[Recalled, Recalled]]:
        rng = np.random.default_rng(0)
        graph, params = nnx.split(UsersMemory(self.reference, self.inputs, self.asked_width, nnx.Rngs(0)))
        # Weights that start at zero would hide any difference.
        memory = nnx.merge(
            graph, jax.tree.map(lambda array: array + rng.normal(0, 0.05, array.shape).astype(array.dtype), params)
        )
        inputs = jnp.float32(rng.normal(size=(8, 4, self.inputs)))
        reload = jnp.array((rng.random((8, 4)) < 0.3) | (np.arange(8) == 0)[:, None])
        stored = jax.vmap(memory.step, (None, 0))(jnp.zeros((4, self.size)), inputs[::-1])[0]
        alone, among = memory.step(stored[0, :1], inputs[0, :1]), take(memory.step(stored[0], inputs[0]), jnp.arange(1))
        return (alone, among), (Memory.unroll(memory, stored, inputs, reload), memory.unroll(stored, inputs, reload))

    def _call(self, method: str, *arguments: jax.Array) -> Recalled:
        with users_code():
            return getattr(self.module, method)(*arguments)


def _float32(arrays: Recalled) -> Recalled:
    return jax.tree.map(lambda array: array.astype(jnp.float32), tuple(arrays))


def _agree(wanted: Recalled, given: Recalled) -> bool:
    if jax.tree.map(np.shape, given) != jax.tree.map(np.shape, wanted):
        return False
    return all(jax.tree.map(partial(np.allclose, rtol=1e-3, atol=1e-3, equal_nan=True), wanted, given))
