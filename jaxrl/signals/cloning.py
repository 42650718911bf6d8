"""Behavioural cloning with memory: the loss, and the walk through the demonstrations that feeds it.

Rows are cut from the lives end to end, as from a rollout. No memory was stored with a demonstration, so each row goes
on where it ended in the last gradient step, with the memory that it had there.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium import spaces

from jaxrl.arrays.packed import take
from jaxrl.demos.demonstrations import Demonstrations
from jaxrl.policy.model import Model, Weights
from jaxrl.signals.signal import Signal

Walk = dict[str, jax.Array]  # each row's `place` and `memory`
_SPREAD = (
    0.5  # in which a continuous action's error counts. The policy's own would shrink to nothing on an exact expert
)
_LEAST_SPREAD = 0.2  # PPO still has to explore
_ROWS, _WITHOUT_MEMORY = 16, 256  # in a gradient step of PPO


class Fit(NamedTuple):
    """Arrays lead with `[step, row]`."""

    loss: jax.Array
    is_right: jax.Array  # the likeliest action is the demonstrated one, in every branch
    error: jax.Array  # [..., dimension] of the mean
    spread_loss: jax.Array  # it is least where the policy's spread is that of its errors, but for a floor


def replay(model: Model, weights: Weights, rows: Demonstrations, memory: jax.Array) -> tuple[Fit, jax.Array]:
    """`rows` lead with `[step, row]`, and go on from `memory`. Also gives the memory after them."""
    is_first = (jnp.arange(len(rows)) == 0)[:, None]
    stored = jnp.where((is_first & ~rows.born)[..., None], memory, 0)
    distribution, memory = model.replay_actor(weights, rows.obs, rows.mask, stored, is_first | rows.born)
    error = distribution.mean - rows.action.continuous
    loss = 0.5 * jnp.square(error / _SPREAD).sum(-1) - distribution.log_prob_of_choices(rows.action.discrete)
    wanted = jax.lax.stop_gradient(jnp.square(error)) + _LEAST_SPREAD**2
    log_ratio = distribution.log_std - jnp.log(_LEAST_SPREAD)
    spread_loss = (log_ratio + 0.5 * (wanted * jnp.exp(-2 * distribution.log_std) - 1)).sum(-1)
    return Fit(loss, (distribution.mode().discrete == rows.action.discrete).all(-1), error, spread_loss), memory


def new_walk(model: Model, rows: int, key: jax.Array) -> Walk:
    return {"place": jax.random.randint(key, (rows,), 0, 2**30, jnp.int32), "memory": model.blank_memory((rows,)).actor}


def walk_on(
    model: Model, weights: Weights, demos: Demonstrations, walk: Walk, length: int, key: jax.Array
) -> tuple[jax.Array, Walk]:
    """The mean loss of the next rows. Without memory there is nothing to go on from, and they are drawn afresh."""
    place = walk["place"] if model.is_recurrent else new_walk(model, len(walk["place"]), key)["place"]
    index = (place + jnp.arange(length)[:, None]) % len(demos)
    fit, memory = replay(model, weights, take(demos, index), walk["memory"])
    return (fit.loss + fit.spread_loss).mean(), {
        "place": (index[-1] + 1).astype(jnp.int32),
        "memory": jax.lax.stop_gradient(memory),
    }


class Cloning(Signal):
    name = "cloning"

    def __init__(self, model: Model, length: int) -> None:
        self._model, self._length = model, length if model.is_recurrent else 1

    def init(self, key: jax.Array, observation_space: spaces.Space, action_space: spaces.Space) -> Any:
        return new_walk(self._model, _ROWS if self._model.is_recurrent else _WITHOUT_MEMORY, key)

    def step(
        self, walk: Any, weights: Weights, demos: Demonstrations, strength: Any, key: jax.Array
    ) -> tuple[jax.Array, Walk]:
        """Once it has faded, it costs nothing."""
        loss, walk = jax.lax.cond(
            strength > 0,
            lambda: walk_on(self._model, weights, demos, walk, self._length, key),
            lambda: (jnp.zeros((), jnp.float32), walk),
        )
        return strength * loss, walk
