"""How well a run does: the metric that scores it, and how that metric is averaged over updates."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxrl.config.schema import EVAL, Config
from jaxrl.rollout.summary import COUNTERS, ENDINGS, LIFE_MEANS, Metrics, look_up

_RETURN = "episode_return"
_OF_LEARNERS = "/gradient_steps"  # only a group that learns has this metric
_OF_LIVES = ("births", "deaths", "truncations", "decisions")
# A line does not mark the world's stats, so they are whatever is not the trainer's own.
_NOT_MEANS = {*COUNTERS, "update", "episodes", "env_steps", "wall_seconds", "decisions_per_second", "devices"}
_NOT_MEANS |= {"compilations", "occupancy", "elo", "pool_score", "matches", "snapshots", "value_mean", "entropy"}
_NOT_MEANS |= {"approx_kl", "clip_fraction", "policy_loss", "value_loss", "explained_variance", "grad_norm"}
_NOT_MEANS |= {"gradient_steps", "learning_rate", "skipped_steps"}


@dataclass(frozen=True)
class Score:
    """The sum of some metrics. It is one metric, unless several groups learn beside one that does not."""

    keys: tuple[str, ...]

    @classmethod
    def of(cls, config: Config, learners: Iterable[str], metric: str | None = None) -> Self:
        """By `checkpoint.best_by`, or the default `metric`. A default return is only that of the `learners`."""
        metric = metric or config.best_by
        if metric == config.checkpoint.best_by or metric.removeprefix(EVAL) != _RETURN:
            return cls((metric,))
        return cls(tuple(metric.replace(_RETURN, prefix + _RETURN) for prefix in learner_prefixes(config, learners)))

    @property
    def name(self) -> str:
        return " + ".join(self.keys)

    @property
    def is_evaluated(self) -> bool:
        return self.keys[0].startswith(EVAL)

    def value(self, metrics: Metrics) -> float | None:
        values = [value for key in self.keys if (value := look_up(metrics, key)) is not None]
        return sum(values) if values else None


def learner_prefixes(config: Config, learners: Iterable[str]) -> list[str]:
    """The prefixes of the metrics that cover those who learn, and no one else."""
    prefixes = [f"{name}/" for name in sorted(learners)]
    return prefixes if prefixes and any(map(config.is_fixed, config.groups)) else [""]


def learners_in(lines: Iterable[Metrics]) -> set[str]:
    """The named groups that learn in these lines of metrics."""
    return {key.removesuffix(_OF_LEARNERS) for line in lines for key in line if key.endswith(_OF_LEARNERS)}


def finished_count(key: str, line: Metrics, before: Metrics) -> int | None:
    """How many lives or episodes an update's mean `key` is over, or None if it is another kind of metric.

    `before` holds the totals without that update. The count is an estimate where only some lives report an info.
    """
    outer, slash, name = key.removeprefix("stats/").rpartition("/")
    is_other = name in _NOT_MEANS or key.startswith((EVAL, "lesson/", "signals/", "limits/"))
    if is_other and not key.startswith("stats/"):
        return None
    prefix, ending = outer + slash if f"{outer}/births" in line else "", "".join(name.partition("_")[:2])
    is_of_lives = name in LIFE_MEANS or any(f"{outer}{slash}{kind}{name}" in line for kind in ENDINGS if kind)
    if ending and ending in ENDINGS and outer + slash + name.removeprefix(ending) in line:
        counters = [prefix + end for end in ENDINGS[ending]]
    else:
        counters = [prefix + end for end in ENDINGS[""]] if is_of_lives else ["episodes"]
    return sum(line.get(counter, 0) - before.get(counter, 0) for counter in counters) or None


def life_span(line: Metrics, before: Metrics) -> int:
    """About how many updates the longest lives that ended in this one have lasted.

    A mean over fewer updates is biased, since short lives finish first. Often those are only the successes.
    """
    span = 0.0
    for prefix in [f"{name}/" for name in learners_in([line])] or [""]:  # only their decisions are counted
        births, deaths, cuts, decisions = (line.get(prefix + key, 0) for key in _OF_LIVES)
        for key in (f"{prefix}{kind}life_length" for kind in ENDINGS):
            # All lives may have ended on the rollout's last tick.
            at_once = max(births - deaths - cuts, finished_count(key, line, before) or 0)
            span = max(span, (line.get(key) or 0) * at_once * line.get("update", 0) / max(decisions, 1))
    return math.ceil(span)


def moving_mean(values: Sequence[float | None], counts: Sequence[int | None], span: int) -> np.ndarray:
    """The mean over the lives or episodes of each `span` updates in a row, or NaN where there are none.

    Values that come without counts are another kind of metric, and stay as they are.
    """
    means, sizes = np.array(values, float), np.array(counts, float)
    is_seen, window = ~np.isnan(means), np.ones(np.clip(span, 1, len(means)))
    if np.isnan(sizes[is_seen]).any():
        return means
    total, size = (np.convolve(np.where(is_seen, series, 0), window, "valid") for series in (means * sizes, sizes))
    return total / np.where(size, size, np.nan)
