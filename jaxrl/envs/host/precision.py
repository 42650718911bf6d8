"""Noticing observations whose differences float32 cannot hold."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from jaxrl.slots.spaces import stored_dtype
from jaxrl.slots.spec import GroupSpec

_PRECISION_SAMPLES = 50
_MIN_LEVELS = 8  # a number with fewer distinct float32 values than this has lost most of its information
_MIN_RANGE = 1e-6  # a smaller range is just a simulator's rounding error
_PRECISION_LOST = (
    "{field} varies by {range:.3g} around {centre:.3g}, and float32 cannot hold that difference. Subtract an offset "
    "in the environment."
)


class PrecisionCheck:
    """Finds whether a world's first observations vary by less than float32 can hold, as a timestamp does."""

    def __init__(self, warn: Callable[[str, str], None], is_sampling: bool) -> None:
        self._warn, self.is_sampling, self._seen = warn, is_sampling, 0
        self._ranges: dict[tuple[str, str], tuple[np.ndarray, np.ndarray]] = {}  # by group and part

    def add(self, group: GroupSpec, sent: Mapping[str, object], tick: int) -> None:
        """For world 0, while `is_sampling`. The parts that were `sent` have already been validated."""
        for name, space in group.actor_inputs.items():
            if name not in group.sequences and stored_dtype(space) == np.float32:
                values = np.array(sent[name], np.float64).ravel()
                low, high = self._ranges.get((group.name, name), (values, values))
                self._ranges[group.name, name] = np.minimum(low, values), np.maximum(high, values)
        self._seen += 1
        self.is_sampling = self._seen < _PRECISION_SAMPLES
        for name, message in () if self.is_sampling else self._losses():
            self._warn(message, f"World 0, group '{name}', up to tick {tick}: ")

    def _losses(self) -> Iterator[tuple[str, str]]:
        """Each with its group."""
        for (group, name), (low, high) in self._ranges.items():
            with np.errstate(all="ignore"):  # what is not finite is refused elsewhere
                extent = high - low
                is_lost = (extent > _MIN_RANGE) & (extent < _MIN_LEVELS * np.abs(high) * np.finfo(np.float32).eps)
                is_lost &= (high.astype(np.float32) != high) | (low.astype(np.float32) != low)
            for index in np.flatnonzero(is_lost)[:1]:
                yield group, _PRECISION_LOST.format(field=f"{name}[{index}]", range=extent[index], centre=high[index])
