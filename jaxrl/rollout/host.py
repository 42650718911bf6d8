"""The host collector: the same `Trajectory` as the device collector's, from worlds that step in Python.

The compiled policy call writes the large arrays (observations, memories) into a buffer on the device.
The worlds' reports are small, and are gathered in NumPy until the rollout ends.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from itertools import count
from typing import TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.arrays.packed import pad_to, transplant, where_slots
from jaxrl.envs.host.worlds import HostWorlds
from jaxrl.policy.distribution import Distribution
from jaxrl.policy.model import Weights
from jaxrl.rollout.collector import PLAIN, Collector, Conditions, Feed, PlayersFor, PlayState
from jaxrl.rollout.event_log import EventLog, copy_as_32_bits
from jaxrl.rollout.players import Players, SlotMemory, ValueQuery, rollout_keys
from jaxrl.rollout.trajectory import Decision, GroupTrajectory, Trajectory, keep_memory
from jaxrl.runtime import cluster
from jaxrl.runtime.devices import jit_for_once
from jaxrl.runtime.sharding import Specs
from jaxrl.selfplay.opponents import Matchup, Opponents, draw_matchups
from jaxrl.slots.events import View
from jaxrl.slots.faults import Faults, Flags, diverged, policy_flags
from jaxrl.slots.spec import WorldSpec

T = TypeVar("T")
# What is fixed for a rollout: the weights, the opponents and the keys of the actions.
_Constants = tuple[Mapping[str, Weights], Opponents | None, dict[str, jax.Array]]


class GroupBuffers(struct.PyTreeNode):
    """What a group keeps on the device."""

    memory: SlotMemory  # [world, slot]
    latest_value: jax.Array  # [world, slot, 2] of each life's latest decision
    decisions: Decision  # [time, world, slot]


class HostSteps:
    """The collector's compiled calls. Each serves one lane of worlds, which begins at world `first`.

    They are rebuilt whenever the worlds grow, and keep only the models of `players`. The arrays come with each call.
    """

    def __init__(self, players: Players, length: int, worlds: int) -> None:
        self._players, self._length, self._worlds = replace(players, weights={}, opponents=None), length, worlds
        self.draw = jax.jit(self._draw)
        self.act = jax.jit(self._act, donate_argnums=0)
        self.values = jax.jit(self._values)
        self.replace_actions = jit_for_once(self._replace_actions, donate_argnums=0)

    def blank(self) -> dict[str, GroupBuffers]:
        blank = {}
        for name, memory in self._players.blank_memories(self._worlds).items():
            batch = memory.opponent_state.shape[:2]
            model = self._players.models[name]
            decisions = Decision.buffer(model, self._length, self._worlds, self._players.strides.get(name, 1))
            blank[name] = GroupBuffers(memory, jnp.zeros((*batch, 2), jnp.float32), decisions)
        return blank

    def _draw(
        self, key: jax.Array, opponents: Opponents | None, cases: chex.Array | None
    ) -> tuple[dict[str, jax.Array], Matchup | None]:
        """The actions' keys, as plain integers, which are quicker to pass; and a matchup for each possible reset."""
        spec = self._players.spec
        keys = jax.tree.map(jax.random.key_data, rollout_keys(key, spec, self._length, self._worlds, cases)[1])
        return keys, draw_matchups(key, opponents, spec.num_teams, (self._length + 1, self._worlds))

    def _act(
        self,
        buffers: dict[str, GroupBuffers],
        constants: _Constants,
        views: dict[str, View],
        matchup: Matchup | None,
        position: jax.Array,
    ) -> tuple[dict[str, GroupBuffers], dict[str, list[jax.Array]]]:
        """The one call of a tick. `position` is `[time, first]`. Also returns each group's actions, as leaves."""
        (weights, opponents, keys), (time, first) = constants, position
        views, memories, latest, draws = dict(views), {}, {}, {}
        for name, view in views.items():
            group, acting = buffers[name], view.presence.acting
            views[name] = view.replace(obs=where_slots(acting, view.obs, 0), mask=view.mask | ~acting[..., None])
            kept, action_keys = _read_rows(((group.memory, group.latest_value), keys[name][time]), first, len(acting))
            memories[name], latest[name] = where_slots(view.presence.alive & ~view.presence.born, kept, 0)
            draws[name] = jax.random.wrap_key_data(action_keys)
        players = replace(self._players, weights=weights, opponents=opponents)
        decisions, memories = players.decide(views, memories, draws, matchup)
        buffers, actions = dict(buffers), {}
        for name, decision in decisions.items():
            group, acting = buffers[name], views[name].presence.acting
            decision = decision.for_storing(players.models[name])
            old, new = group.decisions.replace(memory=None), decision.replace(memory=None)
            stride = players.strides.get(name, 1)
            rest = _write_rows(old, new, [time, first])
            windows = keep_memory(group.decisions.memory, decision.memory, acting, time, stride, first)
            memory = _write_rows(group.memory, memories[name], [first])
            value = _write_rows(group.latest_value, where_slots(acting, decision.choice.value, latest[name]), [first])
            buffers[name] = GroupBuffers(memory, value, rest.replace(memory=windows))
            actions[name] = jax.tree.leaves(players.models[name].group.actions.for_env(decision.choice.action))
        return buffers, actions

    def _replace_actions(
        self, buffers: dict[str, GroupBuffers], taken: dict[str, jax.Array], position: jax.Array
    ) -> dict[str, GroupBuffers]:
        """Replaces a tick's actions with the discrete ones `taken`, which were drawn uniformly from those allowed."""
        buffers, (time, first) = dict(buffers), position
        for name, actions in taken.items():
            layout, decisions = self._players.models[name].group.actions, buffers[name].decisions
            action, mask = jax.vmap(layout.from_env)(actions), _read_rows(decisions.mask[time], first, len(actions))
            uniform = Distribution.of(jnp.zeros(mask.shape, jnp.float32), jnp.zeros(0, jnp.float32), mask, layout)
            old, new = (decisions.choice.action, decisions.choice.log_prob), (action, uniform.log_prob(action))
            action, log_prob = _write_rows(old, new, [time, first])
            choice = decisions.choice.replace(action=action, log_prob=log_prob)
            buffers[name] = buffers[name].replace(decisions=decisions.replace(choice=choice))
        return buffers

    def _values(
        self,
        buffers: dict[str, GroupBuffers],
        weights: Mapping[str, Weights],
        queries: dict[str, ValueQuery],
        keeps_memory: dict[str, jax.Array],
        first: jax.Array,
    ) -> dict[str, jax.Array]:
        """`keeps_memory` says where the stored memory is still that of the slot's life."""
        memories = {
            name: where_slots(flags, _read_rows(buffers[name].memory, first, len(flags)), 0)
            for name, flags in keeps_memory.items()
        }
        return replace(self._players, weights=weights).values(queries, memories)


