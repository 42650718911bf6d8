"""The arrays that host worlds and the policy share: one tick of all worlds, in one block of memory."""

import heapq
import shutil
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from flax import struct
from gymnasium import spaces
from numpy.typing import DTypeLike

from jaxrl.errors import ConfigError
from jaxrl.slots.events import NO_GROUP, Outcome, Presence, Tick, View, WorldOutcome
from jaxrl.slots.spaces import shape_of, stored_dtype
from jaxrl.slots.spec import GroupSpec, WorldSpec

T = TypeVar("T")
_ALIGNMENT = 64


class Exchange(struct.PyTreeNode):
    """Arrays lead with `[world]`. Unlike a JAX world's, a view keeps each slot's last observation and mask, and
    rewards are float64.
    """

    tick: Tick
    actions: dict[str, Any]  # by group, nested like the action space


def exchange_size(spec: WorldSpec, worlds: int) -> int:
    return sum(_padded_bytes(like) for like in jax.tree.leaves(_types(spec, worlds)))


def map_exchange(spec: WorldSpec, worlds: int, memory: Any) -> Exchange:
    """NumPy views into `memory`, laid out alike in every process."""
    types, structure = jax.tree.flatten(_types(spec, worlds))
    arrays, offset = [], 0
    for like in types:
        arrays.append(np.frombuffer(memory, like.dtype, like.size, offset).reshape(like.shape))
        offset += _padded_bytes(like)
    return jax.tree.unflatten(structure, arrays)


def _padded_bytes(like: jax.ShapeDtypeStruct) -> int:
    return (like.size * like.dtype.itemsize // _ALIGNMENT + 1) * _ALIGNMENT


def _types(spec: WorldSpec, worlds: int) -> Exchange:
    def array(dtype: DTypeLike, *shape: int) -> Any:
        return jax.ShapeDtypeStruct((worlds, *shape), dtype)

    def obs(group: GroupSpec) -> dict[str, jax.Array]:
        return {name: array(stored_dtype(part), group.capacity, *shape_of(part)) for name, part in group.inputs.items()}

    def view(group: GroupSpec) -> View:
        flag, slots = array(bool, group.capacity), group.capacity
        presence = Presence(flag, flag, flag, array(np.float64, slots), array(np.int32, slots))
        return View(obs(group), array(bool, slots, group.actions.mask_width), flag, presence)

    def outcome(group: GroupSpec) -> Outcome:
        flag = array(bool, group.capacity)
        costs = dict.fromkeys(spec.costs, array(np.float32, group.capacity))
        return Outcome(array(np.float64, group.capacity), flag, flag, flag, costs)

    def action(group: GroupSpec) -> object:
        return group.actions.for_each_part(lambda shape, dtype: array(dtype, group.capacity, *shape))

    def by_group(make: Callable[[GroupSpec], T]) -> dict[str, T]:
        return {name: make(group) for name, group in spec.groups.items()}

    team_flag, team_reward, result = (array(dtype, spec.num_teams) for dtype in (bool, np.float64, np.float32))
    stray = dict.fromkeys([*spec.groups, NO_GROUP], team_reward)
    world = WorldOutcome(
        array(bool), array(bool), stray, team_reward, team_flag, team_flag, result, {}, array(np.float32)
    )
    return Exchange(Tick(by_group(outcome), by_group(obs), world, by_group(view)), by_group(action))


class Block(SharedMemory):
    def close(self) -> None:
        """If arrays still refer to the block, it is unmapped when the last of them is freed."""
        with suppress(BufferError):
            super().close()


def new_block(size: int) -> Block:
    # Linux allocates more than /dev/shm holds, and kills the process that first touches the excess.
    if Path("/dev/shm").is_dir() and size > (free := shutil.disk_usage("/dev/shm").free):
        raise ConfigError(
            f"The workers need {size / 1e6:,.0f} MB of shared memory, and /dev/shm has {free / 1e6:,.0f} MB free. "
            "Enlarge it (in Docker, --shm-size), lower env.num_envs, or set env.workers=0."
        )
    return Block(create=True, size=size)


class SlotAllocator:
    """One group's slots in one world, as views into the exchange. When that grows, `bind` renews the views."""

    def __init__(self) -> None:
        self._free: list[int] = []
        self._used = 0  # slots that have ever been used
        self.first_capacity = 0
        self.has_masks = False

    def bind(self, group: GroupSpec, exchange: Exchange, world: int) -> None:
        tick, name = exchange.tick, group.name
        arrays = (tick.views[name], tick.outcomes[name], tick.final_obs[name], exchange.actions[name])
        view, self.outcome, self.final_obs, self.actions = jax.tree.map(lambda array: array[world], arrays)
        self.group, self.obs, self.mask, self.presence = group, view.obs, view.mask, view.presence
        self.action_of = group.actions.picker(self.actions)
        self.first_capacity = self.first_capacity or group.capacity
        # A single Box of floats is by far the most common observation. An array of its shape is copied without parsing.
        space = group.observation_space
        self.plain_shape = space.shape if isinstance(space, spaces.Box) and space.dtype != np.uint8 else None

    @property
    def occupied(self) -> int:
        return self._used - len(self._free)

    def take(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self._used += 1
        return self._used - 1

    def release(self, slot: int) -> None:
        heapq.heappush(self._free, slot)

    def write(self, target: dict[str, np.ndarray], slot: int, parts: dict[str, np.ndarray]) -> None:
        for name, part in parts.items():
            if name in self.group.sequences:
                target[name][slot, : len(part)], target[name][slot, len(part) :] = part, 0
            else:
                target[name][slot] = part

    def write_mask(self, slot: int, mask: object) -> None:
        self.has_masks = True
        if mask is None:
            self.mask[slot] = True
        elif type(mask) is np.ndarray and mask.shape == self.mask.shape[1:]:
            self.mask[slot] = mask if mask.dtype == bool else mask > 0
        else:
            self.mask[slot] = self.group.actions.read_mask(mask, (), np)


class Place(NamedTuple):
    slots: SlotAllocator
    slot: int
    team: int
