"""The host collector: the same `Trajectory` as the device collector's, from worlds that step in Python.

What is large (observations, memories) is written into a buffer on the device by the compiled policy call.
What the worlds report is small, and is gathered in NumPy until the rollout ends.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.envs.host.worlds import HostWorlds
from jaxrl.policy.model import Model, Weights
from jaxrl.policy.network import Memory
from jaxrl.rollout.acting import bootstrap, decide, tick_keys
from jaxrl.rollout.host_record import Record
from jaxrl.rollout.trajectory import Decision, GroupTrajectory, Trajectory
from jaxrl.slots.events import Obs, View, where_slots
from jaxrl.slots.faults import diverged
from jaxrl.slots.growth import grown
from jaxrl.slots.spec import WorldSpec

Players = tuple[dict[str, Model], dict[str, Weights]]


class Stored(struct.PyTreeNode):
    """What a group keeps on the device."""

    memory: Memory  # [world, slot]
    latest_value: jax.Array  # [world, slot, 2] of each life's latest decision
    decisions: Decision  # [time, world, slot]


class HostCollector:
    """A trajectory is valid until the next `collect`, which writes over its buffers."""

    def __init__(self, worlds: HostWorlds, length: int, deterministic: bool = False) -> None:
        self._worlds, self._length, self._deterministic = worlds, length, deterministic
        self._spec: WorldSpec | None = None
        self._stored: dict[str, Stored] = {}
        self._record = Record(length)
        # New models come with new shapes, so these are traced afresh whenever the models change.
        self._act = jax.jit(self._act_on_lane, donate_argnums=0)
        self._values = jax.jit(self._values_on_lane)

    def collect(self, players_for: Callable[[WorldSpec], Players], key: jax.Array) -> Trajectory:
        """Play one rollout. `players_for` is asked at its start, and again if the worlds grow during it."""
        self._players_for, self._key = players_for, key
        self._adopt(self._worlds.spec)
        lanes = range(len(self._worlds.lanes))
        for time in range(self._length + 1):
            for lane in lanes:
                if time > 0:
                    self._finish_tick(time - 1, lane)
                if time < self._length:
                    self._start_tick(time, lane)
        return self._trajectory()

    def _adopt(self, spec: WorldSpec) -> None:
        self._models, self._weights = self._players_for(spec)
        if spec is not self._spec:
            self._spec = spec
            self._stored = jax.device_put(grown(self._stored, jax.eval_shape(self._blank)))
            self._record.fit(self._worlds.exchange)
            self._actions = {name: jax.tree.leaves(own) for name, own in self._worlds.exchange.actions.items()}
            views = self._worlds.exchange.tick.views
            self._views = [
                jax.tree.map(lambda a, lane=lane: a[lane.start : lane.stop], views) for lane in self._worlds.lanes
            ]

    def _start_tick(self, time: int, lane: int) -> None:
        rows = self._worlds.lanes[lane]
        self._record.note_views(time, rows)
        place = np.array([time, rows.start], np.int32)
        self._stored, actions = self._act(self._stored, self._weights, self._views[lane], self._key, place)
        for name, targets in self._actions.items():
            for target, source in zip(targets, actions[name], strict=True):
                target[rows.start : rows.stop] = source
                if target.dtype == np.float32 and np.isnan(target[rows.start : rows.stop]).any():
                    raise diverged(name)  # here, or the environment would get the blame
        self._worlds.send(lane)

    def _finish_tick(self, time: int, lane: int) -> None:
        lost = self._worlds.receive(lane)
        if self._worlds.spec is not self._spec:
            self._adopt(self._worlds.spec)
        rows, tick = self._worlds.lanes[lane], self._worlds.exchange.tick
        self._record.note_outcomes(time, rows)
        own = slice(rows.start, rows.stop)
        if any(outcome.truncated[own].any() for outcome in tick.outcomes.values()):
            wanted = {name: outcome.truncated[own] for name, outcome in tick.outcomes.items()}
            final_obs = jax.tree.map(lambda array: array[own], tick.final_obs)
            values = self._values(self._stored, self._weights, final_obs, wanted, None, rows.start)
            self._record.note_final_values(time, rows, values)
        if lost:
            latest = jax.device_get({name: stored.latest_value for name, stored in self._stored.items()})
            self._record.note_loss(time, lost, latest)

    def _trajectory(self) -> Trajectory:
        parts = []
        for rows, views in zip(self._worlds.lanes, self._views, strict=True):
            obs, acting, born = (
                {name: read(view) for name, view in views.items()}
                for read in (lambda v: v.obs, lambda v: v.presence.acting, lambda v: v.presence.born)
            )
            parts.append(jax.device_get(self._values(self._stored, self._weights, obs, acting, born, rows.start)))
        rows_by_group, world = self._record.take()
        groups = {}
        for name, own in rows_by_group.items():
            groups[name] = GroupTrajectory(
                **own,
                decision=self._stored[name].decisions,
                trained=own["presence"].acting & (name in self._weights),
                next_presence=jax.tree.map(np.array, self._worlds.exchange.tick.views[name].presence),
                next_value=np.concatenate([part[name] for part in parts]),
            )
        return Trajectory(groups, world)

    def _blank(self) -> dict[str, Stored]:
        blank = {}
        for name, model in self._models.items():
            batch = (self._worlds.count, model.group.capacity)
            decisions = Decision.zeros(model, (self._length, *batch))
            blank[name] = Stored(model.blank_memory(batch), jnp.zeros((*batch, 2), jnp.float32), decisions)
        return blank

    def _act_on_lane(
        self, stored: dict[str, Stored], weights: dict[str, Weights], views: dict[str, View], key: Any, place: Any
    ) -> tuple[dict[str, Stored], dict[str, list[jax.Array]]]:
        """The one compiled call of a tick. Returns the leaves of the actions, as the environments take them."""
        time, first = place
        keys = tick_keys(key, self._length, len(self._models))[time, 1:]
        stored, actions = dict(stored), {}
        for (name, model), group_key in zip(self._models.items(), keys, strict=True):
            view, presence = views[name], views[name].presence
            view = view.replace(
                obs=where_slots(presence.acting, view.obs, 0), mask=view.mask | ~presence.acting[..., None]
            )
            kept = _rows((stored[name].memory, stored[name].latest_value), first, len(presence.alive))
            memory, latest = where_slots(presence.alive & ~presence.born, kept, 0)
            draw = None if self._deterministic and name in weights else group_key
            decision, memory = decide(model, weights.get(name), view, memory, draw, first)
            latest = where_slots(presence.acting, decision.choice.value, latest)
            stored[name] = Stored(
                memory=jax.tree.map(partial(_put, start=[first]), stored[name].memory, memory),
                latest_value=_put(stored[name].latest_value, latest, [first]),
                decisions=jax.tree.map(partial(_put, start=[time, first]), stored[name].decisions, decision),
            )
            actions[name] = jax.tree.leaves(model.group.actions.for_env(decision.choice.action))
        return stored, actions

    def _values_on_lane(
        self,
        stored: dict[str, Stored],
        weights: dict[str, Weights],
        obs: dict[str, Obs],
        wanted: Any,
        born: Any,
        first: Any,
    ) -> dict[str, jax.Array]:
        """Where `born` is set, the stored memory is still the previous occupant's."""
        values = {}
        for name, model in self._models.items():
            memory = _rows(stored[name].memory, first, len(wanted[name]))
            memory = memory if born is None else where_slots(~born[name], memory, 0)
            values[name] = bootstrap(model, weights.get(name), obs[name], wanted[name], memory)
        return values


def _rows(tree: Any, first: jax.Array, count: int) -> Any:
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, first, count), tree)


def _put(array: jax.Array, rows: jax.Array, start: list[jax.Array]) -> jax.Array:
    """Write `rows`, which lack any leading time axis, at `start`."""
    rows = rows.reshape((1,) * (array.ndim - rows.ndim) + rows.shape)
    return jax.lax.dynamic_update_slice(array, rows, [*start, *[jnp.int32(0)] * (array.ndim - len(start))])
