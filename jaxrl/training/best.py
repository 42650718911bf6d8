"""The best policy so far."""

import math
from dataclasses import dataclass
from typing import Any

from jaxrl.errors import ConfigError, suggest
from jaxrl.policy.model import Weights
from jaxrl.rollout.summary import Metrics

_MEMORY = 0.9  # of the moving average, which so spans about ten updates
_WARM_UP = 10  # scores before any counts: a lucky first one must not stay the best for ever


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
        if self.metric not in metrics:
            raise ConfigError(
                f"checkpoint.best_by: there is no metric '{self.metric}'. {suggest(self.metric, metrics)}"
            )
        value = metrics[self.metric]
        if value is None or not math.isfinite(value):
            return
        self.scores_seen += 1
        self.average = _MEMORY * self.average + (1 - _MEMORY) * value
        smoothed = self.average / (1 - _MEMORY**self.scores_seen)
        if self.scores_seen >= _WARM_UP and (self.score is None or smoothed >= self.score):
            self.weights, self.update, self.score = weights, metrics["update"], smoothed

    def meta(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "weights"}
