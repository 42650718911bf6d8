"""A policy's step for any number of agents, from programs of fixed sizes that are compiled beforehand."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.policy.model import Model, Weights
from jaxrl.policy.network import MemoryState
from jaxrl.slots.spaces import shape_of, size_of, stored_dtype

_ROOMS = (16, 128, 1024)  # for lists of entities. A longer one is compiled for when it comes
_MOST_ROWS, _MOST_FLOATS = 32, 1 << 15  # in one call, so that padding costs a lone agent little


class Row(NamedTuple):
    """One agent's inputs, or several stacked."""

    obs: dict[str, np.ndarray]
    mask: np.ndarray
    memory: np.ndarray


class Outputs(NamedTuple):
    action: Any
    memory: jax.Array
    probabilities: list[jax.Array]
    mean: jax.Array
    std: jax.Array
    value: jax.Array | None


class BatchedStep:
    """`with_critic`, a memory is the actor's followed by the critic's, and there is a value."""

    def __init__(self, model: Model, weights: Weights, with_critic: bool) -> None:
        self._model, self._weights, self._with_critic = model, jax.device_put(weights), with_critic
        self.memory_size = _memory_size(model, with_critic)
        self._programs = {
            room: _compiled(model, with_critic, room) for room in _ROOMS[: 3 if model.group.sequences else 1]
        }

    def __reduce__(self) -> tuple[type, tuple[Model, Weights, bool]]:
        """Compiled programs cannot be copied or pickled, and a policy can."""
        return BatchedStep, (self._model, self._weights, self._with_critic)

    def __call__(self, rows: Sequence[Row], key: jax.Array, deterministic: bool) -> tuple[jax.Array, Outputs]:
        """The next key, and outputs that begin with those of `rows`."""
        longest = max((len(row.obs[name]) for row in rows for name in self._model.group.sequences), default=0)
        room = next((room for room in _ROOMS if longest <= room), _power_of_two(longest))
        if room not in self._programs:
            self._programs[room] = _compiled(self._model, self._with_critic, room)
        types, results = _input_types(self._model, self._with_critic, room), []
        for first in range(0, len(rows), size := len(types.mask)):
            batch = jax.tree.map(_stack, types, *rows[first : first + size])
            place = np.array([first, _power_of_two(len(rows)), deterministic], np.int32)
            next_key, outputs = self._programs[room](self._weights, key, batch, place)
            results.append(outputs)
        return next_key, jax.tree.map(lambda *parts: np.concatenate(parts), *results)


@lru_cache(32)  # a hook asks for a policy of the same model again and again
def _compiled(model: Model, with_critic: bool, room: int) -> jax.stages.Compiled:
    key, place = jax.eval_shape(jax.random.key, 0), jax.ShapeDtypeStruct((3,), np.int32)
    step = jax.jit(partial(_step, model, with_critic))
    return step.lower(model.weight_types(), key, _input_types(model, with_critic, room), place).compile()


def _step(
    model: Model, with_critic: bool, weights: Weights, key: jax.Array, batch: Any, place: jax.Array
) -> tuple[jax.Array, Outputs]:
    (key, draw), (first, rows, deterministic), layout = jax.random.split(key), place, model.group.actions
    if with_critic:
        memories = MemoryState(*jnp.split(batch.memory, model.memory_sizes[:1], axis=-1))
        distribution, values, memories = model.apply(weights, batch.obs, batch.mask, memories)
        memory, value = jnp.concatenate([memories.actor, memories.critic], axis=-1), values.sum(-1)
    else:
        (distribution, memory), value = model.apply_actor(weights, batch.obs, batch.mask, batch.memory), None
    action = jax.tree.map(
        partial(jnp.where, deterministic), distribution.mode(), distribution.sample_rows(draw, first, rows)
    )
    probabilities = [jnp.exp(branch) for branch in distribution.by_branch(layout)]
    return key, Outputs(layout.for_env(action), memory, probabilities, *distribution.gaussian(layout), value)


@lru_cache(32)
def _input_types(model: Model, with_critic: bool, room: int) -> Any:
    group = model.group
    floats = sum(16 * room if name in group.sequences else size_of(part) for name, part in group.actor_inputs.items())
    rows = int(np.clip(_MOST_FLOATS // floats, 1, _MOST_ROWS))

    def like(dtype: Any, *shape: int) -> Any:
        return jax.ShapeDtypeStruct((rows, *shape), dtype)

    obs = {name: like(stored_dtype(part), *shape_of(part)) for name, part in group.actor_inputs.items()}
    obs |= {name: like(np.float32, room, obs[name].shape[-1]) for name in group.sequences}
    return Row(obs, like(bool, group.actions.mask_width), like(np.float32, _memory_size(model, with_critic)))


def _memory_size(model: Model, with_critic: bool) -> int:
    return sum(model.memory_sizes) if with_critic else model.memory_sizes[0]


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _stack(like: jax.ShapeDtypeStruct, *parts: np.ndarray) -> np.ndarray:
    """Padded with zeros, after the last agent and after each one's entities."""
    batch = np.zeros(like.shape, like.dtype)
    for row, part in enumerate(parts):
        batch[row, ...][tuple(map(slice, part.shape))] = part
    return batch
