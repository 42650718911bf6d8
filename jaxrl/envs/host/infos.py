"""Statistics from Python environments. They stay on the host, so a name that comes late compiles nothing."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from jaxrl.envs.stats import MOST_NAMES, TOO_MANY, named_leaves


class LastInfo(NamedTuple):
    """The numbers with which a life ended or, with no `group`, an episode."""

    numbers: dict[str, float]
    world: int
    group: str = ""
    slot: int = 0
    team: int = 0
    agent: str = ""
    is_cut: bool = False
    time: int = 0  # in the rollout


def numbers_in(info: Any) -> dict[str, float]:
    """Text, arrays and whatever is not finite are skipped."""
    numbers = {name: float(np.asarray(value).item()) for name, value in named_leaves(info) if _is_number(value)}
    return {name: number for name, number in numbers.items() if math.isfinite(number)}


def by_name(infos: Iterable[LastInfo], named_groups: Iterable[str]) -> dict[str, list[float]]:
    """Each of `named_groups` also has its own, as `GROUP/NAME`. A life's are also `ended_NAME` or `cut_NAME`."""
    pooled, apart = defaultdict(list), defaultdict(list)
    prefixes = {group: ["", f"{group}/"] for group in named_groups}
    for info in infos:
        for prefix in prefixes.get(info.group, [""]):
            for name, number in info.numbers.items():
                pooled[prefix + name].append(number)
                if info.group:
                    outer, slash, inner = (prefix + name).rpartition("/")
                    apart[f"{outer}{slash}{'cut' if info.is_cut else 'ended'}_{inner}"].append(number)
    return {**pooled, **apart, **pooled}  # the world's own names come first, and win


class InfoLog:
    """Tables report in any order and know no time, so the collector files what has come after each tick."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.names: list[str] = []
        self.of_rollout: list[LastInfo] = []
        self._unfiled: list[LastInfo] = []
        self._warn = warn

    def note(self, info: LastInfo) -> None:
        self._unfiled.append(info)

    def file(self, time: int, worlds: range, sides: np.ndarray | None) -> None:
        """Under self-play, only the lives on each world's side count, as in all other metrics."""
        if not self._unfiled:
            return
        due = sorted((info for info in self._unfiled if info.world in worlds), key=lambda info: info[1:])
        self._unfiled = [info for info in self._unfiled if info.world not in worlds]
        for info in due:
            if sides is None or not info.group or info.team == sides[info.world]:
                numbers = {name: number for name, number in info.numbers.items() if self._admit(name)}
                self.of_rollout.append(info._replace(numbers=numbers, time=time))

    def _admit(self, name: str) -> bool:
        if name not in self.names:
            if len(self.names) == MOST_NAMES:
                self._warn(TOO_MANY)
                return False
            self.names.append(name)
        return True


def _is_number(value: Any) -> bool:
    kind = getattr(getattr(value, "dtype", None), "kind", "O")
    return isinstance(value, Real) or (kind in "biuf" and value.size == 1)
