"""Worlds of one agent each, written into the exchange as whole arrays, with no Python for each agent."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxrl.config.schema import Config
from jaxrl.envs.adapters.gymnasium import AGENT, WorldFault
from jaxrl.envs.adapters.world import LARGEST_REWARD, ArrayReport, WorldBatch, read_reward
from jaxrl.envs.host.exchange import Exchange
from jaxrl.envs.host.extras import NO_DURATION, ParamsSender
from jaxrl.envs.host.layout import Need, spaces_by_group, usable_spaces
from jaxrl.envs.host.precision import PrecisionCheck
from jaxrl.envs.host.runner import Runner, TableRunner
from jaxrl.envs.host.sums import BAD_COST, MAX_SUMMED
from jaxrl.envs.host.table import Host, where
from jaxrl.envs.infos import LastInfo, finite_numbers
from jaxrl.envs.naming import group_of, team_of
from jaxrl.envs.worlds import rest_after
from jaxrl.errors import ContractError, suggest, users_code
from jaxrl.slots.faults import BAD_DURATION
from jaxrl.slots.plain import without_envelope
from jaxrl.slots.single import read_part, read_sequence, violations
from jaxrl.slots.spaces import split
from jaxrl.slots.spec import WorldSpec

Rows = np.ndarray  # of a lane's worlds, counted from its first


def runner_for(batch: WorldBatch, shares: Sequence[range], config: Config, host: Host) -> Runner:
    """Test cases, films and `state()` need each world by itself, and so a slot table."""
    needs_tables = config.is_only_played or any(group.world_state_size for group in host.spec.groups.values())
    has_arrays = batch.has_arrays and (batch.vector_size or not needs_tables)
    return (ArrayRunner if has_arrays else TableRunner)(batch, shares, config, host)


class ArrayRunner(Runner):
    """It writes what slot tables would. Each world's agent has slot 0 of one group."""

    def __init__(self, batch: WorldBatch, shares: Sequence[range], config: Config, host: Host) -> None:
        super().__init__(batch, shares, config, host)
        self._spaces, self._team = usable_spaces(batch.worlds[0], AGENT), team_of(AGENT, config)
        self._name = group_of(AGENT, self._spaces, spaces_by_group(host.spec.groups), config)
        self._params = [ParamsSender(world, config) for world in batch.worlds] if config.env.params else []
        self._precision = PrecisionCheck(host.warn, is_sampling=shares[0].start == 0)
        # By lane: the ticks of each world's episode, those of the one before, and those until the next begins.
        self._ticks, self._previous, self._rest = ([np.zeros(len(share), int) for share in shares] for _ in range(3))
        self._sums = [defaultdict[str, np.ndarray](partial(np.zeros, len(share))) for share in shares]
        self._steps = defaultdict[tuple[int, int], list[dict[str, float]]](list)  # by lane and row, in an evaluation
        self._has_masks = False
        # A life without numbers counts as 0 in a sum. A vectorised environment with no infos is spared the work.
        self._notes_lives = bool(not batch.vector_size or config.limits or config.is_only_played)

    def bind(self, spec: WorldSpec, exchange: Exchange) -> None:
        super().bind(spec, exchange)
        self._group, name = spec.groups[self._name], self._name
        parts = [
            (one.tick.views[name], one.tick.outcomes[name], one.tick.final_obs[name], one.actions[name])
            for one in self._lanes
        ]
        self._views, self._outcomes, self._finals, self._actions = zip(
            *jax.tree.map(lambda array: array[:, 0], parts), strict=True
        )

    def set_lessons(self, lessons: Sequence[int]) -> None:
        with users_code():
            for params in self._params:
                params.set_lessons(lessons)

    def step(self, lane: int) -> None:
        acted, rest = self._views[lane].presence.alive.copy(), self._rest[lane]
        rows = np.arange(len(acted)) if self._batch.vector_size else np.flatnonzero(acted)
        actions = self._group.actions.as_declared(self._actions[lane], rows)
        self._clear(lane)
        self._ticks[lane] += acted
        is_due = rest > 0
        rest -= is_due
        with users_code(), self._naming_world(lane):
            if len(rows):
                is_due |= self._record(lane, rows, acted, self._batch.step_arrays(self._indices(lane, rows), actions))
            if not self._batch.vector_size and (is_due := is_due & (rest == 0)).any():
                self._reset(lane, np.flatnonzero(is_due), None)
        presence = self._views[lane].presence
        presence.acting[:] = presence.alive
        self._check(lane)

    def _start(self, lane: int, seeds: Iterable[int | None], are_cases: bool) -> None:
        assert not are_cases
        self._sums[lane].clear()
        self._steps.clear()
        self._rest[lane][:], everyone = 0, np.arange(len(self._rest[lane]))
        for rows, seed in zip([everyone] if self._batch.vector_size else everyone[:, None], seeds, strict=False):
            assert seed is not None
            self._batch.seed_globals(seed)
            with self._naming_world(lane):
                self._reset(lane, rows, seed >> 1)
        self._views[lane].presence.acting[:] = True

    def _where(self, lane: int, group: str, row: int, slot: int) -> str:
        return where(self._shares[lane][row], AGENT, self._ticks[lane][row])

    def _indices(self, lane: int, rows: Rows) -> list[int]:
        return (rows + self._local[lane].start).tolist()

    def _reset(self, lane: int, rows: Rows, seed: int | None) -> None:
        self._ticks[lane][rows], indices = 0, self._indices(lane, rows)
        for index in indices if self._params else ():
            self._params[index].new_episode(seed)
        self._show(lane, rows, *self._batch.reset_arrays(indices, seed))
        self._begin_lives(lane, rows)

    def _begin_lives(self, lane: int, rows: Rows) -> None:
        presence = self._views[lane].presence
        presence.alive[rows] = presence.born[rows] = True
        presence.team[rows], self._ticks[lane][rows] = self._team, 0

    def _record(self, lane: int, rows: Rows, acted: np.ndarray, report: ArrayReport) -> np.ndarray:
        """Returns which episodes have ended."""

        def spread(values: np.ndarray, fill: float = 0) -> np.ndarray:
            """From a value for each of `rows` to one for each world of the lane."""
            if len(rows) == len(acted):
                return values
            full = np.full(len(acted), fill, values.dtype)
            full[rows] = values
            return full

        ready, died = spread(report.ready), acted & spread(report.terminated)
        flagged = acted & ~died & spread(report.truncated)
        vanished = acted & ~(died | flagged | ready)
        limit = self._config.env.max_episode_ticks or np.inf
        timed_out = acted & ~(died | flagged | vanished) & (self._ticks[lane] >= limit)
        is_unseen = report.final is not None or (report.shown is not None and ~spread(report.shown))
        cut, has_own_final = flagged | vanished | timed_out, vanished | (flagged & is_unseen)
        self._write_rewards(lane, np.where(acted, spread(self._read_rewards(lane, rows, report.reward)), 0))
        entries = report.entries
        self._notes_lives |= bool(entries)
        if entries and not acted.all():
            entries = {name: np.where(acted, spread(column, np.nan), np.nan) for name, column in entries.items()}
        self._lanes[lane].tick.world.duration[:] = self._durations(lane, acted, entries)
        self._copy_finals(lane, has_own_final)
        if report.final and report.final[0]:
            self._write_obs(lane, np.array(report.final[0]), report.final[1], are_final=True)
        self._show(lane, rows if report.shown is None else rows[report.shown], report.obs, report.mask)
        self._copy_finals(lane, cut & ~has_own_final)
        ended = died | cut
        self._add_infos(lane, acted, ~ended | timed_out, entries)
        if ended.any():
            self._end(lane, ended, cut, timed_out, entries)
        if self._batch.vector_size:
            self._begin_lives(lane, np.flatnonzero(ready & (ended | ~acted)))
        return ended

    def _write_rewards(self, lane: int, rewards: np.ndarray) -> None:
        if self._config.env.shared_reward:
            self._lanes[lane].tick.world.team_reward[:, self._team] = rewards
        else:
            self._outcomes[lane].reward[:] = rewards

    def _read_rewards(self, lane: int, rows: Rows, sent: Any) -> np.ndarray:
        with suppress(TypeError, ValueError):
            if (np.abs(rewards := np.asarray(sent, float).reshape(len(rows))) <= LARGEST_REWARD).all():
                return rewards
        return np.array(self._each(lane, rows, read_reward, sent))

    def _durations(self, lane: int, acted: np.ndarray, entries: Mapping[str, np.ndarray]) -> np.ndarray:
        if not (name := self._config.env.duration):
            return acted
        durations = np.where(acted, entries.get(name, np.nan), 0)
        for row in np.flatnonzero(~((durations >= 0) & (durations <= LARGEST_REWARD))):
            bad = BAD_DURATION.format(field=f"info[{name!r}] is {durations[row]}, and")
            message = NO_DURATION.format(name=name, advice=suggest(name, entries)) if np.isnan(durations[row]) else bad
            raise ContractError(where(self._shares[lane][row], None, self._ticks[lane][row]) + message)
        return durations

    def _end(
        self, lane: int, ended: np.ndarray, cut: np.ndarray, timed_out: np.ndarray, entries: Mapping[str, np.ndarray]
    ) -> None:
        outcome, world, presence = self._outcomes[lane], self._lanes[lane].tick.world, self._views[lane].presence
        outcome.ended[:] = outcome.counted[:] = world.done[:] = ended
        outcome.truncated[:], world.timed_out[:] = cut, timed_out
        world.team_done[:], world.team_cut[:] = ended[:, None], cut[:, None]
        rows = np.flatnonzero(ended)
        world.team_result[rows], presence.alive[rows], presence.team[rows] = np.nan, False, 0
        if cut.any():
            finals = {name: part[cut] for name, part in self._finals[lane].items()}
            for message, flags in violations(self._group, finals, "the final "):
                raise ContractError(self._where(lane, self._name, np.flatnonzero(cut)[flags.argmax()], 0) + message)
        self._note_lives(lane, rows, cut, entries)
        if self._config.ppo.stagger and not self._batch.vector_size:
            lengths, previous = self._ticks[lane][rows], self._previous[lane][rows]
            worlds = rows + self._shares[lane].start
            after = rest_after(lengths, previous, worlds, self._config.ppo.rollout_length, np)
            self._rest[lane][rows], self._previous[lane][rows] = after

    def _add_infos(self, lane: int, acted: np.ndarray, goes_on: np.ndarray, entries: Mapping[str, np.ndarray]) -> None:
        """As `LifeInfos.add` does for a slot table."""
        sums, summed, costs = self._sums[lane], self._host.summed, self._outcomes[lane].costs
        for name, column in entries.items():
            is_given = np.isfinite(column)
            if name in costs:
                for row in np.flatnonzero(np.abs(column) > LARGEST_REWARD).tolist():
                    raise ContractError(self._where(lane, self._name, row, 0) + BAD_COST.format(name=name))
                np.copyto(costs[name], column, where=is_given)
            if name not in summed and len(summed) < MAX_SUMMED and (is_given & (goes_on | (name in costs))).any():
                summed[name] = None
            if name in summed:
                np.add(sums[name], column, out=sums[name], where=is_given)
        for row in np.flatnonzero(acted).tolist() if self._config.keeps_steps else ():
            self._steps[lane, row].append(finite_numbers({name: float(entries[name][row]) for name in entries}))

    def _note_lives(self, lane: int, rows: Rows, cut: np.ndarray, entries: Mapping[str, np.ndarray]) -> None:
        sums, agent = self._sums[lane], AGENT if self._config.is_only_played else ""
        for row in rows.tolist() if self._notes_lives else ():
            numbers = finite_numbers({name: column.item(row) for name, column in entries.items()})
            life = LastInfo(numbers, self._shares[lane][row], self._name, 0, self._team, agent, cut.item(row))
            totals = {name: column.item(row) for name, column in sums.items()}
            self._host.note(life._replace(sums=totals, steps=self._steps.pop((lane, row), ())))
        for column in sums.values():
            column[rows] = 0

    def _copy_finals(self, lane: int, flags: np.ndarray) -> None:
        for name, last in self._views[lane].obs.items() if flags.any() else ():
            self._finals[lane][name][flags] = last[flags]

    def _show(self, lane: int, rows: Rows, obs: Any, mask: Any) -> None:
        if not len(rows):
            return
        sent = self._write_obs(lane, rows, obs)
        if self._precision.is_sampling and lane == rows[0] == 0:
            self._precision.add(self._group, {name: column[0] for name, column in sent.items()}, self._ticks[0][0])
        self._has_masks |= mask is not None
        if not isinstance(mask, list):
            with suppress(ContractError):
                allowed = self._group.actions.read_mask(mask, (len(rows),), np) if self._has_masks else True
                self._views[lane].mask[rows if self._has_masks else slice(None)] = allowed
                return
            mask = [jax.tree.map(lambda part, index=index: part[index], mask) for index in range(len(rows))]
        self._views[lane].mask[rows] = self._each(
            lane, rows, partial(self._group.actions.read_mask, batch=(), xp=np), mask
        )

    def _write_obs(self, lane: int, rows: Rows, obs: Any, are_final: bool = False) -> dict[str, Any]:
        """Returns the parts as they were sent, each with an entry for each of `rows`."""
        space = self._group.observation_space

        def parts_in(sent: object) -> dict[str, Any]:
            return split(space, without_envelope(space, sent), "obs")

        if isinstance(obs, list) or (self._batch.vector_size is None and "obs" not in self._group.actor_inputs):
            by_world = self._each(lane, rows, parts_in, obs)
            sent = {name: [parts[name] for parts in by_world] for name in by_world[0]}
        else:
            sent = parts_in([None] * len(rows) if obs is None else obs)
        for name, column in sent.items():
            values = self._read_column(lane, rows, name, column)  # first, since it may reallocate the arrays
            target = (self._finals[lane] if are_final else self._views[lane].obs)[name]
            target[slice(None) if len(rows) == len(target) else rows] = values
        return sent

    def _read_column(self, lane: int, rows: Rows, name: str, column: Any) -> Any:
        if (sequence := self._group.sequences.get(name)) is not None:
            lists = self._each(lane, rows, partial(read_sequence, name, space=sequence), column)
            if (longest := max(map(len, lists))) > self._group.max_entities:
                self._host.make_room(Need(AGENT, self._spaces, entities=longest))
            padded = np.zeros((len(rows), self._group.max_entities, lists[0].shape[1]), np.float32)
            for room, entities in zip(padded, lists, strict=True):
                room[: len(entities)] = entities
            return padded
        space = self._group.actor_inputs[name]
        with suppress(ContractError):
            return read_part(name, column, space, (len(rows),))
        return self._each(lane, rows, partial(read_part, name, space=space), column)

    def _each(self, lane: int, rows: Rows, read: Callable[[Any], Any], values: Any) -> list[Any]:
        """Reads world by world what cannot be read as one array, and names the world in a refusal."""
        if not hasattr(values, "__len__") or len(values) != len(rows):
            raise ContractError(f"There are {len(rows)} worlds, and no entry for each in {values!r:.60}.")
        results = []
        for row, value in zip(rows.tolist(), values, strict=True):
            try:
                results.append(read(value))
            except ContractError as error:
                raise ContractError(self._where(lane, self._name, row, 0) + str(error)) from None
        return results

    @contextmanager
    def _naming_world(self, lane: int) -> Iterator[None]:
        try:
            yield
        except WorldFault as fault:
            row = fault.index - self._local[lane].start
            raise ContractError(where(self._shares[lane][row], None, self._ticks[lane][row]) + str(fault)) from None
