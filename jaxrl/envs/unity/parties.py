"""Sorting the agents of all scenes into parties, each of which is a world to the trainer.

A scene has no episodes: its areas begin and end theirs independently, and Unity does not say who is in which.
A party is a multi-agent group, or an agent that is in none. Its episode lasts until it has no member left.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeVar

from jaxrl.envs.adapters.world import TickReport, World
from jaxrl.envs.unity.behaviour import Behaviour
from jaxrl.envs.unity.scene import Rows
from jaxrl.envs.unity.wire import AgentInfo
from jaxrl.errors import ContractError
from jaxrl.slots.spec import Spaces

T = TypeVar("T")
# Each row that awaits an action, with its member, unless that has ended.
Requests = list[tuple[Behaviour, AgentInfo, "Member | None"]]


@dataclass(eq=False, slots=True)
class Member:
    """One life of an agent."""

    behaviour: Behaviour
    id: int
    group: int
    side: int
    party: "Party"
    paid: float  # the party's `paid` at this member's last row

    def __repr__(self) -> str:
        return f"{self.id} of '{self.behaviour.full_name}'"


class Party(World):
    """The roster writes its reports. When its episode ends, `reset` returns the next party's first report."""

    can_rest = False

    def __init__(self, index: int) -> None:
        super().__init__(None)
        self.index = index
        self.members: dict[Member, None] = {}  # the oldest first
        self.paid = 0.0  # all the group reward that has been passed on
        self.first_report = _empty_report()

    def reset(self, seed: int | None) -> TickReport:
        first_report, self.first_report = self.first_report, _empty_report()
        return first_report

    def spaces(self, agent: Any) -> Spaces:
        return agent.behaviour.spaces

    def group_of(self, agent: Any) -> str:
        return agent.behaviour.name

    def team_of(self, agent: Any) -> int:
        return agent.side


