"""A hand-written driver for `trains.py`."""

import numpy as np

FORWARD, STOP = 1, 3


def careful(obs: dict[str, np.ndarray], mask: np.ndarray) -> int:
    """Take the shortest way on which no train is coming. If there is none, wait at the station or the junction."""
    _, detour, oncoming = obs["ways"].T[:3]
    if free := [way for way in range(3) if mask[way] and not oncoming[way] and detour[way] < 2]:
        return min(free, key=lambda way: detour[way])
    is_departing = obs["train"][0]
    return STOP if is_departing or mask[:3].sum() > 1 else FORWARD
