"""The numbers in `env.params`, as one world gets them.

A world makes its draws once an episode. A number is then a function of those and of the lesson in force, so
it holds still through an episode, and yet a new lesson reaches even a world whose episode never ends.
"""

from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import jax
import numpy as np

from jaxrl.config.lessons import Lesson
from jaxrl.errors import ConfigError


class ParamTable:
    """Every lesson is a mixture of intervals, plus Gaussian noise. `lessons` arguments index them, in name order."""

    def __init__(self, params: Mapping[str, list[Lesson]]) -> None:
        self.names = sorted(params)
        self.last = np.array([len(params[name]) - 1 for name in self.names], np.int32)
        self._tables = [_stacked([_mixture(lesson) for lesson in params[name]]) for name in self.names]

    def values(self, lessons: Any, uniform: Any, normal: Any, xp: ModuleType) -> dict[str, Any]:
        """`uniform` and `normal` are the world's draws: one of each for each name."""
        values = {}
        for index, (name, table) in enumerate(zip(self.names, self._tables, strict=True)):
            rows = xp.asarray(table)[lessons[index]]
            begin, low, slope, spread = rows[(rows[:, 0] <= uniform[index]).sum() - 1]
            values[name] = low + slope * (uniform[index] - begin) + spread * normal[index]
        return values


def _mixture(lesson: Lesson) -> np.ndarray:
    """A row for each interval: the draw at which it begins, its lower end, its slope, and the noise."""
    points: Any = lesson.choice or [lesson.normal[0] if lesson.normal else lesson.value]
    low, high = np.array(lesson.uniform or [(point, point) for point in points], float).T
    total = (high - low).sum()
    shares = (high - low) / total if total else np.full(len(low), 1 / len(low))
    spread = lesson.normal[1] if lesson.normal else 0.0
    return np.stack(np.broadcast_arrays(np.cumsum(shares) - shares, low, total, spread), axis=1)


def _stacked(mixtures: list[np.ndarray]) -> np.ndarray:
    """Padded with intervals that begin at a draw of 2, which never comes."""
    rows = max(map(len, mixtures))
    return np.stack([np.pad(mixture, [(0, rows - len(mixture)), (0, 0)], constant_values=2) for mixture in mixtures])


@jax.tree_util.register_pytree_node_class
class WatchedParams(Mapping[str, Any]):
    """Notes in `asked` the names that a world looks for, so that a misspelt one cannot silently do nothing."""

    def __init__(self, values: dict[str, Any], asked: set[str]) -> None:
        self._values, self._asked = values, asked

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise ConfigError(f"The world reads params[{name!r}]. Give it a number, as env.params.{name}.")
        return self._values[name]

    def __contains__(self, name: Any) -> bool:
        self._asked.add(name)
        return name in self._values

    def get(self, name: str, default: Any = None) -> Any:
        return self._values[name] if name in self else default

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def tree_flatten(self) -> tuple[Any, None]:
        """Handed to `jit` or `cond`, it arrives as a plain dict, and all its names count as read."""
        return (dict(self),), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> Any:
        return children[0]
