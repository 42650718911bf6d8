"""For the slow tests, which produce the figures in docs/results.md."""

import numpy as np

SEEDS = (0, 1, 2)


def first_reached(metrics, key, target, updates=10):
    """The first line at which `key`, averaged over the last `updates` that have it, is at least `target`."""
    lines = [line for line in metrics if line[key] is not None]
    for end in range(updates, len(lines) + 1):
        if np.mean([line[key] for line in lines[end - updates : end]]) >= target:
            return lines[end - 1]
    return None


def report(name, **figures):
    """Shown by `pytest -rP`."""
    print("FIGURES", name, *(f"{key}={np.round(value, 3).tolist()}" for key, value in figures.items()))
