"""Numbering episodes in the order in which they begin, so that an evaluation can count the first."""

import numpy as np

_NONE = np.iinfo(np.int64).max


class ByWorld:
    """Each world numbers its own. `ended` is how many of each one's first episodes are over."""

    def __init__(self, worlds: int) -> None:
        self.ended = np.zeros(worlds, int)

    def number(self, done: np.ndarray, births: np.ndarray, ours: np.ndarray) -> np.ndarray:
        """All are `[time, world]`. `births` is where anyone is born, and `ours` where it is on the policy's side."""
        ordinal = self.ended + np.cumsum(done, axis=0) - done
        self.ended += done.sum(0)
        return ordinal


class ByParty:
    """Worlds that hold parties come, go and stand empty, so they share one numbering, and opponents another."""

    def __init__(self) -> None:
        self.ended = np.zeros(1, int)
        self._begun = np.zeros(2, int)  # of opponents, and ours
        self._ordinal, self._side = np.zeros((2, 0), np.int64)  # of each world's present episode

    def number(self, done: np.ndarray, births: np.ndarray, ours: np.ndarray) -> np.ndarray:
        more = (0, done.shape[1] - len(self._side))
        self._ordinal, self._side = np.pad(self._ordinal, more, constant_values=_NONE), np.pad(self._side, more)
        ordinal = np.zeros(done.shape, np.int64)
        for time in range(len(done)):
            for world in np.flatnonzero(births[time] & (self._ordinal == _NONE)):
                side = self._side[world] = int(ours[time, world])
                self._ordinal[world] = self._begun[side]
                self._begun[side] += 1
            ordinal[time] = self._ordinal
            self._ordinal[done[time]] = _NONE
        self.ended[0] = min(self._ordinal.min(), min(self._begun[self._begun > 0], default=0))
        return ordinal
