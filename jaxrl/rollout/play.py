"""Playing without learning, as evaluation and `check` do."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

from jaxrl.config.schema import NetworkConfig
from jaxrl.envs.jax_worlds import JaxWorlds
from jaxrl.policy.model import Model, Weights
from jaxrl.rollout import device
from jaxrl.rollout.tally import Tally, count
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.slots.faults import raise_first
from jaxrl.slots.spec import GroupSpec

Players = dict[str, tuple[Model, Weights]]


def random_player(group: GroupSpec) -> tuple[Model, Weights]:
    """A network of zeros: uniform over the allowed actions, and a unit Gaussian over continuous ones."""
    model = Model(group, NetworkConfig(hidden=1, memory="none", normalize_observations=False))
    return model, jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), model.weight_types())


def play(
    worlds: JaxWorlds, players: Players, seed: int, num_worlds: int, length: int, deterministic: bool = False
) -> Iterator[tuple[Trajectory, Tally]]:
    """Rollouts of `length` ticks without end, each with its tally after every tick."""
    models = {name: model for name, (model, _) in players.items()}
    weights = jax.device_put({name: own for name, (_, own) in players.items()})
    key = jax.random.fold_in(jax.random.key(seed), 1)  # other worlds than training met with this seed

    @jax.jit
    def rollout(weights: dict[str, Weights], state: device.PlayState, tally: Tally, key: jax.Array) -> tuple:
        key, play_key = jax.random.split(key)
        state, trajectory, faults = device.collect(worlds, models, weights, state, play_key, length, deterministic)
        tally, sums = count(tally, trajectory)
        return (state, tally, key), (trajectory, sums), faults

    state, faults = jax.jit(partial(device.start, worlds, models, count=num_worlds))(jax.random.fold_in(key, 2))
    raise_first(jax.device_get(faults))
    carry = (state, Tally.zeros(worlds.spec, num_worlds), key)
    while True:
        carry, played, faults = rollout(weights, *carry)
        raise_first(jax.device_get(faults))
        yield played
