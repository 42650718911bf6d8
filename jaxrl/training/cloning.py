"""Learning one group's policy from demonstrations alone, for as long as it improves on held-out lives."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.arrays.packed import take
from jaxrl.config.schema import PPOConfig
from jaxrl.demos.demonstrations import Demonstrations
from jaxrl.policy.model import Model, Params, Weights
from jaxrl.ppo.hyper import Hyper
from jaxrl.ppo.optimizer import OptimizerState, apply_gradients, init_optimizer
from jaxrl.rollout.summary import Metrics
from jaxrl.signals.cloning import Fit, Walk, new_walk, replay, walk_on

_HELD_OUT = 0.2
_FEWEST_STEPS, _MOST_EPOCHS = 20, 200  # an epoch of few demonstrations passes over them more than once
_PATIENCE, _SLOWINGS, _SLOWING, _PROGRESS = 8, 2, 0.3, 0.998
_SMALLEST_MINIBATCH, _LEAST_STD = 256, 0.05
_CHUNK = 1024  # decisions at once, outside the gradient steps
_Learning = tuple[Params, OptimizerState, Walk]


class Epoch(NamedTuple):
    metrics: Metrics
    best: tuple[Weights, Metrics]  # so far


def hold_out(demos: Demonstrations, seed: int) -> tuple[Demonstrations, Demonstrations]:
    """Whole lives, since neighbouring decisions are nearly the same. A lone life gives up its end."""
    life = np.cumsum(demos.born) - 1
    if life[-1] == 0:
        is_held = np.arange(len(demos)) >= len(demos) - math.ceil(_HELD_OUT * len(demos))
        return demos.where(~is_held), demos.where(is_held).replace(born=np.arange(is_held.sum()) == 0)
    is_held = np.random.default_rng(seed).permutation(life[-1] + 1)[life] < math.ceil(_HELD_OUT * (life[-1] + 1))
    return demos.where(~is_held), demos.where(is_held)


def with_moments_of(demos: Demonstrations, model: Model, weights: Weights) -> Weights:
    moments = dict(weights.obs_moments)
    for name in moments.keys() & demos.obs.keys():
        merge = jax.jit(lambda old, part, counts, name=name: old.merge(model.inputs[name].observe(part, counts)))
        for start in range(0, len(demos), _CHUNK):
            index = np.arange(start, start + _CHUNK)
            moments[name] = merge(moments[name], demos.obs[name].take(index, 0, mode="clip"), index < len(demos))
    return weights.replace(obs_moments=moments)


def epochs(
    model: Model, weights: Weights, ppo: PPOConfig, learnt: Demonstrations, held: Demonstrations, key: jax.Array
) -> Iterator[Epoch]:
    """When the held-out loss stops falling, it goes back to the best weights and slows down. The third time it ends."""
    length = ppo.sequence_length if model.is_recurrent else 1
    rows = max(min(max(len(learnt) // 8, _SMALLEST_MINIBATCH), ppo.minibatch_size, len(learnt)) // length, 1)
    steps = max(len(learnt) // (rows * length), _FEWEST_STEPS)
    train, judge = jax.jit(partial(_epoch, model, length, steps)), Judge(model, held)
    state, on_device = (
        (weights.params, init_optimizer(weights.params), new_walk(model, rows, key)),
        jax.device_put(learnt),
    )
    best, lowest, waited, slowed = None, math.inf, 0, 0
    for number in range(_MOST_EPOCHS):
        hyper = Hyper.at(0, ppo).replace(learning_rate=np.float32(ppo.learning_rate * _SLOWING**slowed))
        state, loss = train(weights, state, on_device, hyper, jax.random.fold_in(key, number))
        judged, figures = judge(weights.replace(params=state[0]))
        waited = 0 if figures["held_out/loss"] < _PROGRESS * lowest else waited + 1
        if best is None or figures["held_out/loss"] < lowest:
            best, lowest = (judged, figures), figures["held_out/loss"]
        yield Epoch({"loss": float(loss), "learning_rate": float(hyper.learning_rate)} | figures, best)
        if waited == _PATIENCE:
            if slowed == _SLOWINGS:
                return
            state, waited, slowed = (best[0].params, state[1], state[2]), 0, slowed + 1


def _epoch(
    model: Model,
    length: int,
    steps: int,
    weights: Weights,
    state: _Learning,
    demos: Demonstrations,
    hyper: Hyper,
    key: jax.Array,
) -> tuple[_Learning, jax.Array]:
    def step(state: _Learning, key: jax.Array) -> tuple[_Learning, jax.Array]:
        params, optimizer, walk = state
        (loss, walk), grads = jax.value_and_grad(
            lambda params: walk_on(model, weights.replace(params=params), demos, walk, length, key), has_aux=True
        )(params)
        return (*apply_gradients(params, optimizer, grads, hyper, jnp.isfinite(loss))[:2], walk), loss

    state, losses = jax.lax.scan(step, state, jax.random.split(key, steps))
    return state, losses.mean()


class Judge:
    """Replays each held-out life from its birth, and sets the policy beside the best constant action for them."""

    def __init__(self, model: Model, held: Demonstrations) -> None:
        self._model, self._held, self._index = (
            model,
            held,
            _side_by_side(held.born if model.is_recurrent else np.ones(len(held), bool)),
        )
        self._on_device, self._replay = jax.device_put(held), jax.jit(self._replay_all)

    def __call__(self, weights: Weights) -> tuple[Weights, Metrics]:
        """The weights come back with the spread of continuous actions that their errors have."""
        fit = jax.tree.map(lambda array: np.asarray(array)[self._index >= 0], self._replay(weights, self._on_device))
        layout, action, figures = self._model.group.actions, self._held.action, {"loss": fit.loss.mean()}
        if layout.branches:
            commonest = np.unique(action.discrete, axis=0, return_counts=True)[1].max()
            figures |= {"accuracy": fit.is_right.mean(), "constant_accuracy": commonest / len(self._held)}
        if layout.continuous_size:
            radius, spread = layout.continuous_scale()[1], np.sqrt(np.square(fit.error).mean(0))
            figures |= {"error": _rms(radius * spread), "constant_error": _rms(radius * action.continuous.std(0))}
            weights = weights.replace(params=weights.params | {"log_std": np.log(np.maximum(spread, _LEAST_STD))})
        return weights, {f"held_out/{name}": float(value) for name, value in figures.items()}

    def _replay_all(self, weights: Weights, held: Demonstrations) -> Fit:
        def chunk(memory: jax.Array, index: jax.typing.ArrayLike) -> tuple[jax.Array, Fit]:
            return replay(self._model, weights, take(held, jnp.maximum(index, 0)), memory)[::-1]

        return jax.lax.scan(chunk, self._model.blank_memory(self._index.shape[-1:]).actor, self._index)[1]


def _side_by_side(born: np.ndarray) -> np.ndarray:
    """`[chunk, step, row]`: rows of whole lives, about equally long, and then -1."""
    starts, side = np.flatnonzero(born), math.isqrt(_CHUNK)
    cuts = np.unique(starts[np.searchsorted(starts, np.arange(side) * len(born) / side, "right") - 1])
    ends = np.append(cuts[1:], len(born))
    index = cuts + np.arange(math.ceil((ends - cuts).max() / side) * side)[:, None]
    return np.where(index < ends, index, -1).reshape(-1, side, len(cuts))


def _rms(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).mean())
