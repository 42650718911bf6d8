"""The infos of the living: their sums over each life, the costs that limits name, and each decision's entries."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

from jaxrl.config.schema import Config
from jaxrl.envs.adapters.world import LARGEST_REWARD, Agent, TickReport
from jaxrl.envs.host.exchange import Place
from jaxrl.envs.infos import MAX_NAMES, LastInfo, entries_in, finite_numbers
from jaxrl.errors import ContractError

BAD_COST = "info[{name!r}] has a limit, so it must be a finite number."
MAX_SUMMED = 16 * MAX_NAMES  # a world may make up new names for ever
Entries = dict[str, float | str]


class LifeInfos:
    """One world's. `summed` is shared by the worlds of a process, and holds the names that are reported as sums."""

    def __init__(self, summed: dict[str, None], config: Config, takes_turns: bool) -> None:
        self._summed, self._limits, self._takes_turns = summed, tuple(config.limits), takes_turns
        self._keeps_steps = config.is_only_played
        self._sums: dict[Agent, dict[str, float]] = defaultdict(dict)
        self._steps: dict[Agent, list[Entries]] = defaultdict(list)

    def clear(self) -> None:
        self._sums.clear()
        self._steps.clear()

    def add(self, report: TickReport, living: Mapping[Agent, Place], movers: Collection[tuple[Agent, Place]]) -> None:
        """Where agents take turns, an agent's info stays the same between its turns, so it counts only on those."""
        for agent, _ in movers if self._keeps_steps else ():
            self._steps[agent].append({})
        for agent, info in report.infos.items():
            if not info or (self._takes_turns and agent in report.waiting):
                continue
            if (entries := entries_in(info)) and agent in living:
                goes_on = not (report.done or agent in report.died or agent in report.truncated)
                self._add(agent, living[agent], entries, goes_on)

    def last(self, agent: Agent, report: TickReport, blank: LastInfo) -> LastInfo:
        """Completes `blank`, and forgets the life."""
        entries, sums, steps = (
            entries_in(report.infos.get(agent)),
            self._sums.pop(agent, {}),
            self._steps.pop(agent, []),
        )
        info = blank._replace(
            numbers=finite_numbers(entries), sums={name: sums[name] for name in sums if name in self._summed}
        )
        if not self._keeps_steps:
            return info
        texts = {name: entry for name, entry in entries.items() if isinstance(entry, str)}
        return info._replace(texts=texts, steps=steps if any(steps) else ())

    def _add(self, agent: Agent, place: Place, entries: Entries, goes_on: bool) -> None:
        sums = self._sums[agent]
        for name, entry in entries.items():
            if type(entry) is float and math.isfinite(entry) and (name in sums or len(sums) < MAX_SUMMED):
                sums[name] = sums.get(name, 0.0) + entry
                if goes_on and name not in self._summed and len(self._summed) < MAX_SUMMED:
                    self._summed[name] = None
        for name in self._limits:
            if (cost := entries.get(name)) is not None:
                if isinstance(cost, str) or not abs(cost) <= LARGEST_REWARD:
                    raise ContractError(f"for agent {agent!r}, " + BAD_COST.format(name=name))
                place.slots.outcome.costs[name][place.slot], self._summed[name] = cost, None
        if self._keeps_steps and (steps := self._steps.get(agent)):
            steps[-1] |= entries
