"""The numbers in an environment's `info`, under the names that they are logged by.

Those of Python environments stay on the host, so a name that first appears late causes no recompilation.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

MAX_NAMES = 64
SUM = "_sum"  # after the name of a number that is summed over a life
TOO_MANY = f"The infos hold numbers under more than {MAX_NAMES} names. Only the first {MAX_NAMES} are logged."
_MAX_DEPTH, _MAX_TEXT = 8, 1000
_RENAMED = {"is_success": "success_rate"}
# These are messages to a trainer, and say nothing of how well the agents did.
_PROTOCOL = {"action_mask", "team_result", "discount", "terminated", "truncated", "TimeLimit.truncated"}
_PROTOCOL |= {"final_obs", "final_observation", "terminal_observation", "returned_episode", "returned_episode_valid"}
_PROTOCOL |= {"final_info", "env_id"}
_NUMBERS = (float, int, np.floating, np.integer, np.bool_)


def named_leaves(info: object, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, object]]:
    """The entries of `info`. Nested ones are named `outer/inner`."""
    for key, value in info.items() if isinstance(info, Mapping) and depth < _MAX_DEPTH else ():
        if isinstance(value, Mapping):
            yield from named_leaves(value, f"{prefix}{key}/", depth + 1)
        elif key not in _PROTOCOL:
            yield f"{prefix}{_RENAMED.get(key, key)}", value


class LastInfo(NamedTuple):
    """The numbers in the last info of a life or, if `group` is empty, of an episode."""

    numbers: dict[str, float]
    world: int
    group: str = ""
    slot: int = 0
    team: int = 0
    agent: str = ""  # in an evaluation
    is_cut: bool = False
    time: int = 0  # in the rollout
    sums: Mapping[str, float] = {}  # over the life, of each name that its process has seen before a life's last step
    steps: Sequence[Mapping[str, float | str]] = ()  # in an evaluation: the entries that followed each decision
    texts: Mapping[str, str] = {}  # in an evaluation: of the last info


def entries_in(info: object, prefix: str = "", depth: int = 0) -> dict[str, float | str]:
    """The numbers and the text in `info`, named as by `named_leaves`. NaN becomes infinity.

    This runs for every agent and tick.
    """
    entries: dict[str, float | str] = {}
    if depth == _MAX_DEPTH or not isinstance(info, (dict, Mapping)):
        return entries
    for key, value in info.items():
        if key in _PROTOCOL:
            continue
        name = f"{prefix}{_RENAMED.get(key, key)}"
        if (is_scalar := isinstance(value, _NUMBERS)) or _is_number(value):
            number = float(value if is_scalar else np.asarray(value).item())
            entries[name] = number if number == number else math.inf
        elif isinstance(value, str):
            entries[name] = str(value)[:_MAX_TEXT]
        elif isinstance(value, Mapping):
            entries.update(entries_in(value, f"{name}/", depth + 1))
    return entries


def numbers_in(info: object) -> dict[str, float]:
    return finite_numbers(entries_in(info))


def finite_numbers(entries: Mapping[str, float | str]) -> dict[str, float]:
    return {name: entry for name, entry in entries.items() if isinstance(entry, float) and math.isfinite(entry)}


def columns_of(rows: Sequence[Mapping[str, float | str] | None]) -> dict[str, np.ndarray]:
    """From each world's entries: each name's number in every world, or NaN where a world has none."""
    columns: dict[str, np.ndarray] = defaultdict(lambda: np.full(len(rows), np.nan))
    for index, entries in enumerate(rows):
        for name, entry in entries.items() if entries else ():
            if type(entry) is float:
                columns[name][index] = entry
    return dict(columns)


def columns_in(info: Any, worlds: int, prefix: str = "") -> dict[str, np.ndarray]:
    """`columns_of` for a vectorised environment's info, which says under `_KEY` which worlds have a key."""
    if not isinstance(info, Mapping):
        return {prefix + name: column for name, column in columns_of(list(map(entries_in, info))).items()}
    columns = {}
    for key, value in info.items():
        if key in _PROTOCOL or str(key).startswith("_"):
            continue
        name, found = f"{prefix}{_RENAMED.get(key, key)}", {}
        if isinstance(value, Mapping):
            found = columns_in(value, worlds, f"{name}/")
        elif isinstance(value, (list, tuple)) or getattr(value, "dtype", None) == np.dtype(object):
            found = columns_in([{key: one} for one in value], worlds, prefix) if len(value) == worlds else {}
        elif getattr(value, "size", 0) == worlds and value.ndim and value.dtype.kind in "biuf":
            numbers = np.asarray(value, float).ravel()
            found = {name: np.where(np.isnan(numbers), np.inf, numbers)}
        columns.update({name: np.where(info.get(f"_{key}", True), column, np.nan) for name, column in found.items()})
    return columns


