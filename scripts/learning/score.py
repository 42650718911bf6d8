"""One score for many tasks, after Agarwal et al. (2021), "Deep RL at the edge of the statistical precipice"."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

_RESAMPLES = 10_000


def interquartile_mean(by_task: Sequence[Sequence[float]]) -> tuple[float, float, float]:
    """Of all runs' scaled results, with its 95% interval. Each task's seeds are resampled apart from the others'."""
    rng = np.random.default_rng(0)
    resampled = np.concatenate([rng.choice(scores, (_RESAMPLES, len(scores))) for scores in by_task], axis=1)
    low, high = np.percentile(stats.trim_mean(resampled, 0.25, axis=1), [2.5, 97.5])
    return float(stats.trim_mean(np.concatenate(by_task), 0.25)), float(low), float(high)
