"""Playing without learning, as evaluation and `check` do."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count as counter

import jax

from jaxrl.envs.host.worlds import HostWorlds
from jaxrl.envs.jax_worlds import JaxWorlds
from jaxrl.policy.model import RandomModel, Weights
from jaxrl.rollout import device
from jaxrl.rollout.host import HostCollector, Players
from jaxrl.rollout.tally import Tally, count
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.slots.faults import raise_first
from jaxrl.slots.growth import grown
from jaxrl.slots.spec import WorldSpec

_STREAM = 1  # other worlds than training met with the same seed


def random_players(spec: WorldSpec) -> Players:
    return {name: RandomModel(group) for name, group in spec.groups.items()}, {}


def play(
    worlds: JaxWorlds | HostWorlds,
    players_for: Callable[[WorldSpec], Players],
    seed: int,
    length: int,
    deterministic: bool = False,
) -> Iterator[tuple[Trajectory, Tally]]:
    """Rollouts of `length` ticks without end, each with its tally after every tick."""
    key = jax.random.fold_in(jax.random.key(seed), _STREAM)
    if isinstance(worlds, HostWorlds):
        worlds.start([seed, _STREAM])
        return _on_host(worlds, HostCollector(worlds, length, deterministic), players_for, key)
    return _on_device(worlds, players_for(worlds.spec), key, length, deterministic)


def _on_device(
    worlds: JaxWorlds, players: Players, key: jax.Array, length: int, deterministic: bool
) -> Iterator[tuple[Trajectory, Tally]]:
    models, weights = players

    @jax.jit
    def rollout(weights: dict[str, Weights], state: device.PlayState, tally: Tally, key: jax.Array) -> tuple:
        key, play_key = jax.random.split(key)
        state, trajectory, faults = device.collect(worlds, models, weights, state, play_key, length, deterministic)
        tally, sums = count(tally, trajectory)
        return (state, tally, key), (trajectory, sums), faults

    state, faults = jax.jit(partial(device.start, worlds, models, count=worlds.count))(jax.random.fold_in(key, 2))
    raise_first(jax.device_get(faults))
    carry = (state, Tally.zeros(worlds.spec, worlds.count), key)
    while True:
        carry, played, faults = rollout(weights, *carry)
        raise_first(jax.device_get(faults))
        yield played


def _on_host(
    worlds: HostWorlds, collector: HostCollector, players_for: Callable[[WorldSpec], Players], key: jax.Array
) -> Iterator[tuple[Trajectory, Tally]]:
    tally = None
    for number in counter():
        trajectory = collector.collect(players_for, jax.random.fold_in(key, number))
        tally, sums = jax.jit(count)(
            grown(tally, jax.eval_shape(lambda: Tally.zeros(worlds.spec, worlds.count))), trajectory
        )
        yield trajectory, sums
