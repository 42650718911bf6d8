"""Playing without learning, as evaluation and `check` do."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count as counter
from typing import Any

import jax

from jaxrl.config.runtime import jit_for_once
from jaxrl.envs.host.worlds import HostWorlds
from jaxrl.envs.jax_worlds import JaxWorlds
from jaxrl.rollout import device
from jaxrl.rollout.host import HostCollector
from jaxrl.rollout.players import Players
from jaxrl.rollout.tally import Tally, count
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.slots.faults import raise_first
from jaxrl.slots.growth import grown
from jaxrl.slots.spec import WorldSpec

TRAINING_STREAM, _STREAM = 0, 1  # of seeds, so that these are other worlds than training met


def play(
    worlds: JaxWorlds | HostWorlds, players_for: Callable[[WorldSpec], Players], seed: int, length: int
) -> Iterator[tuple[Trajectory, Tally]]:
    """Rollouts of `length` ticks without end, each with its tally after every tick. The last lessons apply."""
    key = jax.random.fold_in(jax.random.key(seed), _STREAM)
    if isinstance(worlds, HostWorlds):
        worlds.start([seed, _STREAM])
        return _on_host(worlds, HostCollector(worlds, length), players_for, key)
    return _on_device(worlds, players_for(worlds.spec), key, length)


def _on_device(worlds: JaxWorlds, players: Players, key: jax.Array, length: int) -> Iterator[tuple[Trajectory, Tally]]:
    @jax.jit
    def rollout(weights: Any, rivals: Any, state: device.PlayState, tally: Tally, key: jax.Array) -> tuple:
        key, play_key = jax.random.split(key)
        traced = replace(players, weights=weights, rivals=rivals)
        state, trajectory, faults = device.collect(worlds, traced, state, play_key, length)
        tally, sums = count(tally, trajectory)
        return (state, tally, key), (trajectory, sums), faults

    state, faults = jit_for_once(partial(device.start, worlds, players))(jax.random.fold_in(key, 2))
    raise_first(faults)
    carry = (state, Tally.zeros(worlds.spec, worlds.count), key)
    while True:
        carry, played, faults = rollout(players.weights, players.rivals, *carry)
        raise_first(faults)
        yield played


def _on_host(
    worlds: HostWorlds, collector: HostCollector, players_for: Callable[[WorldSpec], Players], key: jax.Array
) -> Iterator[tuple[Trajectory, Tally]]:
    tally, spec = None, None
    for number in counter():
        trajectory = collector.collect(players_for, jax.random.fold_in(key, number))
        if spec is not worlds.spec:
            spec = worlds.spec
            tally = grown(tally, jax.eval_shape(partial(Tally.zeros, spec, worlds.count)))
        tally, sums = jax.jit(count)(tally, trajectory)
        yield trajectory, sums
