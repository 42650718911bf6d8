"""Small worlds written against the public contract alone."""

import jax
import jax.numpy as jnp
from gymnasium import spaces

import jaxrl


class Recall(jaxrl.SlotEnv):
    """An agent is shown one of three cues at birth, must name it on its fourth decision, and then dies."""

    capacity = 4
    observation_space = spaces.Box(0, 1, (4,))
    action_space = spaces.Discrete(3)

    def reset(self, key, params):
        state = {"age": jnp.full(4, -1), "cue": jnp.zeros(4, int), "tick": 0}
        return state, self._timestep(state, jnp.zeros(4))

    def step(self, key, state, action, params):
        luck = jax.random.uniform(key, (2, 4))
        asked, born = state["age"] == 3, (state["age"] < 0) & (luck[0] < 0.5)
        reward = jnp.where(state["age"] < 0, jnp.where(born, 0, jnp.nan), asked & (action == state["cue"]))
        state = {
            "age": jnp.where(born, 0, jnp.where(asked | (state["age"] < 0), -1, state["age"] + 1)),
            "cue": jnp.where(born, (luck[1] * 3).astype(int), state["cue"]),
            "tick": state["tick"] + 1,
        }
        return state, self._timestep(state, reward)

    def _timestep(self, state, reward):
        age = state["age"][:, None]
        obs = jnp.concatenate([jax.nn.one_hot(state["cue"], 3) * (age == 0), age == 3], axis=1)
        return jaxrl.TimeStep(jnp.where(age >= 0, obs, jnp.nan), reward, state["age"] >= 0, done=False)


class Clock(jaxrl.SlotEnv):
    """Two agents who see the time. `change(timestep, tick, action)` bends each TimeStep."""

    capacity = 2
    observation_space = spaces.Box(0, 100, (3,))
    action_space = spaces.MultiDiscrete([3, 2])

    def __init__(self, change=lambda step, tick, action: step, **attributes):
        self.change = change
        vars(self).update(attributes)

    def reset(self, key, params):
        return 0, self._timestep(0, None)

    def step(self, key, state, action, params):
        return state + 1, self._timestep(state + 1, action)

    def _timestep(self, tick, action):
        step = jaxrl.TimeStep(jnp.full((2, 3), tick, float), jnp.ones(2), jnp.ones(2, bool), done=tick >= 50)
        return self.change(step, tick, action)
