"""Means with their uncertainty. Lives within an episode are not independent, so episodes are what is resampled."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

SUFFIXES = ("_stderr", "_low", "_high")
_RESAMPLES = 2000
_MANY = 2000  # episodes, beyond which the bootstrap would take long to find the normal curve


@dataclass(frozen=True)
class Series:
    episodes: np.ndarray  # the one that each value comes from
    values: np.ndarray

    @property
    def mean(self) -> float | None:
        """None if there are no values, or one is not finite."""
        is_sound = len(self.values) and np.isfinite(self.values).all()
        return float(np.sort(self.values).mean(dtype=np.float64)) if is_sound else None  # in any order, the same


class Estimate(NamedTuple):
    mean: float | None = None
    stderr: float | None = None
    low: float | None = None  # of the 95% interval
    high: float | None = None

    def named(self, name: str) -> dict[str, float | None]:
        return {name + suffix: value for suffix, value in zip(("", *SUFFIXES), self, strict=True)}


def estimate(series: Series, minus: Series | None = None) -> Estimate:
    """Of a mean, or of the difference between two, whose episodes of the same number are resampled together."""
    parts = [series] if minus is None else [series, minus]
    means = [mean for part in parts if (mean := part.mean) is not None]
    if len(means) < len(parts):
        return Estimate()
    signs, centres = np.array([1, -1][: len(parts)]), np.array(means)
    mean, numbers = float(signs @ centres), np.unique(np.concatenate([part.episodes for part in parts]))
    if (count := len(numbers)) < 2:  # then lives are all that there is to go by, and no interval is claimed
        values = series.values.astype(np.float64)
        return Estimate(mean, None if minus or len(values) < 2 else float(values.std(ddof=1) / np.sqrt(len(values))))
    sums, sizes = np.stack([_by_episode(part, numbers) for part in parts], axis=-1)
    errors = (sums - centres * sizes) / sizes.sum(0) @ signs
    stderr = float(np.sqrt(np.square(errors).sum() * count / (count - 1)))
    if count > _MANY:
        return Estimate(mean, stderr, mean - 1.96 * stderr, mean + 1.96 * stderr)
    draws = resamples(count)
    draws = draws[(draws @ sizes).all(1)]
    return Estimate(mean, stderr, *map(float, bounds((draws @ sums) / (draws @ sizes) @ signs, count)))


def resamples(count: int) -> np.ndarray:
    """`[resample, item]`: how often each item is drawn. They are always the same, so that a result can be repeated."""
    return np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES).astype(float)


def bounds(resampled: np.ndarray, count: int) -> np.ndarray:
    """Hesterberg's expanded percentile interval, since the plain one is too narrow for a few dozen items."""
    tail = special.ndtr(np.sqrt(count / (count - 1)) * special.stdtrit(count - 1, 0.025))
    return np.quantile(resampled, [tail, 1 - tail], axis=0)


def _by_episode(series: Series, numbers: np.ndarray) -> np.ndarray:
    places = np.searchsorted(numbers, series.episodes)
    return np.stack([np.bincount(places, weights, len(numbers)) for weights in (series.values, None)])
