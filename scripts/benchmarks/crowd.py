"""A world that costs almost nothing, and whose occupancy is a parameter."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from gymnasium import spaces

import jaxrl

PERIOD = 240  # ticks from one birth in a slot to the next
FEATURES = 32


class Crowd(jaxrl.SlotEnv):
    """Each slot holds a life for the first `params["occupancy"]` of its period. The periods are staggered."""

    observation_space = spaces.Box(-1, 1, (FEATURES,))
    action_space = spaces.Discrete(5)

    def __init__(self, slots: int = 24) -> None:
        self.capacity = self.slots = slots

    def reset(self, key: jax.Array, params: Mapping[str, jax.Array]) -> tuple[jax.Array, jaxrl.TimeStep]:
        tick = jax.random.randint(key, (), 0, PERIOD)
        return tick, self._timestep(tick, jnp.zeros(self.slots), params)

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array, params: Mapping[str, jax.Array]
    ) -> tuple[jax.Array, jaxrl.TimeStep]:
        return state + 1, self._timestep(state + 1, action == state % 5, params)

    def _timestep(self, tick: jax.Array, reward: jax.Array, params: Mapping[str, jax.Array]) -> jaxrl.TimeStep:
        age = (tick + jnp.arange(self.slots) * PERIOD // self.slots) % PERIOD
        obs = ((age[:, None] + tick * jnp.arange(FEATURES)) & 15) / 8 - 1
        return jaxrl.TimeStep(obs, reward, age < jnp.round(params["occupancy"] * PERIOD), done=False, born=age == 0)
