"""The host collector's compiled calls. Each serves one lane of worlds, which begins at world `first`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.policy.model import Model, Weights
from jaxrl.policy.network import Memory
from jaxrl.rollout.acting import bootstrap, decide, rollout_keys
from jaxrl.rollout.trajectory import Decision
from jaxrl.slots.events import Obs, View, where_slots
from jaxrl.slots.spec import WorldSpec


class Stored(struct.PyTreeNode):
    """What a group keeps on the device."""

    memory: Memory  # [world, slot]
    latest_value: jax.Array  # [world, slot, 2] of each life's latest decision
    decisions: Decision  # [time, world, slot]


class HostSteps:
    """Built anew whenever the worlds grow."""

    def __init__(
        self, spec: WorldSpec, models: dict[str, Model], length: int, worlds: int, deterministic: bool
    ) -> None:
        self._spec, self._models, self._deterministic = spec, models, deterministic
        self._length, self._worlds = length, worlds
        self.keys = jax.jit(self._keys)
        self.act = jax.jit(self._act, donate_argnums=0)
        self.values = jax.jit(self._values)

    def blank(self) -> dict[str, Stored]:
        blank = {}
        for name, model in self._models.items():
            batch = (self._worlds, model.group.capacity)
            decisions = Decision.zeros(model, (self._length, *batch))
            blank[name] = Stored(model.blank_memory(batch), jnp.zeros((*batch, 2), jnp.float32), decisions)
        return blank

    def _keys(self, key: jax.Array) -> dict[str, jax.Array]:
        """As plain integers, which are quicker to pass on every tick."""
        return jax.tree.map(jax.random.key_data, rollout_keys(key, self._spec, self._length, self._worlds)[1])

    def _act(
        self, stored: dict[str, Stored], weights: dict[str, Weights], keys: Any, views: dict[str, View], place: Any
    ) -> tuple[dict[str, Stored], dict[str, list[jax.Array]]]:
        """The one call of a tick. Returns the leaves of each group's actions, as the environments take them."""
        time, first = place
        stored, actions = dict(stored), {}
        for name, model in self._models.items():
            own, view, acting = stored[name], views[name], views[name].presence.acting
            view = view.replace(obs=where_slots(acting, view.obs, 0), mask=view.mask | ~acting[..., None])
            *kept, own_keys = _rows((own.memory, own.latest_value, keys[name][time]), first, len(acting))
            memory, latest = where_slots(view.presence.alive & ~view.presence.born, kept, 0)
            draw = None if self._deterministic and name in weights else jax.random.wrap_key_data(own_keys)
            decision, memory = decide(model, weights.get(name), view, memory, draw)
            stored[name] = Stored(
                memory=jax.tree.map(partial(_put, start=[first]), own.memory, memory),
                latest_value=_put(own.latest_value, where_slots(acting, decision.choice.value, latest), [first]),
                decisions=jax.tree.map(partial(_put, start=[time, first]), own.decisions, decision),
            )
            actions[name] = jax.tree.leaves(model.group.actions.for_env(decision.choice.action))
        return stored, actions

    def _values(
        self, stored: dict[str, Stored], weights: dict[str, Weights], asked: dict[str, tuple[Obs, Any, Any]], first: Any
    ) -> dict[str, jax.Array]:
        """`asked` holds observations, where their values are wanted, and where the stored memory is that life's."""
        values = {}
        for name, (obs, wanted, remembers) in asked.items():
            memory = where_slots(remembers, _rows(stored[name].memory, first, len(wanted)), 0)
            values[name] = bootstrap(self._models[name], weights.get(name), obs, wanted, memory)
        return values


def _rows(tree: Any, first: jax.Array, count: int) -> Any:
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, first, count), tree)


def _put(array: jax.Array, rows: jax.Array, start: list[jax.Array]) -> jax.Array:
    """Write `rows`, which lack any leading time axis, at `start`."""
    rows = rows.reshape((1,) * (array.ndim - rows.ndim) + rows.shape)
    return jax.lax.dynamic_update_slice(array, rows, [*start, *[jnp.int32(0)] * (array.ndim - len(start))])
