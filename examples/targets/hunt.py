"""A world in which an action picks one of the others, whose number varies."""

import jax
import jax.numpy as jnp
from gymnasium import spaces

import jaxrl

ROOM, TICKS = 32, 20


class Hunt(jaxrl.SlotEnv):
    """Up to `most` prey appear on each tick. A shot pays its prey's worth, less its distance.

    The last action holds fire. The reward is 1 less what the best choice would have added, so a life earns at most 20.
    """

    capacity = 1
    observation_space = spaces.Dict({"prey": spaces.Box(0, 1, (ROOM, 2))})
    action_space = spaces.Dict({"target": spaces.Discrete(ROOM + 1)})

    def __init__(self, most: int = 8) -> None:
        self.most = most

    def reset(self, key: jax.Array, params: object) -> tuple[tuple, jaxrl.TimeStep]:
        return self._show(key, jnp.int32(0), jnp.zeros(1))

    def step(self, key: jax.Array, state: tuple, action: dict, params: object) -> tuple[tuple, jaxrl.TimeStep]:
        tick, prey = state
        pay = jnp.append(jnp.where(prey.any(-1), prey[:, 0] - prey[:, 1], -1), 0)
        return self._show(key, tick + 1, 1 + pay[action["target"]] - pay.max())

    def _show(self, key: jax.Array, tick: jax.Array, reward: jax.Array) -> tuple[tuple, jaxrl.TimeStep]:
        count_key, prey_key = jax.random.split(key)
        is_present = jnp.arange(ROOM) < jax.random.randint(count_key, (), 1, self.most + 1)
        prey = jax.random.uniform(prey_key, (ROOM, 2), minval=0.01) * is_present[:, None]
        return (tick, prey), jaxrl.TimeStep({"prey": prey[None]}, reward, jnp.ones(1, bool), tick >= TICKS)
