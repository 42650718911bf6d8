"""The generators behind `random` and `np.random`, from which many environments draw."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def seed_globals(*entropy: int) -> None:
    numpy_seed, python_seed = np.random.SeedSequence(entropy).generate_state(2).tolist()
    np.random.seed(numpy_seed)
    random.seed(python_seed)


def seed_quickly(seed: int) -> None:
    """Cheap enough to call for every decision. `seed` must already be random."""
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def restoring_globals() -> Iterator[None]:
    """Restores both generators on exit. Otherwise a script that draws settings between runs would repeat them."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
