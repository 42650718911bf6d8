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
_Movers = Collection[tuple[Agent, Place]]


class LifeInfos:
    """One world's. `summed` is shared by the worlds of a process, and holds the names that are reported as sums."""

    def __init__(self, summed: dict[str, None], config: Config, takes_turns: bool) -> None:
        self._summed, self._limits, self._takes_turns = summed, tuple(config.limits), takes_turns
        self._keeps_texts, self._keeps_steps = config.is_only_played, config.keeps_steps
        self._turns: dict[Agent, tuple[Entries, Entries]] = {}  # the latest entries, and those since its last turn
        self._sums: dict[Agent, dict[str, float]] = defaultdict(dict)
        self._steps: dict[Agent, list[Entries]] = defaultdict(list)

    def clear(self) -> None:
        for by_agent in (self._sums, self._steps, self._turns):
            by_agent.clear()

    def add(self, report: TickReport, living: Mapping[Agent, Place], movers: _Movers, is_last: bool) -> None:
        """The episode's own info counts for every agent that lacks its keys. `is_last` says that the episode ends."""
        for agent, _ in movers if self._keeps_steps else ():
            self._steps[agent].append({})
        common, infos = entries_in(report.episode_info) if report.episode_info else {}, report.infos
        for agent in living if common or self._takes_turns else [agent for agent in infos if infos[agent]]:
            entries = common | entries_in(infos.get(agent))
            if self._takes_turns:
                entries = self._on_turn(agent, entries, agent in report.waiting and not is_last)
            if entries and agent in living:
                goes_on = not (report.done or agent in report.died or agent in report.truncated)
                self._add(agent, living[agent], entries, goes_on)

    def _on_turn(self, agent: Agent, entries: Entries, is_waiting: bool) -> Entries:
        """A game may leave an info as it is from one turn to the next, so an agent's counts once, on its turn.

        A game may also clear it sooner. So a value that has appeared since the last turn stands in for a missing one.
        """
        before, missed = self._turns.get(agent, ({}, {}))
        if is_waiting:
            self._turns[agent] = (
                entries,
                missed | {key: new for key, new in entries.items() if new and new != before.get(key)},
            )
            return {}
        self._turns[agent] = entries, {}
        return entries | {key: value for key, value in missed.items() if not entries.get(key)}

    def last(self, agent: Agent, report: TickReport, blank: LastInfo) -> LastInfo:
        """Completes `blank`, and forgets the life."""
        entries, sums = entries_in(report.infos.get(agent)), self._sums.pop(agent, {})
        steps, _ = self._steps.pop(agent, []), self._turns.pop(agent, None)
        info = blank._replace(
            numbers=finite_numbers(entries), sums={name: sums[name] for name in sums if name in self._summed}
        )
        if not self._keeps_texts:
            return info._replace(agent="")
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
            steps[-1] |= {name: entry for name, entry in entries.items() if entry not in (math.inf, -math.inf)}
