"""A simple rule for `day.py`."""

import numpy as np


def by_thresholds(obs: np.ndarray) -> int:
    """The basal rate, but none if the reading will soon be under 100 mg/dL, and twice that over 180."""
    expected = obs[0] + obs[1]
    return 0 if expected < 100 else 3 if expected > 180 else 2
