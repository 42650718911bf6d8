"""The one place that chooses a collector."""

from collections.abc import Sequence

import jax

from jaxrl.envs.jax.worlds import JaxWorlds
from jaxrl.envs.worlds import Worlds
from jaxrl.rollout.collector import Collector
from jaxrl.rollout.device import DeviceCollector
from jaxrl.rollout.host import HostCollector
from jaxrl.runtime import cluster
from jaxrl.runtime.sharding import Layout


def collector_for(
    worlds: Worlds, length: int, devices: Sequence[jax.Device] = (), keeps_next_obs: bool = False
) -> Collector:
    """`worlds` are this process's share if they are Python's, and otherwise all. `devices` are all processes'."""
    if isinstance(worlds, JaxWorlds):
        layout = _layout(devices, [worlds.count]) if devices else None
        return DeviceCollector(worlds.with_count(layout.each) if layout else worlds, length, layout, keeps_next_obs)
    layout = _layout(devices, cluster.from_all(worlds.count)) if devices and worlds.is_fixed else None
    return HostCollector(worlds, length, layout, keeps_next_obs)


def _layout(devices: Sequence[jax.Device], shares: list[int]) -> Layout:
    devices = devices if cluster.process_count() > 1 else devices[: sum(shares)]
    return Layout(devices, sum(shares), -(-len(shares) * max(shares) // len(devices)))
