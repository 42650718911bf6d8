"""The host collector: the same `Trajectory` as the device collector's, from worlds that step in Python.

What is large (observations, memories) is written into a buffer on the device by the compiled policy call.
What the worlds report is small, and is gathered in NumPy until the rollout ends.
"""

from collections.abc import Callable

import jax
import numpy as np

from jaxrl.envs.host.worlds import HostWorlds
from jaxrl.rollout.host_record import Record
from jaxrl.rollout.host_steps import HostSteps, Stored
from jaxrl.rollout.players import Players, Question
from jaxrl.rollout.rivals import Matchup
from jaxrl.rollout.trajectory import GroupTrajectory, Trajectory
from jaxrl.slots.faults import diverged
from jaxrl.slots.growth import grown, transplant
from jaxrl.slots.spec import WorldSpec


class HostCollector:
    """A trajectory is valid until the next `collect`, which writes over its buffers."""

    def __init__(self, worlds: HostWorlds, length: int, with_cluster: bool = False) -> None:
        self._worlds, self._length, self._with_cluster = worlds, length, with_cluster
        self._spec: WorldSpec | None = None
        self._stored: dict[str, Stored] = {}
        self._record = Record(length)
        self._matchups: Matchup | None = None  # [1 + time, world]; those still to come are only candidates

    def collect(self, players_for: Callable[[WorldSpec], Players], key: jax.Array) -> Trajectory:
        """Play one rollout. `players_for` is asked at its start, and again if the worlds grow during it."""
        self._follow_on(self._adopt(players_for, key))
        for time in range(self._length + 1):
            for lane in range(len(self._rows)):
                if time > 0:
                    lost = self._worlds.receive(lane)
                    self._follow_growth(players_for, key)
                    self._finish_tick(time - 1, lane, lost)
                if time < self._length:
                    self._start_tick(time, lane)
        if self._with_cluster:
            self._worlds.grow_with_cluster()
            self._follow_growth(players_for, key)
        return self._trajectory()

    def _follow_growth(self, players_for: Callable[[WorldSpec], Players], key: jax.Array) -> None:
        if self._worlds.spec is not self._spec:
            self._matchups = transplant(self._matchups, self._adopt(players_for, key))

    def _adopt(self, players_for: Callable[[WorldSpec], Players], key: jax.Array) -> Matchup | None:
        worlds = self._worlds
        self._players = players = players_for(worlds.spec)
        if worlds.spec is not self._spec:
            self._spec, self._rows = worlds.spec, [slice(lane.start, lane.stop) for lane in worlds.lanes]
            self._steps = HostSteps(players, self._length, worlds.count)
            self._stored = jax.device_put(grown(self._stored, jax.eval_shape(self._steps.blank)))
            self._record.fit(worlds.exchange)
            self._lanes = [jax.tree.map(lambda array, rows=rows: array[rows], worlds.exchange) for rows in self._rows]
        keys, matchups = self._steps.luck(key, players.rivals)
        self._held = jax.device_put((players.weights, players.rivals, keys))
        return jax.tree.map(np.array, matchups)

    def _follow_on(self, drawn: Matchup | None) -> None:
        """The episodes that are under way keep their matchups."""
        self._matchups = transplant(jax.tree.map(lambda array: array[-1:], self._matchups), drawn)

    def _start_tick(self, time: int, lane: int) -> None:
        rows, exchange = self._rows[lane], self._lanes[lane]
        place = np.array([time, rows.start], np.int32)
        matchup = self._matchups and jax.tree.map(lambda array: array[time, rows], self._matchups)
        self._stored, actions = self._steps.act(self._stored, self._held, exchange.tick.views, matchup, place)
        self._record.note_views(time, rows)
        for name, parts in actions.items():
            for target, part in zip(jax.tree.leaves(exchange.actions[name]), parts, strict=True):
                target[:] = part
                if target.dtype == np.float32 and np.isnan(target).any():
                    raise diverged(name)  # here, or the environment would get the blame
        self._worlds.send(lane)

    def _finish_tick(self, time: int, lane: int, lost: list[int]) -> None:
        rows, tick = self._rows[lane], self._lanes[lane].tick
        self._record.note_outcomes(time, rows)
        if any(outcome.truncated.any() for outcome in tick.outcomes.values()):
            asked, remembers = {}, {}
            for name, own in tick.outcomes.items():
                before = self._record.presence(name, time, rows)
                asked[name] = Question(tick.final_obs[name], own.truncated, before.team)
                remembers[name] = own.truncated | (before.alive & ~own.ended)
            values = self._steps.values(self._stored, self._players.weights, asked, remembers, rows.start)
            self._record.note_final_values(time, rows, values)
        if lost:
            latest = jax.device_get({name: stored.latest_value for name, stored in self._stored.items()})
            self._record.note_loss(time, lost, latest)
        if self._matchups:
            goes_on = ~tick.world.done
            goes_on[np.array(lost, int) - rows.start] = False
            for array in (self._matchups.side, self._matchups.opponent):
                np.copyto(array[time + 1, rows], array[time, rows], where=goes_on)

    def _trajectory(self) -> Trajectory:
        next_values = []
        for rows, exchange in zip(self._rows, self._lanes, strict=True):
            views = exchange.tick.views
            asked = {name: Question(view.obs, view.presence.acting, view.presence.team) for name, view in views.items()}
            remembers = {name: view.presence.alive & ~view.presence.born for name, view in views.items()}
            next_values.append(self._steps.values(self._stored, self._players.weights, asked, remembers, rows.start))
        matchups = jax.tree.map(lambda array: array[:-1], self._matchups)
        recorded, world = self._record.take()
        groups = {
            name: GroupTrajectory(
                **fields,
                decision=self._stored[name].decisions,
                trained=self._players.trained(name, fields["presence"], matchups),
                next_presence=jax.tree.map(np.array, self._worlds.exchange.tick.views[name].presence),
                next_value=jax.device_put(np.concatenate([values[name] for values in next_values])),
            )
            for name, fields in recorded.items()
        }
        return Trajectory(groups, world, matchups, self._worlds.spec.parties)
