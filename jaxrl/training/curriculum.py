"""Which lesson each of `env.params` is in. Lessons only ever go forward."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxrl.config.lessons import PROGRESS
from jaxrl.config.load import to_data
from jaxrl.config.schema import Config
from jaxrl.config.validate import error_at
from jaxrl.envs.infos import SUM
from jaxrl.errors import suggest
from jaxrl.rollout.summary import ENDINGS, LIFE_MEANS, Metrics, look_up
from jaxrl.storage.state_dict import from_meta, to_meta
from jaxrl.training.best import drawn_from, is_measure, is_stat

_COUNT = "/decisions"


@dataclass
class Window:
    """One metric over the latest lives or episodes of a lesson."""

    stale: int = 0  # how many began under the lesson before, and are still to be skipped
    updates: list[list[float]] = field(default_factory=list)  # each one's mean and count

    def add(self, mean: float | None, count: int, finished: int, size: int) -> float | None:
        """`mean` is over `count` of those that `finished`. Returns the window's mean, once it holds `size`."""
        if self.stale > 0:
            self.stale -= finished
        elif count and mean is not None:
            self.updates.append([mean, count])
        while sum(count for _, count in self.updates[1:]) >= size:
            del self.updates[0]
        seen = sum(count for _, count in self.updates)
        return sum(mean * count for mean, count in self.updates) / seen if seen >= size else None


class Curriculum:
    """`saved` is what `same_lessons` gave. With `has_infos`, the world's statistics are counted by life."""

    def __init__(self, config: Config, saved: Mapping[str, Any] | None = None, has_infos: bool = False) -> None:
        self._config, self._has_infos = config, has_infos
        self._lesson = dict.fromkeys(sorted(config.env.params), 0)
        self._windows: dict[str, dict[str, Window]] = {name: {} for name in self._lesson}
        for name, stored in (saved or {}).items():
            self._lesson[name] = stored["lesson"]
            self._windows[name] = {key: Window(**from_meta(window)) for key, window in stored["windows"].items()}

    @property
    def lessons(self) -> list[int]:
        """In name order, counted from 0."""
        return list(self._lesson.values())

    def metrics(self) -> Metrics:
        params = self._config.env.params
        return {f"lesson/{name}": index + 1 for name, index in self._lesson.items() if len(params[name]) > 1}

    def advance(self, metrics: Metrics, before: Metrics) -> list[str]:
        """Take in an update, and say which lessons begin. `before` holds the run's totals without that update."""
        messages = []
        for name, index in self._lesson.items():
            lessons = self._config.env.params[name]
            if index + 1 < len(lessons) and self._is_passed(name, metrics, before):
                self._lesson[name] += 1
                self._windows[name] = {key: Window(self._in_progress(key, metrics)) for key in lessons[index + 1].until}
                messages.append(f"{name} moves on to lesson {index + 2} of {len(lessons)}.")
        return messages

    def meta(self) -> dict[str, Any]:
        return {
            name: {"lesson": index, "windows": {key: to_meta(window) for key, window in self._windows[name].items()}}
            for name, index in self._lesson.items()
        }

    def _is_passed(self, name: str, metrics: Metrics, before: Metrics) -> bool:
        lesson = self._config.env.params[name][self._lesson[name]]
        values: Metrics = {PROGRESS: metrics["decisions"] / self._config.total_steps, "elo": metrics.get("elo")}
        values |= {key: metrics.get(key) for key in lesson.until if key.endswith(_COUNT)}
        for key in lesson.until.keys() - values.keys():
            count, finished = (_total(names, metrics) - _total(names, before) for names in self._counters(key))
            size = max(lesson.window, self._in_progress(key, metrics))  # the first few to end are the short ones
            window = self._windows[name].setdefault(key, Window())
            values[key] = window.add(look_up(metrics, key), count, finished, size)
        return all(values[key] is not None and values[key] >= goal for key, goal in lesson.until.items())

    def _in_progress(self, key: str, totals: Metrics) -> int:
        if (prefix := self._life_prefix(key)) is None:
            return self._config.env.num_envs
        return totals.get(f"{prefix}births", 0) - _total(self._counters(key)[1], totals)

    def _counters(self, key: str) -> tuple[list[str], list[str]]:
        """Of the lives or episodes that the mean is over, and of all that finish."""
        if (prefix := self._life_prefix(key)) is None:
            return ["episodes"], ["episodes"]
        ends = LIFE_MEANS.get(key.removeprefix(prefix), ENDINGS[""])
        return [prefix + end for end in ends], [prefix + end for end in ENDINGS[""]]

    def _life_prefix(self, key: str) -> str | None:
        """The group's prefix of a mean over lives, or None for a mean over episodes."""
        if (name := key.rpartition("/")[2]) in LIFE_MEANS and not is_stat(key):
            return key.removesuffix(name)
        return "" if (self._has_infos and is_stat(key)) or key.endswith(SUM) else None


def same_lessons(saved: Mapping[str, Any], before: Mapping[str, list[Metrics]], config: Config) -> dict[str, Any]:
    """`saved`, with each lesson at its position in the config's list. `before` has the earlier lists, as data.

    A parameter that was or has become a single value or sampler has no lesson to return to.
    """
    found = {}
    for name, lessons in config.env.params.items():
        if name not in saved or len(before[name]) == 1 or len(lessons) == 1:
            continue
        old, new, index = before[name], to_data(lessons), saved[name]["lesson"]
        places = [place for place, lesson in enumerate(new) if drawn_from(lesson) == drawn_from(old[index])]
        if list(map(drawn_from, old[: index + 1])) == list(map(drawn_from, new[: index + 1])):
            places = [index]
        elif len(places) > 1:
            places = [place for place in places if new[place] == old[index]] or places
        if len(places) != 1:
            message = (
                f"the run is in lesson {index + 1} of '{name}', {drawn_from(old[index])}, which the new list has "
                f"{'more than once' if places else 'no longer'}. Keep it in the list once. To move on from it at "
                "once, give it `until: {progress: 0}`; to begin the lessons again, start a new run with init_from."
            )
            raise error_at(config, ("env", "params", name), message)
        found[name] = saved[name] | {"lesson": places[0]}
    return found


def _total(counters: list[str], totals: Metrics) -> int:
    return sum(totals.get(counter, 0) for counter in counters)


def check_measures(config: Config, metrics: Iterable[str], has_infos: bool) -> None:
    names = [PROGRESS, *metrics]
    names += [name.removesuffix("/life_return") + _COUNT for name in names if name.endswith("/life_return")]
    for name, lessons in config.env.params.items():
        for key in (key for lesson in lessons for key in lesson.until if not is_measure(key, names, has_infos)):
            message = f"a lesson of '{name}' cannot end on '{key}'. {suggest(key, names)}"
            raise error_at(config, ("env", "params", name), message)
