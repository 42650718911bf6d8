"""The host collector: the same `Trajectory` as the device collector's, from worlds that step in Python.

What is large (observations, memories) is written into a buffer on the device by the compiled policy call.
What the worlds report is small, and is gathered in NumPy until the rollout ends.
"""

from collections.abc import Sequence
from functools import cached_property, reduce

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.arrays.resizing import grown, transplant
from jaxrl.envs.host.worlds import HostWorlds
from jaxrl.rollout.collector import PLAIN, Collector, Conditions, Feed, PlayersFor, PlayState
from jaxrl.rollout.host_record import Record
from jaxrl.rollout.host_steps import HostSteps, Stored
from jaxrl.rollout.players import Players, Question
from jaxrl.rollout.trajectory import GroupTrajectory, Trajectory
from jaxrl.runtime import cluster
from jaxrl.runtime.sharding import Specs
from jaxrl.selfplay.opponents import Matchup
from jaxrl.slots.faults import Faults, Flags, diverged, policy_flags
from jaxrl.slots.spec import WorldSpec


class HostCollector(Collector):
    """A process acts on its first device. A trajectory is valid until the next `prepare` writes over its buffers."""

    worlds: HostWorlds
    is_compiled = False
    _spec: WorldSpec | None = None
    _stored: dict[str, Stored]
    _matchups: Matchup | None = None  # [1 + time, world]; those still to come are only candidates

    def keep_next_obs(self) -> None:
        super().keep_next_obs()
        self._record = Record(self.length, keeps_final_obs=True)
        self._record.fit(self.worlds.exchange)

    def open(self, stream: Sequence[int], conditions: Conditions) -> None:
        self._set_lessons(conditions)
        self._matchups = None
        if conditions.cases is None:
            self.worlds.start([*stream, *self._process])
        else:
            self.worlds.start_cases(stream, conditions.cases.tolist())

    def prepare(self, players_for: PlayersFor, key: jax.Array, conditions: Conditions = PLAIN) -> Trajectory:
        self._set_lessons(conditions)
        key, self._cases = reduce(jax.random.fold_in, self._process, key), conditions.cases
        self._follow_on(self._adopt(players_for, key))
        self.worlds.infos.of_rollout = []
        for time in range(self.length + 1):
            for lane in range(len(self._rows)):
                if time > 0:
                    lost = self.worlds.receive(lane)
                    self._follow_growth(players_for, key)
                    self._finish_tick(time - 1, lane, lost)
                if time < self.length:
                    self._start_tick(time, lane)
        if self.layout.size > 1:
            self.worlds.grow_with_cluster()
            self._follow_growth(players_for, key)
        return self._trajectory()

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
    def _record(self) -> Record:
        return Record(self.length, self.keeps_next_obs)

    @property
    def _process(self) -> list[int]:
        """It sets the seeds of each process apart."""
        return [cluster.process_index()] if self.layout.size > 1 and not cluster.is_leader() else []

    def _set_lessons(self, conditions: Conditions) -> None:
        if conditions.lessons is not None:
            self.worlds.set_lessons(conditions.lessons.tolist())

    def _follow_growth(self, players_for: PlayersFor, key: jax.Array) -> None:
        if self.worlds.spec is not self._spec:
            self._matchups = transplant(self._matchups, self._adopt(players_for, key))

    def _adopt(self, players_for: PlayersFor, key: jax.Array) -> Matchup | None:
        worlds = self.worlds
        self._players = players = players_for(worlds.spec)
        if worlds.spec is not self._spec:
            stored = self._stored if self._spec else {}
            self._spec, self._rows = worlds.spec, [slice(lane.start, lane.stop) for lane in worlds.lanes]
            self._steps = HostSteps(players, self.length, worlds.count)
            self._stored = jax.device_put(grown(stored, jax.eval_shape(self._steps.blank)))
            self._record.fit(worlds.exchange)
            self._lanes = [jax.tree.map(lambda array, rows=rows: array[rows], worlds.exchange) for rows in self._rows]
        keys, matchups = self._steps.draw(key, players.opponents, self._cases)
        self._held = jax.device_put((players.weights, players.opponents, keys))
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
        self._players.raise_failures()
        self.worlds.send(lane)
        if self.worlds.is_replaying:
            taken = jax.tree.map(np.array, exchange.actions)  # JAX may read them after the next tick has written
            self._stored = self._steps.overrule(self._stored, taken, place)

    def _finish_tick(self, time: int, lane: int, lost: list[int]) -> None:
        rows, tick = self._rows[lane], self._lanes[lane].tick
        self._record.note_outcomes(time, rows, lost)
        sides = np.asarray(self._matchups.side[time]) if self._matchups else None
        self.worlds.infos.file(time, self.worlds.lanes[lane], sides)
        if any(outcome.truncated.any() for outcome in tick.outcomes.values()):
            asked, remembers = {}, {}
            for name, outcome in tick.outcomes.items():
                before = self._record.presence(name, time, rows)
                asked[name] = Question(tick.final_obs[name], outcome.truncated, before.team)
                remembers[name] = outcome.truncated | (before.alive & ~outcome.ended)
            values = self._steps.values(self._stored, self._players.weights, asked, remembers, rows.start)
            self._record.note_final_values(time, rows, values)
        if lost:
            latest = jax.device_get({name: stored.latest_value for name, stored in self._stored.items()})
            self._record.note_loss(time, lost, latest)
        if self._matchups:
            goes_on = ~tick.world.done
            goes_on[np.array(lost, int) - rows.start] = False
            for array in jax.tree.leaves(self._matchups):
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
        views = self.worlds.exchange.tick.views
        groups = {
            name: GroupTrajectory(
                **fields,
                decision=self._stored[name].decisions,
                stride=self._players.strides.get(name, 1),
                trained=self._players.trained(name, fields["presence"], matchups),
                next_presence=jax.tree.map(np.array, views[name].presence),
                next_obs=jax.tree.map(np.array, views[name].obs) if self.keeps_next_obs else None,
                next_value=jax.device_put(np.concatenate([values[name] for values in next_values])),
            )
            for name, fields in recorded.items()
        }
        return Trajectory(groups, world, matchups, self.worlds.spec.rule)
