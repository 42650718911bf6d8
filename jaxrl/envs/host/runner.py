"""Stepping some of the worlds, in the trainer's process or in a worker."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from jaxrl.config.schema import Config
from jaxrl.envs.adapters.world import TickReport, WorldBatch
from jaxrl.envs.host.exchange import Exchange
from jaxrl.envs.host.table import Host, SlotTable, where
from jaxrl.errors import ContractError, users_code
from jaxrl.slots.faults import BLOCKED
from jaxrl.slots.single import bounds_of, violations
from jaxrl.slots.spec import WorldSpec

_SEED_STRIDE = 0x9E3779B1
_OUTSIDE = "{field} has values outside the bounds of its Box. They are used as they are."


class Runner(ABC):
    """`shares` holds, for each lane, the numbers of the worlds that this runner steps. `batch` has them in order."""

    def __init__(self, batch: WorldBatch, shares: Sequence[range], config: Config, host: Host) -> None:
        self._batch, self._config, self._host = batch, config, host
        self.assign(shares)

    def assign(self, shares: Sequence[range]) -> None:
        """If `batch` grows at its end, call this again, and then `bind`."""
        self._shares = shares
        ends = np.cumsum([len(share) for share in shares]).tolist()
        self._local = [range(end - len(share), end) for share, end in zip(shares, ends, strict=True)]

    def bind(self, spec: WorldSpec, exchange: Exchange) -> None:
        self._spec, self._bounds = spec, {name: bounds_of(group) for name, group in spec.groups.items()}
        rows = [slice(share.start, share.stop) for share in self._shares]
        self._lanes = [jax.tree.map(lambda array, part=part: array[part], exchange) for part in rows]
        self._per_tick = []  # by lane, the arrays that are cleared on every tick
        for tick in (lane.tick for lane in self._lanes):
            views = tick.views.values()
            flags = [(v.unblocked, v.presence.acting, v.presence.born, v.presence.birth_reward) for v in views]
            self._per_tick.append(jax.tree.leaves((flags, tick.outcomes, tick.world)))

    def reset(self, lane: int, stream: Sequence[int], cases: Sequence[int] | None = None) -> None:
        """Start the lane's worlds. Each one's seed depends on `stream` and its number, not on the process that runs it.

        With `cases`, the seed depends on the world's test case instead, and the world plays only that episode.
        """
        for array in jax.tree.leaves(self._lanes[lane].tick):
            array.fill(0)
        numbers = [number if cases is None else cases[number] for number in self._shares[lane]]
        seeds = (int(np.random.SeedSequence([*stream, n]).generate_state(1)[0]) if n >= 0 else None for n in numbers)
        with users_code():
            self._start(lane, seeds, cases is not None)
        self._check(lane)

    @abstractmethod
    def set_lessons(self, lessons: Sequence[int]) -> None: ...

    @abstractmethod
    def step(self, lane: int) -> None: ...

    @abstractmethod
    def _start(self, lane: int, seeds: Iterable[int | None], are_cases: bool) -> None:
        """A world without a seed does not play."""

    @abstractmethod
    def _where(self, lane: int, group: str, row: int, slot: int) -> str:
        """The beginning of a message about the occupant of a slot."""

    def _clear(self, lane: int) -> None:
        for array in self._per_tick[lane]:
            array.fill(0)

    def _check(self, lane: int) -> None:
        """Check all of a lane's observations and masks at once, which is much faster than agent by agent."""
        for name, group in self._spec.groups.items():
            view = self._lanes[lane].tick.views[name]
            acting, mask = view.presence.acting, view.mask
            places = acting.nonzero()
            parts = {part: array[places] for part, array in view.obs.items() if array.dtype != np.uint8}
            for message, flags in violations(group, parts):
                raise ContractError(self._where(lane, name, *np.transpose(places)[flags.argmax()]) + message)
            for part, (low, high) in list(self._bounds[name].items()):
                if (outside := (parts[part] < low) | (parts[part] > high)).any():
                    place = np.transpose(places)[np.argwhere(outside)[0, 0]]
                    self._host.warn(_OUTSIDE.format(field=part), self._where(lane, name, *place))
                    del self._bounds[name][part]
            if not mask.all() and (blocked := group.actions.blocked_branches(mask, np) & acting[..., None]).any():
                if self._config.env.on_empty_mask != "allow":
                    row, slot, branch = np.argwhere(blocked)[0]
                    raise ContractError(self._where(lane, name, row, slot) + BLOCKED.format(index=branch))
                mask[:], view.unblocked[:] = group.actions.unblock(mask, blocked), blocked.any(-1)


class TableRunner(Runner):
    """Gives each world a slot table, which serves any kind of world."""

    tables: Sequence[SlotTable] = ()

    def assign(self, shares: Sequence[range]) -> None:
        super().assign(shares)
        numbered = list(zip(self._batch.worlds, (number for share in shares for number in share), strict=True))
        new = [SlotTable(world, n, self._config, self._host) for world, n in numbered[len(self.tables) :]]
        self.tables = [*self.tables, *new]

    def bind(self, spec: WorldSpec, exchange: Exchange) -> None:
        super().bind(spec, exchange)
        for table in self.tables:
            table.bind(spec, exchange)

    def set_lessons(self, lessons: Sequence[int]) -> None:
        with users_code():
            for table in self.tables:
                table.params.set_lessons(lessons)

    def step(self, lane: int) -> None:
        playing = [(index, table) for index in self._local[lane] if not (table := self.tables[index]).rest]
        # Test cases have to be independent, although their worlds share `random` and `np.random`.
        moves = [
            (index, table.actions(), table.case_seed and table.case_seed + _SEED_STRIDE * (table.ticks + 1))
            for index, table in playing
        ]
        with users_code():
            reports = self._batch.step(moves)
            self.record(lane, ((index, table.located(None, next, reports, ahead=1)) for index, table in playing))

    def record(self, lane: int, reports: Iterable[tuple[int, TickReport]]) -> None:
        """Write one tick from (table index, report) pairs. In a world without a report, all agents wait."""
        self._clear(lane)
        for table in [self.tables[index] for index in self._local[lane] if self.tables[index].rest]:
            table.rest_one_tick()
        for index, report in reports:
            self.tables[index].advance(report)
        self._check(lane)

    def _start(self, lane: int, seeds: Iterable[int | None], are_cases: bool) -> None:
        for index, seed in zip(self._local[lane], seeds, strict=True):
            table = self.tables[index]
            table.clear()
            if seed is not None:
                self._batch.seed_globals(seed)
                table.case_seed = seed if are_cases else None
                table.reset(seed >> 1)

    def _where(self, lane: int, group: str, row: int, slot: int) -> str:
        table = self.tables[self._local[lane][row]]
        return where(table.index, table.agent_in(group, slot), table.ticks)