class Roster:
    """Assigns agents to parties, whose list only grows. `side_of` registers a behaviour, and returns its team."""

    def __init__(self, side_of: Callable[[Behaviour], int]) -> None:
        self.parties: list[Party] = []
        self._side_of = side_of
        self._free: list[int] = []
        self._members: dict[Hashable, dict[tuple[str, int], Member]] = defaultdict(dict)  # by scene
        self._groups: dict[tuple[Hashable, int], Party] = {}
        self._reports: dict[Party, Any] = defaultdict(_empty_report)  # of this tick

    def reserve(self, count: int) -> None:
        while len(self.parties) < count:
            heapq.heappush(self._free, len(self.parties))
            self.parties.append(Party(len(self.parties)))

    def read(self, scene: Hashable, rows: Rows) -> Requests:
        """An id's rows are taken in order, as one often ends a life and then begins the next."""
        living = self._members[scene]
        requests: Requests = []
        newcomers: dict[tuple[str, int], int] = {}  # their places in `requests`
        finals: dict[Party, list[tuple[Member, float]]] = defaultdict(list)
        for behaviour, row in rows:
            key, is_terminal = (behaviour.full_name, row.id), row.done
            if (member := living.get(key)) is not None:
                self._add_rewards(member, row)
                if not is_terminal and row.group == member.group:
                    self._reports[member.party].acting[member] = behaviour.observation(row), behaviour.mask(row)
                    requests.append((behaviour, row, member))
                    continue
                self._end(living.pop(key), row, is_cut=row.interrupted or not is_terminal)
                finals[member.party].append((member, row.reward + row.group_reward if is_terminal else math.nan))
            if is_terminal:
                newcomers.pop(key, None)
            else:
                newcomers[key] = len(requests)
                requests.append((behaviour, row, None))
        self._close(scene, {party: final for party, final in finals.items() if not party.members})
        for key, place in newcomers.items():
            behaviour, row, _ = requests[place]
            living[key] = self._join(scene, behaviour, row)
            requests[place] = behaviour, row, living[key]
        _sync_paid({member for _, _, member in requests if member and member.group})
        # An agent that ended later in the same message must still be sent an action.
        return [
            (behaviour, row, member if member and member in member.party.members else None)
            for behaviour, row, member in requests
        ]

    def drop(self, scene: Hashable) -> list[int]:
        """End all of a scene's lives, and return their parties."""
        members = self._members.pop(scene, {}).values()
        parties = {member.party: member.group for member in members}
        for party, group in parties.items():
            self._reports[party].died.extend(party.members)
            party.members.clear()
            self._release(scene, party, group)
        return [party.index for party in parties]

    def take_reports(self) -> dict[int, TickReport]:
        reports, self._reports = self._reports, defaultdict(_empty_report)
        for party, report in reports.items():
            report.waiting = () if report.done else party.members
        return {party.index: report for party, report in reports.items()}

    def _add_rewards(self, member: Member, row: AgentInfo) -> None:
        """Each member reports the group's reward since its last row, so only the oldest member's report is counted."""
        party, report = member.party, self._reports[member.party]
        report.rewards[member] = report.rewards.get(member, 0.0) + row.reward
        if not member.group:
            return
        if not math.isfinite(row.group_reward):
            raise ContractError(f"The group reward of agent {member} is NaN or infinite.")
        if member is next(iter(party.members)):
            unpaid = row.group_reward - (party.paid - member.paid)
            report.team_rewards[member.side] = report.team_rewards.get(member.side, 0.0) + unpaid
            party.paid += unpaid
        member.paid += row.group_reward

    def _end(self, member: Member, row: AgentInfo, is_cut: bool) -> None:
        report = self._reports[member.party]
        report.acting.pop(member, None)
        if is_cut:
            report.truncated[member] = member.behaviour.observation(row)
        else:
            report.died.append(member)
        del member.party.members[member]

    def _close(self, scene: Hashable, finals: dict[Party, list[tuple[Member, float]]]) -> None:
        sides: dict[int, dict[Member, float]] = defaultdict(dict)
        for party, endings in finals.items():
            member = endings[0][0]
            self._release(scene, party, member.group)
            if not math.isnan(final := fmean(reward for _, reward in endings)):
                sides[member.side][member] = final
        for member, result in match_results(list(sides.values())).items():
            self._reports[member.party].results[member] = result

    def _release(self, scene: Hashable, party: Party, group: int) -> None:
        self._reports[party].done, party.paid = True, 0.0
        self._groups.pop((scene, group), None)
        heapq.heappush(self._free, party.index)

    def _join(self, scene: Hashable, behaviour: Behaviour, row: AgentInfo) -> Member:
        party = self._groups.get((scene, row.group))
        if party is None:
            self.reserve(len(self.parties) + (not self._free))
            party = self.parties[heapq.heappop(self._free)]
            if row.group:
                self._groups[scene, row.group] = party
        member = Member(behaviour, row.id, row.group, self._side_of(behaviour), party, party.paid)
        party.members[member] = None
        report = party.first_report if self._reports[party].done else self._reports[party]
        report.acting[member] = behaviour.observation(row), behaviour.mask(row)
        if not math.isfinite(row.reward):
            raise ContractError(f"The reward of agent {member} is NaN or infinite.")
        report.birth_rewards[member] = row.reward
        return member


def _sync_paid(deciding: set[Member]) -> None:
    """A newcomer's share of the group's past reward is unknown until it decides together with the oldest member."""
    for member in deciding:
        if next(iter(member.party.members), None) in deciding:
            member.paid = member.party.paid


def match_results(sides: list[dict[T, float]]) -> dict[T, float]:
    """Win, draw or loss, from the final rewards of the parties that end in one message, by side.

    With only one side there are no results. Areas report in a fixed order, so if the sides have equally many parties,
    the n-th of each have met. Otherwise each party is compared with the mean of the other side.
    """
    results = {}
    for side in sides if len(sides) > 1 else []:
        others = [list(other.values()) for other in sides if other is not side]
        for place, (party, final) in enumerate(side.items()):
            best = max(other[place] if len(other) == len(side) else fmean(other) for other in others)
            results[party] = 0.5 if math.isclose(final, best, abs_tol=1e-6) else float(final > best)
    return results


def _empty_report() -> Any:
    return TickReport(died=[])
