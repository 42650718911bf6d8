"""Noticing observations whose differences float32 cannot hold, such as a timestamp."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl.slots.single import without_envelope
from jaxrl.slots.spaces import split, stored_dtype
from jaxrl.slots.spec import GroupSpec

_SAMPLES = 50
_LEVELS = 8  # a number that takes fewer values than this in float32 has lost most of what it says
_LEAST_RANGE = 1e-6  # below this, it is a simulator's own rounding
_LOST = (
    "{field} varies by {range:.3g} around {centre:.3g}, and float32 cannot hold that difference. Subtract an offset "
    "in the environment."
)


class PrecisionWatch:
    """Looks at a world's first observations, as they were sent."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self._seen = warn, 0
        self._ranges: dict[tuple[str, str], tuple[np.ndarray, np.ndarray]] = {}  # by group and part

    def see(self, group: GroupSpec, obs: Any) -> bool:
        """Returns whether it wants more. `obs` has been read without fault."""
        sent = split(group.observation_space, without_envelope(group.observation_space, obs), "obs")
        for name, space in group.actor_inputs.items():
            if name not in group.sequences and stored_dtype(space) == np.float32:
                values = np.array(sent[name], np.float64).ravel()
                low, high = self._ranges.get((group.name, name), (values, values))
                self._ranges[group.name, name] = np.minimum(low, values), np.maximum(high, values)
        self._seen += 1
        if self._seen == _SAMPLES:
            self._report()
        return self._seen < _SAMPLES

    def _report(self) -> None:
        for (_, name), (low, high) in self._ranges.items():
            with np.errstate(all="ignore"):  # what is not finite is refused elsewhere
                spread = high - low
                is_lost = (spread > _LEAST_RANGE) & (spread < _LEVELS * np.abs(high) * np.finfo(np.float32).eps)
                is_lost &= (high.astype(np.float32) != high) | (low.astype(np.float32) != low)
            for index in np.flatnonzero(is_lost)[:1]:
                self._warn(_LOST.format(field=f"{name}[{index}]", range=spread[index], centre=high[index]))
