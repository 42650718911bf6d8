"""The best policy so far."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from jaxrl.config.schema import Config
from jaxrl.config.validate import mistake_at
from jaxrl.errors import suggest
from jaxrl.policy.model import Weights
from jaxrl.rollout.summary import Metrics, look_up

_MEMORY = 0.9  # of the moving average, which so spans about ten updates
_WARM_UP = 10  # scores before any counts: a lucky first one must not stay the best for ever


def measures(config: Config, groups: Iterable[str], stats: Iterable[str]) -> list[str]:
    """The metrics that say how well a policy does."""
    figures = ("episode_return", "life_return", "life_length")
    of_groups = [f"{group}/{figure}" for group in groups for figure in figures]
    return [*figures, *stats, *of_groups, *(["elo"] if config.self_play.enabled else [])]


def check_best_by(config: Config, names: list[str]) -> None:
    """Before the run starts: once it has, a wrong name would already have cost the best policy so far."""
    if (name := config.best_by).removeprefix("stats/") not in names:
        raise mistake_at(
            config, ("checkpoint", "best_by"), f"checkpoint.best_by cannot be '{name}'. {suggest(name, names)}"
        )


@dataclass
class Best:
    """Until there is a best, the latest policy stands in for it."""

    metric: str
    weights: dict[str, Weights] | None = None
    update: int | None = None
    score: float | None = None
    average: float = 0.0
    scores_seen: int = 0

    def consider(self, metrics: Metrics, weights: dict[str, Weights]) -> None:
        """`weights` are those that played the rollout behind `metrics`, not those learnt from it."""
        value = look_up(metrics, self.metric)
        if value is None or not math.isfinite(value):
            return
        self.scores_seen += 1
        self.average = _MEMORY * self.average + (1 - _MEMORY) * value
        smoothed = self.average / (1 - _MEMORY**self.scores_seen)
        if self.scores_seen >= _WARM_UP and (self.score is None or smoothed >= self.score):
            self.weights, self.update, self.score = weights, metrics["update"], smoothed
