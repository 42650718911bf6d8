"""One group's slots in one world, as views into the exchange."""

import heapq
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from jaxrl.envs.host.exchange import Exchange
from jaxrl.slots.spec import GroupSpec


class SlotAllocator:
    """It outlives the exchange: when that grows, `bind` points it at the new one."""

    def __init__(self) -> None:
        self._free: list[int] = []
        self._opened = 0  # slots that have ever been used
        self.has_masks = False

    def bind(self, group: GroupSpec, exchange: Exchange, world: int) -> None:
        tick, name = exchange.tick, group.name
        arrays = (tick.views[name], tick.outcomes[name], tick.final_obs[name], exchange.actions[name])
        view, self.outcome, self.final_obs, self.actions = jax.tree.map(lambda array: array[world], arrays)
        self.group, self.obs, self.mask, self.presence = group, view.obs, view.mask, view.presence
        # One Box of floats is by far the commonest observation, and an array of its shape needs no reading.
        space = group.observation_space
        self.plain_shape = space.shape if isinstance(space, spaces.Box) and space.dtype != np.uint8 else None

    @property
    def is_full(self) -> bool:
        return not self._free and self._opened == self.group.capacity

    def take(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self._opened += 1
        return self._opened - 1

    def release(self, slot: int) -> None:
        heapq.heappush(self._free, slot)

    def write(self, target: dict[str, Any], slot: int, parts: dict[str, np.ndarray]) -> None:
        for name, part in parts.items():
            if name in self.group.sequences:
                target[name][slot, : len(part)], target[name][slot, len(part) :] = part, 0
            else:
                target[name][slot] = part

    def write_mask(self, slot: int, mask: Any) -> None:
        self.has_masks = True
        if mask is None:
            self.mask[slot] = True
        elif type(mask) is np.ndarray and mask.shape == self.mask.shape[1:]:
            self.mask[slot] = mask if mask.dtype == bool else mask > 0
        else:
            self.mask[slot] = self.group.actions.read_mask(mask, (), np)
