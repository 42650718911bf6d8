"""The protocol that every signal implements, built-in or the user's. The learner knows signals only through it."""

from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

import chex
import jax
from flax import struct

from jaxrl.demos.recording import Demonstrations
from jaxrl.policy.model import Weights
from jaxrl.signals.transitions import Experience, Transitions

State = TypeVar("State", bound=chex.ArrayTree)
States = dict[str, chex.ArrayTree]  # by signal
Bonuses = dict[str, jax.Array]  # by signal: `[1 + time, world, slot]`, and 0 where no decision is ready
PARAMS = "params"


class Context(NamedTuple):
    """What a signal may need besides its state and the decisions."""

    weights: Weights  # the policy's. In `loss`, gradients flow into them
    key: jax.Array  # differs by signal, update and gradient step, but not by device
    strength: chex.Numeric  # at this point of the run; 1 for a signal that is not in the config
    demos: Demonstrations | None  # if the signal's config names any
    gae_lambda: chex.Numeric


class Advantage(NamedTuple):
    """From a signal with a critic of its own. Arrays are `[1 + time, world, slot]`, and 0 where none is ready."""

    advantage: jax.Array  # in standard deviations of the world's returns
    target: jax.Array  # for the signal's critic; `loss` gets it back
    reward: jax.Array  # only logged


class PolicyOutputs(struct.PyTreeNode):
    """The `policy` that `Signal.loss` gets: the network's outputs for each decision. Gradients flow through them.

    It has the fields of an `Inspection` and those below. Each array's first axis is the decision.

    Attributes:
        log_prob: The log-probability of the action that was taken.
        entropy: The entropy of the action distribution.
        features: The input of the actor's head, which is the encoder's output plus the memory's.
    """

    probabilities: list[jax.Array]
    mean: jax.Array
    std: jax.Array
    value: jax.Array
    log_prob: jax.Array
    entropy: jax.Array
    features: jax.Array


class Minibatch(NamedTuple):
    """PPO's minibatch, as a signal's loss sees it. Arrays lead with `[decision]`."""

    transitions: Transitions
    policy: PolicyOutputs
    target: jax.Array | None  # from the signal's own `advantage`, if it defines one


class LearningSignal(Generic[State]):
    """One group's signal. Each update calls the methods after `init` in order, skipping those that are not defined.

    The state is arrays, which have to stay equal on all devices. If it is a dict, `loss` trains its entry `"params"`.
    """

    learning_rate: float | None = None  # for `"params"`; by default the policy's

    def defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(LearningSignal, method)

    def init(self, key: jax.Array) -> State:
        raise NotImplementedError

    def update(self, state: State, experience: Experience, context: Context) -> State:
        """The state after it has seen a rollout."""
        return state

    def reward(self, state: State, experience: Experience, context: Context) -> jax.Array:
        """`[1 + time, world, slot]`: added to each decision's own reward, before the returns are computed."""
        raise NotImplementedError

    def advantage(self, state: State, experience: Experience, context: Context) -> Advantage:
        """Added to the world's advantage, before that is standardised."""
        raise NotImplementedError

    def loss(self, state: State, batch: Minibatch, context: Context) -> tuple[jax.Array, State]:
        """`[decision]` losses, whose mean over the valid ones is added to PPO's, and the state for the next step."""
        raise NotImplementedError


Signals = Mapping[str, LearningSignal[chex.ArrayTree]]  # by name


class SignalOutputs(NamedTuple):
    """What a group's signals made of a rollout, and the inputs that their losses still need. Dicts are by signal."""

    states: States
    rewards: Bonuses
    advantages: dict[str, Advantage]
    experience: Experience
    contexts: Mapping[str, Context]


def run_signals(
    signals: Signals, states: States, experience: Experience, contexts: Mapping[str, Context]
) -> SignalOutputs:
    """Call `update`, `reward` and `advantage`. PPO calls `loss` later, on each minibatch."""
    updated, rewards, advantages = {}, {}, {}
    for name, signal in signals.items():
        updated[name] = signal.update(states[name], experience, contexts[name])
        if signal.defines("reward"):
            rewards[name] = signal.reward(updated[name], experience, contexts[name])
        if signal.defines("advantage"):
            advantages[name] = signal.advantage(updated[name], experience, contexts[name])
    return SignalOutputs(updated, rewards, advantages, experience, contexts)


def trained_part(state: chex.ArrayTree) -> list[jax.Array]:
    return jax.tree.leaves(state.get(PARAMS)) if isinstance(state, dict) else []


def with_trained_part(state: chex.ArrayTree, arrays: list[jax.Array]) -> chex.ArrayTree:
    if not (arrays and isinstance(state, dict)):
        return state
    return state | {PARAMS: jax.tree.unflatten(jax.tree.structure(state[PARAMS]), arrays)}
