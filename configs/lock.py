"""A combination lock: a world with a sparse reward and one parameter, for lock.yaml."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from gymnasium import spaces

import jaxrl

KEYS = (3, 0, 5, 1, 2, 4)  # the right one for each symbol


class State(NamedTuple):
    symbol: jax.Array
    turns: jax.Array


class Lock(jaxrl.SlotEnv):
    """`params["length"]` right keys in a row open it and earn 1. A wrong key ends the attempt with nothing."""

    capacity = 1
    observation_space = spaces.Discrete(len(KEYS))
    action_space = spaces.Discrete(len(KEYS))

    def reset(self, key: jax.Array, params: Mapping[str, jax.Array]) -> tuple[State, jaxrl.TimeStep]:
        return _show(key, turns=jnp.array(0), opened=jnp.array(False), jammed=jnp.array(False))

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: Mapping[str, jax.Array]
    ) -> tuple[State, jaxrl.TimeStep]:
        is_right, turns = action[0] == jnp.array(KEYS)[state.symbol], state.turns + 1
        return _show(key, turns, opened=is_right & (turns >= params["length"]), jammed=~is_right)


def _show(key: jax.Array, turns: jax.Array, opened: jax.Array, jammed: jax.Array) -> tuple[State, jaxrl.TimeStep]:
    symbol = jax.random.randint(key, (), 0, len(KEYS))
    step = jaxrl.TimeStep(symbol[None], opened[None], jnp.ones(1, bool), opened | jammed, stats={"opened": opened})
    return State(symbol, turns), step
