"""Bringing worlds out of step.

If all episodes have one length, longer than a rollout, each rollout holds a single phase of the game, and learning
from it undoes the other phases. So after two such episodes in a row a world rests, once, for a share of their length.
No one is alive in it meanwhile, so no episode is cut and no return changes.
"""

from types import ModuleType
from typing import Any

HAS_RESTED = -1  # in place of the previous episode's length
_SHORT = 100  # ticks. Such episodes are left alone, so that small runs keep a fixed number of decisions an update
_GOLDEN = 0.6180339887  # its multiples spread evenly, however many worlds there are


def rest_after(length: Any, previous: Any, world: Any, rollout_length: int, xp: ModuleType) -> tuple[Any, Any]:
    """The ticks to rest after an episode of that `length`, and the `previous` for the next call."""
    in_step = (length == previous) & (length > max(rollout_length, _SHORT))
    ticks = xp.where(in_step, world * _GOLDEN % 1 * length, 0).astype(xp.int32)
    return ticks, xp.where(in_step | (previous == HAS_RESTED), HAS_RESTED, length)