def _read_rows(tree: T, first: jax.Array, count: int) -> T:
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, first, count), tree)


def _write_rows(tree: T, rows: T, start: list[jax.Array]) -> T:
    """Write `rows`, which lack any leading time axis, at `start`."""

    def write(array: jax.Array, new: jax.Array) -> jax.Array:
        new = new.reshape((1,) * (array.ndim - new.ndim) + new.shape)
        return jax.lax.dynamic_update_slice(array, new, [*start, *[jnp.int32(0)] * (array.ndim - len(start))])

    return jax.tree.map(write, tree, rows)


class HostCollector(Collector):
    """A process acts on its first device. A trajectory is valid until the next `prepare` writes over its buffers."""

    worlds: HostWorlds
    is_compiled = False
    _spec: WorldSpec | None = None
    _buffers: dict[str, GroupBuffers]
    _matchups: Matchup | None = None  # [1 + time, world]; those still to come are only candidates

    def keep_next_obs(self) -> None:
        super().keep_next_obs()
        self._events.keeps_final_obs = True
        self._events.fit(self.worlds.exchange)

    def with_next_obs(self, played: Trajectory) -> Trajectory:
        """For a rollout that was played just before `keep_next_obs`. A last observation stands in for a final one."""
        views = self.worlds.exchange.tick.views
        completed = {
            name: group.replace(
                next_obs=jax.tree.map(np.array, views[name].obs),
                final_obs={part: group.decision.obs[part] for part in views[name].obs},
            )
            for name, group in played.groups.items()
            if self.keeps_next_obs and group.next_obs is None
        }
        return played.replace(groups=played.groups | completed)

    def open(self, stream: Sequence[int], conditions: Conditions) -> None:
        self._set_lessons(conditions)
        self._matchups, self._events.unended = None, {}
        if conditions.cases is None:
            self.worlds.start([*stream, *self._process_entropy])
        else:
            self.worlds.start_cases(stream, conditions.cases.tolist())

    def prepare(self, players_for: PlayersFor, key: jax.Array, conditions: Conditions = PLAIN) -> Trajectory:
        self._set_lessons(conditions)
        key, self._cases = reduce(jax.random.fold_in, self._process_entropy, key), conditions.cases
        under_way = jax.tree.map(lambda array: array[-1:], self._matchups)  # these episodes keep their matchups
        self._matchups = transplant(under_way, self._set_up(players_for, key))
        self.worlds.infos.of_rollout = []
        for time in range(self.length + 1):
            for lane in range(len(self._rows)):
                if time > 0:
                    lost = self.worlds.receive(lane)
                    self._resize_if_grown(players_for, key)
                    self._finish_tick(time - 1, lane, lost)
                if time < self.length:
                    self._start_tick(time, lane)
        if self.layout.size > 1:
            self.worlds.grow_with_cluster()
            self._resize_if_grown(players_for, key)
        return self._trajectory()

    def feeds(self, players_for: PlayersFor, key: jax.Array, conditions: Conditions) -> Iterator[Feed]:
        return (self.prepare(players_for, jax.random.fold_in(key, number), conditions) for number in count())

    def collect(
        self, state: PlayState | None, players: Players, key: jax.Array, feed: Feed
    ) -> tuple[None, Trajectory, Faults]:
        assert isinstance(feed, Trajectory)
        flags: Flags = {}
        for name, group in feed.groups.items():
            flags |= policy_flags(name, group.decision.choice.log_prob, group.decision.choice.value)
        return None, feed, Faults.of((flags, jnp.zeros(feed.world.done.shape, jnp.int32)))

    def specs(self, feed: Feed) -> Specs:
        assert isinstance(feed, Trajectory)
        return feed.specs()

    @cached_property
    def _events(self) -> EventLog:
        return EventLog(self.length, self.keeps_next_obs)

    @property
    def _process_entropy(self) -> list[int]:
        """Extra entropy that gives each process different seeds."""
        return [cluster.process_index()] if self.layout.size > 1 and not cluster.is_leader() else []

    def _set_lessons(self, conditions: Conditions) -> None:
        if conditions.lessons is not None:
            self.worlds.set_lessons(conditions.lessons.tolist())

    def _resize_if_grown(self, players_for: PlayersFor, key: jax.Array) -> None:
        if self.worlds.spec is not self._spec:
            self._matchups = transplant(self._matchups, self._set_up(players_for, key))

    def _set_up(self, players_for: PlayersFor, key: jax.Array) -> Matchup | None:
        """Gets the players, fits the buffers to the worlds, and draws the keys. Returns the matchups that it drew."""
        worlds = self.worlds
        self._players = players = players_for(worlds.spec)
        if worlds.spec is not self._spec:
            buffers = self._buffers if self._spec else {}
            self._spec, self._rows = worlds.spec, [slice(lane.start, lane.stop) for lane in worlds.lanes]
            self._steps = HostSteps(players, self.length, worlds.count)
            self._buffers = jax.device_put(pad_to(buffers, jax.eval_shape(self._steps.blank)))
            self._events.fit(worlds.exchange)
            self._lanes = [jax.tree.map(lambda array, rows=rows: array[rows], worlds.exchange) for rows in self._rows]
        keys, matchups = self._steps.draw(key, players.opponents, self._cases)
        self._constants = jax.device_put((players.weights, players.opponents, keys))
        return jax.tree.map(np.array, matchups)

    def _start_tick(self, time: int, lane: int) -> None:
        rows, exchange = self._rows[lane], self._lanes[lane]
        position = np.array([time, rows.start], np.int32)
        matchup = self._matchups and jax.tree.map(lambda array: array[time, rows], self._matchups)
        self._buffers, actions = self._steps.act(self._buffers, self._constants, exchange.tick.views, matchup, position)
        self._events.add_views(time, rows)
        for name, parts in actions.items():
            for target, part in zip(jax.tree.leaves(exchange.actions[name]), parts, strict=True):
                target[:] = part
                if target.dtype == np.float32 and np.isnan(target).any():
                    raise diverged(name)  # before the environment fails on it, and is blamed
        self._players.raise_failures()
        self.worlds.send(lane)
        if self.worlds.is_replaying:
            taken = jax.tree.map(np.array, exchange.actions)  # JAX may read them after the next tick has written
            self._buffers = self._steps.replace_actions(self._buffers, taken, position)

    def _finish_tick(self, time: int, lane: int, lost: list[int]) -> None:
        rows, tick = self._rows[lane], self._lanes[lane].tick
        self._events.add_outcomes(time, rows, lost)
        sides = np.asarray(self._matchups.side[time]) if self._matchups else None
        self.worlds.infos.file(time, self.worlds.lanes[lane], sides)
        if any(outcome.truncated.any() for outcome in tick.outcomes.values()):
            queries, keeps_memory = {}, {}
            for name, outcome in tick.outcomes.items():
                before = self._events.presence(name, time, rows)
                queries[name] = ValueQuery(tick.final_obs[name], outcome.truncated, before.team)
                survives = before.alive & ~outcome.ended & tick.views[name].presence.alive
                keeps_memory[name] = outcome.truncated | survives
            values = self._steps.values(self._buffers, self._players.weights, queries, keeps_memory, rows.start)
            self._events.add_final_values(time, rows, values)
        if lost:
            latest = jax.device_get({name: buffers.latest_value for name, buffers in self._buffers.items()})
            self._events.truncate_lost(time, lost, latest)
        if self._matchups:
            continues = ~tick.world.done
            continues[np.array(lost, int) - rows.start] = False
            for array in jax.tree.leaves(self._matchups):
                np.copyto(array[time + 1, rows], array[time, rows], where=continues)

    def _trajectory(self) -> Trajectory:
        next_values = []
        for rows, exchange in zip(self._rows, self._lanes, strict=True):
            views = exchange.tick.views
            queries = ValueQuery.of_acting(views)
            keeps_memory = {name: view.presence.alive & ~view.presence.born for name, view in views.items()}
            next_values.append(
                self._steps.values(self._buffers, self._players.weights, queries, keeps_memory, rows.start)
            )
        matchups = jax.tree.map(lambda array: array[:-1], self._matchups)
        recorded, world, exact_rewards = self._events.take()
        views = self.worlds.exchange.tick.views
        groups = {
            name: GroupTrajectory(
                **fields,
                decision=self._buffers[name].decisions,
                stride=self._players.strides.get(name, 1),
                trained=self._players.trained(name, fields["presence"], matchups),
                next_presence=jax.tree.map(copy_as_32_bits, views[name].presence),
                next_obs=jax.tree.map(np.array, views[name].obs) if self.keeps_next_obs else None,
                next_value=jax.device_put(np.concatenate([values[name] for values in next_values])),
            )
            for name, fields in recorded.items()
        }
        return Trajectory(groups, world, matchups, self.worlds.spec.rule, exact_rewards)
