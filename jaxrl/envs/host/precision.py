"""Noticing observations whose differences float32 cannot hold, such as a timestamp."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl.slots.single import without_envelope
from jaxrl.slots.spaces import split
from jaxrl.slots.spec import GroupSpec

_SAMPLES = 50
_LEVELS = 8  # a number that takes fewer values than this in float32 has lost most of what it says
_LEAST_RANGE = 1e-6  # below this, it is a simulator's own rounding
_LOST = (
    "{field} varies by {range:.3g} around {centre:.3g}, and float32 cannot hold that difference. Subtract an offset "
    "in the environment."
)


class PrecisionWatch:
    """Looks at the first observations of one group, as they were sent."""

    def __init__(self, group: GroupSpec, warn: Callable[[str], None]) -> None:
        self._space, self._lists, self._warn, self._seen = group.observation_space, group.sequences, warn, 0
        self._ranges: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def see(self, obs: Any, parts: dict[str, np.ndarray]) -> None:
        """`parts` is how `obs` is stored."""
        self._seen += 1
        if self._seen > _SAMPLES:
            return
        for name, value in split(self._space, without_envelope(self._space, obs), "obs").items():
            if (
                name in parts
                and name not in self._lists
                and parts[name].dtype == np.float32
                and _is_wider(value, parts[name])
            ):
                sent = np.asarray(value, np.float64).ravel()
                low, high = self._ranges.get(name, (sent, sent))
                self._ranges[name] = np.minimum(low, sent), np.maximum(high, sent)
        if self._seen == _SAMPLES:
            self._report()

    def _report(self) -> None:
        for name, (low, high) in self._ranges.items():
            step = np.abs(high) * np.finfo(np.float32).eps
            for index in np.flatnonzero((high - low > _LEAST_RANGE) & (high - low < _LEVELS * step))[:1]:
                self._warn(_LOST.format(field=f"{name}[{index}]", range=high[index] - low[index], centre=high[index]))


def _is_wider(value: Any, part: np.ndarray) -> bool:
    sent = np.asarray(value)
    return sent.dtype.kind in "fiu" and sent.size == part.size and not np.can_cast(sent.dtype, np.float32)
