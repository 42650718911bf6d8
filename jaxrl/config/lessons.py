"""The entries of `env.params`. A constant and a sampler are each a curriculum of one lesson."""

from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from jaxrl.config.values import Count, NonNegative, Number, Section, flatten

PROGRESS = "progress"
_KINDS = ("value", "uniform", "normal", "choice")


def _one_or_more(value: object) -> object:
    is_single = isinstance(value, list | tuple) and not any(isinstance(part, list | tuple) for part in value)
    return [value] if is_single else value


def _ordered(interval: tuple[float, float]) -> tuple[float, float]:
    if interval[0] > interval[1]:
        raise ValueError("should have its lower end first")
    return interval


Interval = Annotated[tuple[Number, Number], AfterValidator(_ordered)]


class Lesson(Section):
    value: Number | None = None
    """A constant. `3` is short for `{value: 3}`."""
    uniform: Annotated[list[Interval] | None, BeforeValidator(_one_or_more)] = None
    """Sample uniformly from `[low, high]`, or from a list of such intervals, weighted by their lengths."""
    normal: tuple[Number, NonNegative] | None = None
    """Sample from a normal distribution with this `[mean, standard deviation]`."""
    choice: Annotated[list[Number], Field(min_length=1)] | None = None
    """Sample one of the numbers in this list."""
    until: Annotated[dict[str, Number], BeforeValidator(lambda v: flatten(v) if isinstance(v, Mapping) else v)] = {}
    """The lesson ends once all of these thresholds are reached, as in `{life_return: 0.8}`. A key is `progress` (0 to
    1), a group's `NAME/decisions`, or any metric that `checkpoint.best_by` takes."""
    window: Count = 100
    """The fewest lives or episodes that a metric in `until` is averaged over. If more than this are in progress at
    once, that number is used."""

    @model_validator(mode="before")
    @classmethod
    def _constant(cls, value: object) -> object:
        return value if isinstance(value, Mapping | Lesson) else {"value": value}

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in _KINDS) != 1:
            raise ValueError(f"should have exactly one of {' / '.join(_KINDS)}")
        if not 0 <= self.until.get(PROGRESS, 0) <= 1:
            raise ValueError("should have until.progress between 0 and 1")
        return self


def _all_but_the_last_end(lessons: list[Lesson]) -> list[Lesson]:
    if not all(lesson.until for lesson in lessons[:-1]):
        raise ValueError("should give `until` for each lesson but the last (a range goes under `uniform`)")
    return lessons


Lessons = Annotated[
    list[Lesson],
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    AfterValidator(_all_but_the_last_end),
]