def with_sums(infos: Sequence[LastInfo]) -> list[LastInfo]:
    """Each life gets `NAME_sum` if any has that sum. One that lacks it has had the name at most on its last step."""
    names = dict.fromkeys(name for info in infos for name in info.sums)

    def completed(info: LastInfo) -> LastInfo:
        sums = {name + SUM: info.sums.get(name, info.numbers.get(name, 0.0)) for name in names}
        return info._replace(numbers={**info.numbers, **sums, **info.numbers})

    return [completed(info) if info.group and names else info for info in infos]


def by_name(infos: Iterable[LastInfo], named_groups: Iterable[str]) -> dict[str, list[float]]:
    """Collect the values of each name.

    Each of `named_groups` also gets `GROUP/NAME`. A life's numbers also appear as `ended_NAME` or `cut_NAME`.
    """
    pooled, by_ending = defaultdict(list), defaultdict(list)
    prefixes = {group: ["", f"{group}/"] for group in named_groups}
    for info in infos:
        for prefix in prefixes.get(info.group, [""]):
            for name, number in info.numbers.items():
                pooled[prefix + name].append(number)
                if info.group:
                    outer, slash, inner = (prefix + name).rpartition("/")
                    by_ending[f"{outer}{slash}{'cut' if info.is_cut else 'ended'}_{inner}"].append(number)
    return {**pooled, **by_ending, **pooled}  # the world's names come first, and win a clash


class InfoLog:
    """Slot tables report in any order and without the time, so the collector calls `file` after each tick."""

    def __init__(self, warn: Callable[[str], None], limited: Collection[str] = ()) -> None:
        """The `limited` names are logged however many others there are."""
        self.names: list[str] = []
        self.of_rollout: list[LastInfo] = []
        self._pending: list[LastInfo] = []
        self._blank: Counter[tuple[Any, ...]] = Counter()  # lives with nothing to report, which count as 0 in a sum
        self._warn, self._limited = warn, limited

    def note(self, info: LastInfo) -> None:
        if info.numbers or info.sums or info.agent:
            self._pending.append(info)
        else:
            self._blank[info[1:7]] += 1

    def file(self, time: int, worlds: range, sides: np.ndarray | None) -> None:
        """Under self-play, only the lives on each world's side count, as in all other metrics."""
        for fields in [fields for fields in self._blank if fields[0] in worlds]:
            self._pending += [LastInfo({}, *fields)] * self._blank.pop(fields)
        if not self._pending:
            return
        due = sorted((info for info in self._pending if info.world in worlds), key=lambda info: info[1:4])
        self._pending = [info for info in self._pending if info.world not in worlds]
        for info in due:
            if sides is None or not info.group or info.team == sides[info.world]:
                numbers = {name: number for name, number in info.numbers.items() if self._admit(name)}
                sums = {name: total for name, total in info.sums.items() if self._admit(name)}
                self.of_rollout.append(info._replace(numbers=numbers, sums=sums, time=time))

    def _admit(self, name: str) -> bool:
        if name not in self.names:
            if len(self.names) >= MAX_NAMES and name not in self._limited:
                self._warn(TOO_MANY)
                return False
            self.names.append(name)
        return True


def _is_number(value: Any) -> bool:
    kind = getattr(getattr(value, "dtype", None), "kind", "O")
    return isinstance(value, Real) or (kind in "biuf" and value.size == 1)
