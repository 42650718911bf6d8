"""Which worlds are on which device, and moving arrays to and from that arrangement.

A *spec* says how a tree is laid out, and may be a prefix of it. On one device everything here is trivial.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl.config import cluster
from jaxrl.slots.across import DEVICES

SHARED = PartitionSpec()  # the same on every device
BY_WORLD = PartitionSpec(DEVICES)  # [world, ...]
BY_TICK = PartitionSpec(None, DEVICES)  # [time, world, ...]


class Layout:
    """`each` device holds as many worlds, of which `worlds` in all are real. `own` are this process's devices."""

    def __init__(self, devices: Sequence[Any], worlds: int, each: int) -> None:
        self.size, self.worlds, self.each = max(len(devices), 1), worlds, each
        self.own = [device for device in devices if device.process_index == cluster.process_index()]
        self._mesh: Any = Mesh(np.array(devices), (DEVICES,)) if self.size > 1 else None

    @property
    def rows(self) -> int:
        """How many worlds this process's arrays have room for."""
        return self.each * max(len(self.own), 1)

    def spread(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """`function` on each device's part of its arguments. It calls `slots.across` for what needs them all."""
        if self.size == 1:
            return function
        return jax.shard_map(function, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

    def place(self, tree: Any, specs: Any) -> Any:
        """From this process's part of each array, padded with zeros to `rows`. What is in place stays."""
        if self.size == 1:
            return tree
        return _map(self._place, specs, tree)

    def own_part(self, tree: Any, specs: Any = SHARED) -> Any:
        """The reverse of `place`. What is shared is not copied."""
        return tree if self.size == 1 else _map(self._own_part, specs, tree)

    def own_rows(self, whole: np.ndarray) -> np.ndarray:
        """Of an array with at least the real worlds, from any other layout. The empty ones get copies."""
        return whole[(cluster.process_index() * self.rows + np.arange(self.rows)) % self.worlds]

    def whole(self, tree: Any) -> Any:
        """In every process."""
        return tree if cluster.process_count() == 1 else multihost_utils.process_allgather(tree, tiled=True)

    def _is_placed(self, array: Any) -> bool:
        return isinstance(array, jax.Array) and array.sharding.num_devices == self.size

    def _place(self, spec: Any, array: Any) -> jax.Array:
        if self._is_placed(array):
            return array
        shape, parts = list(np.shape(array)), [array] * len(self.own)
        if spec != SHARED:
            axis = len(spec) - 1
            if missing := self.rows - shape[axis]:
                pad = np.pad if isinstance(array, np.ndarray) else jax.numpy.pad
                array = pad(array, [(0, missing * (own == axis)) for own in range(len(shape))])
            cuts = (slice(start, start + self.each) for start in range(0, self.rows, self.each))
            shape[axis], parts = self.each * self.size, [array[(slice(None),) * axis + (cut,)] for cut in cuts]
        sharding = NamedSharding(self._mesh, spec)
        return jax.make_array_from_single_device_arrays(tuple(shape), sharding, jax.device_put(parts, self.own))

    def _own_part(self, spec: Any, array: Any) -> Any:
        if not self._is_placed(array):
            return array
        if spec == SHARED:
            return array.addressable_data(0)
        on_device = {shard.device: shard.data for shard in array.addressable_shards}
        return np.concatenate([on_device[device] for device in self.own], len(spec) - 1)


def _map(function: Callable[[Any, Any], Any], specs: Any, tree: Any) -> Any:
    return jax.tree.map(lambda spec, part: jax.tree.map(lambda array: function(spec, array), part), specs, tree)
