"""A few ticks of random play, which show what a scene holds. The user declares none of it."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxrl.config.load import for_behaviours
from jaxrl.config.mlagents.padding import padded_fill
from jaxrl.config.schema import Config
from jaxrl.envs.unity.behaviour import Behaviour
from jaxrl.envs.unity.fleet import Fleet
from jaxrl.envs.unity.parties import Roster
from jaxrl.envs.unity.scene import Rows, Scene
from jaxrl.errors import ContractError

_TICKS = 64
_BUSY_TICKS, _BUSY_DECISIONS = 12, 300  # a crowded scene shows itself sooner
_FEWEST_TICKS, _ENOUGH_LIVES = 8, 30  # and so does one of short lives
_MOST_TICKS = 2000  # to wait for a first decision, or for self-play's second team


class Played(NamedTuple):
    heard: dict[Scene, Rows]
    actions: dict[Scene, list[Any]]  # one for each row that was not terminal


@dataclass
class Probe:
    behaviours: dict[str, Behaviour] = field(default_factory=dict)  # one for each group
    teams: set[int] = field(default_factory=set)  # Unity's ids
    slots: Counter[str] = field(default_factory=Counter)  # the most of each group in one party
    decisions: Counter[tuple[str, int]] = field(default_factory=Counter)  # by group and team
    ages: Counter[tuple[Scene, str, int]] = field(default_factory=Counter)  # the decisions of each living agent
    lengths: list[int] = field(default_factory=list)  # and of each life that has ended
    parties: int = 0
    ticks: int = 0
    played: deque[Played] = field(default_factory=lambda: deque(maxlen=_TICKS))  # the latest ticks
    unanswered: dict[Scene, Rows] = field(default_factory=dict)  # the last message

    def admit(self, behaviour: Behaviour) -> int:
        self.behaviours.setdefault(behaviour.name, behaviour)
        self.teams.add(behaviour.team)
        return behaviour.team

    def decisions_a_tick(self, share_of_others: float) -> float:
        """Of the busiest group and team, with that share of the group's on the other teams."""
        totals: Counter[str] = Counter()
        for (name, _), count in self.decisions.items():
            totals[name] += count
        counts = (own + share_of_others * (totals[name] - own) for (name, _), own in self.decisions.items())
        return max(counts) / self.ticks

    def is_symmetric(self) -> bool:
        return len(self.decisions) == len(self.behaviours) * len(self.teams)

    def follow_lives(self, scene: Scene, rows: Rows) -> None:
        for behaviour, row in rows:
            key = (scene, behaviour.full_name, row.id)
            if not row.done:
                self.ages[key] += 1
            elif key in self.ages:
                self.lengths.append(self.ages.pop(key))

    def fill(self, padded_to: int) -> float:
        """The share of real decisions, were each life padded to a multiple of `padded_to`."""
        return padded_fill(self.lengths, list(self.ages.values()), padded_to)

    def is_enough(self) -> bool:
        has_turned_over = max(self.ages.values(), default=0) < self.ticks  # no life is left from the start
        if has_turned_over and self.ticks >= _FEWEST_TICKS and len(self.lengths) >= _ENOUGH_LIVES:
            return True
        return self.ticks >= (_BUSY_TICKS if self.decisions.total() >= _BUSY_DECISIONS else _TICKS)


def probe(fleet: Fleet, config: Config) -> Probe:
    """Worlds that are only played need no sizes, so there it ends with the first decision, and cuts into no life."""
    found, rng = Probe(), np.random.default_rng(config.seed)
    roster, heard = Roster(found.admit), fleet.gather(everyone=True)
    while True:
        asked = {scene: roster.read(scene, rows) for scene, rows in heard.items()}
        for index in roster.take_reports():
            roster.parties[index].reset(None)
            found.slots |= Counter(member.behaviour.name for member in roster.parties[index].members)
        found.decisions.update(
            (behaviour.name, behaviour.team) for requests in asked.values() for behaviour, _, _ in requests
        )
        for scene, rows in heard.items():
            found.follow_lives(scene, rows)
        found.ticks, found.parties, found.unanswered = found.ticks + 1, len(roster.parties), heard
        is_enough = found.teams and (found.is_enough() or config.is_only_played)
        if is_enough and (len(found.teams) > 1 or not for_behaviours(config, found.behaviours).self_play.enabled):
            return found
        if found.ticks >= _MOST_TICKS:
            raise ContractError(
                f"Self-play needs two teams, and all agents in {_MOST_TICKS:,} steps were on one. Give the opponents "
                "another Team Id in their Behavior Parameters."
                if found.teams
                else f"The scene connected, but never asked for a decision in {_MOST_TICKS:,} steps."
            )
        actions = {scene: [behaviour.any_action(row, rng) for behaviour, row, _ in asked[scene]] for scene in asked}
        for scene, requests in asked.items():
            scene.act(zip((behaviour for behaviour, _, _ in requests), actions[scene], strict=True))
        found.played.append(Played(heard, actions))
        heard = fleet.gather()
