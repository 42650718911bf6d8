"""The best policy so far."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from jaxrl.config.lessons import PROGRESS
from jaxrl.config.references import without_folder
from jaxrl.config.schema import EVAL, NOT_SETTINGS, Config
from jaxrl.config.validate import error_at
from jaxrl.config.values import flatten, merged
from jaxrl.errors import ConfigError, suggest
from jaxrl.policy.model import Weights
from jaxrl.rollout.summary import LIFE_MEANS, Metrics, look_up

MAIN_METRICS = ("episode_return", "life_return", "life_length")
_BY_ENDING = tuple(key for key in LIFE_MEANS if key not in MAIN_METRICS)
_BEST_BY = ("checkpoint", "best_by")
_DECAY = 0.9  # of the moving average, so that it spans about ten updates
_NOT_IN_SCORES = (*NOT_SETTINGS, "env.num_envs", "env.capacity")  # keys that leave scores comparable
_ADDRESS = re.compile(" at 0x[0-9a-fA-F]+")  # in what a config keeps of a Python object
_WARM_UP = 10  # scores before any counts: a lucky first one must not stay the best for ever


def measures(config: Config, groups: Iterable[str], stats: Iterable[str]) -> list[str]:
    """The metrics that say how well a policy does."""
    of_groups = [f"{group}/{name}" for group in groups for name in MAIN_METRICS + _BY_ENDING]
    return [*MAIN_METRICS, *_BY_ENDING, *stats, *of_groups, *(["elo"] if config.self_play.enabled else [])]


def is_stat(key: str) -> bool:
    """Whether `key` can only be one of the environment's statistics, and is not a typo of one of jaxrl's metrics."""
    last = key.rpartition("/")[2]
    is_ours = last in ("elo", PROGRESS, *_BY_ENDING) or get_close_matches(last, [*MAIN_METRICS, PROGRESS], cutoff=0.9)
    return key.startswith("stats/") or not is_ours


def is_measure(key: str, names: Iterable[str], has_infos: bool) -> bool:
    """What a Python environment's infos will hold is not known at the start."""
    return key.removeprefix("stats/") in names or (has_infos and is_stat(key))


def check_best_by(config: Config, names: list[str], has_infos: bool) -> None:
    """Checked before the run starts, since with a wrong name no best policy would be kept."""
    name, is_evaluated = config.best_by.removeprefix(EVAL), config.best_by.startswith(EVAL)
    if is_evaluated and not config.eval.every:
        raise ConfigError(f"{'eval.patience' if config.eval.patience else config.best_by} needs eval.every.")
    if config.eval.patience and not is_evaluated:
        raise error_at(config, _BEST_BY, f"eval.patience uses checkpoint.best_by, so write that as {EVAL}{name}.")
    if is_evaluated and config.self_play.enabled:
        names = [*(other for other in names if other != "elo"), "score", "wins"]
    if not is_measure(name, names, has_infos):
        raise error_at(config, _BEST_BY, f"checkpoint.best_by cannot be '{name}'. {suggest(name, names)}")


def scoring_keys(config: Mapping[str, Any], lessons: Mapping[str, int], is_evaluated: bool) -> dict[str, str]:
    """The keys that define what a score measures. Two scores can be compared if these are the same.

    `config` is a config as data, and `lessons` has the position of each parameter's present lesson.
    """
    env = dict(config["env"])
    env["params"] = {
        name: drawn_from(listed[-1 if is_evaluated else lessons.get(name, 0)]) for name, listed in env["params"].items()
    }
    roles = {
        name: {key: group[key] for key in ("agents", "random", "plays") if group.get(key)}
        for name, group in config["groups"].items()
    }
    test = {"env": env, "groups": roles, "self_play": config["self_play"]["enabled"], "args": config["unity"]["args"]}
    if is_evaluated:
        env["kwargs"] = merged(env["kwargs"], config["eval"]["kwargs"])
        test["eval"] = {key: config["eval"][key] for key in ("seed", "episodes", "deterministic")}
    test["limits"] = config["limits"]
    keys = {key: str(value) for key, value in flatten(test).items() if not key.startswith(_NOT_IN_SCORES)}
    return {key: _ADDRESS.sub("", without_folder(text)) for key, text in keys.items()}


def drawn_from(lesson: Mapping[str, object]) -> dict[str, object]:
    """A lesson as data, without the rule that ends it."""
    return {key: value for key, value in lesson.items() if key not in ("until", "window")}


@dataclass
class Best:
    """Until there is a best, the latest policy stands in for it."""

    metric: str
    weights: dict[str, Weights] | None = None
    update: int | None = None
    score: float | None = None
    average: float = 0.0
    scores_seen: int = 0
    total_count: float = 0.0  # decays like `average`, which is the sum of each score times its count
    costs: dict[str, list[float]] = field(default_factory=dict)  # by metric, its own `average` and `total_count`

    def is_within(self, bounds: Mapping[str, float], metrics: Metrics, counts: Mapping[str, int | None]) -> bool:
        """Take in an update's costs, and say whether each is within its bound when it is smoothed as the score is."""
        for key in bounds:
            if (cost := metrics.get(key)) is not None:
                gains = (cost * (counts[key] or 1), counts[key] or 1)
                old = self.costs.get(key, [0, 0])
                self.costs[key] = [_DECAY * sum_ + (1 - _DECAY) * gain for sum_, gain in zip(old, gains, strict=True)]
        return all(total <= bounds[key] * count for key, (total, count) in self.costs.items() if key in bounds)

    def consider(
        self,
        metrics: Metrics,
        weights: dict[str, Weights],
        count: int | None = None,
        span: int = 0,
        is_allowed: bool = True,
    ) -> None:
        """`weights` are those that played the rollout behind `metrics`, not those learnt from it.

        `count` is how many lives or episodes the score is over, if it is such a mean, and `span` is their `life_span`.
        """
        value = look_up(metrics, self.metric)
        if value is None or not math.isfinite(value) or self.metric.startswith(EVAL):
            return
        if count and self.update is not None and self.update < span:
            self.weights = self.update = self.score = None  # it was chosen when only the short lives had ended
        self.scores_seen += 1
        self.average = _DECAY * self.average + (1 - _DECAY) * value * (count or 1)
        self.total_count = _DECAY * self.total_count + (1 - _DECAY) * (count or 1)
        smoothed = self.average / self.total_count
        if is_allowed and self.scores_seen >= _WARM_UP and (self.score is None or smoothed >= self.score):
            self.weights, self.update, self.score = weights, metrics["update"], smoothed

    def consider_evaluated(self, value: float | None, update: int, weights: dict[str, Weights]) -> None:
        """`scores_seen` then counts the evaluations since the best."""
        if value is not None and (self.score is None or value > self.score):
            self.weights, self.update, self.score, self.scores_seen = weights, update, value, 0
        elif self.score is not None:
            self.scores_seen += 1
