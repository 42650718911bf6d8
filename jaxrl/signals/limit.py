"""A bound on the mean cost of a life, by PPO-Lagrangian with a PI controller (Stooke et al., 2020)."""

import math
from functools import partial
from typing import TypedDict

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrl.arrays.moments import Moments
from jaxrl.policy.model import Model, Params, Weights, preserve_values, to_reward_units, value_scale
from jaxrl.policy.network import Head
from jaxrl.signals.protocol import Advantage, Context, LearningSignal, Minibatch
from jaxrl.signals.transitions import Experience, Transitions
from jaxrl.slots.spaces import split

PREFIX = "limit_"  # of the signal's name, before the cost's
MAX_MULTIPLIER = 100.0
_MIN_MULTIPLIER, _FIRST_MULTIPLIER = 0.01, 0.3
_PROPORTIONAL, _INTEGRAL = 3.0, 0.15  # gains, from the relative excess to the multiplier's logarithm
_FORGETTING = 0.3  # of the earlier lives, in an update in which all lives end
_MIN_UNIT = 0.1  # standard deviations of a life's cost, in which the excess over a bound near 0 is measured


class LimitState(TypedDict):
    params: Params  # of the cost's critic
    returns: Moments  # of the discounted costs in the whole run, which are the unit of the critic and the multiplier
    lives: Moments  # of the sums of the latest lives
    integral: jax.Array
    multiplier: jax.Array


class Limit(LearningSignal[LimitState]):
    """The policy's advantage is lowered by the cost's, times a multiplier that follows the excess over the bound.

    With a multiplier of 1, a standard deviation of the cost's returns weighs as much as one of the world's. The
    controller sets its logarithm from the relative excess. So nothing depends on the scale of costs or of rewards.
    An integral alone would make the policy and the multiplier circle each other, and the proportional term damps that.

    The critic reads the features of the actor, memory included.
    """

    def __init__(self, model: Model, name: str, bound: float) -> None:
        self._model, self._name, self._bound = model, name, bound
        self._graph = nnx.graphdef(nnx.eval_shape(lambda: self._critic(nnx.Rngs(0))))

    def init(self, key: jax.Array) -> LimitState:
        return {
            "params": nnx.to_pure_dict(nnx.state(self._critic(nnx.Rngs(key)))),
            "returns": Moments.empty(()),
            "lives": Moments.empty(()),
            "integral": jnp.float32(math.log(_FIRST_MULTIPLIER)),
            "multiplier": jnp.float32(_FIRST_MULTIPLIER),
        }

    def update(self, state: LimitState, experience: Experience, context: Context) -> LimitState:
        """The controller slows down where lives are long, since a change shows only once they have ended."""
        costs = experience.costs
        assert costs is not None
        sums = experience.discounted_sum(costs.by_name[self._name], costs.discount)
        returns = state["returns"].merge(Moments.of(sums, experience.ready).pooled())
        params = state["params"] | {"output": preserve_values(state["params"]["output"], state["returns"], returns)}

        ended = costs.life_sums[self._name]
        lifetimes = jnp.minimum(ended.count / jnp.maximum(experience.population, 1), 1)
        lives = (
            state["lives"].replace(count=state["lives"].count * (1 - _FORGETTING * jnp.sqrt(lifetimes))).merge(ended)
        )
        unit = jnp.maximum(abs(self._bound), _MIN_UNIT * jnp.sqrt(lives.variance))
        excess = jnp.where(lives.count > 0, jnp.clip((lives.mean - self._bound) / (unit + 1e-30), -1, 1), 0)
        low, high = math.log(_MIN_MULTIPLIER), math.log(MAX_MULTIPLIER)
        integral = jnp.clip(state["integral"] + _INTEGRAL * jnp.sqrt(lifetimes) * excess, low, high)
        multiplier = jnp.exp(jnp.minimum(integral + _PROPORTIONAL * excess, high))
        return {"params": params, "returns": returns, "lives": lives, "integral": integral, "multiplier": multiplier}

    def advantage(self, state: LimitState, experience: Experience, context: Context) -> Advantage:
        costs = experience.costs
        assert costs is not None
        values = experience.map_with_memory(partial(self._values, state, context.weights), (2,))
        cost, (value, next_value) = costs.by_name[self._name], jnp.moveaxis(values, -1, 0)
        errors = cost + costs.discount * next_value - value
        advantage = experience.discounted_sum(errors, costs.discount * context.gae_lambda**costs.gaps)
        weighted = -state["multiplier"] * advantage / value_scale(state["returns"])
        return Advantage(weighted, value + advantage, jnp.where(experience.ready, -cost, 0))

    def loss(self, state: LimitState, batch: Minibatch, context: Context) -> tuple[jax.Array, LimitState]:
        assert batch.target is not None
        error = (self._value(state, batch.policy.features) - batch.target) / value_scale(state["returns"])
        return 0.25 * jnp.square(error), state

    def _values(self, state: LimitState, weights: Weights, batch: Transitions, memory: jax.Array) -> jax.Array:
        """`[decision, 2]`: the value of each decision, and that of what follows it."""
        tower, values = self._model.network(weights).tower, []
        for obs in (batch.obs, batch.next_obs):
            parts = split(self._model.group.observation_space, obs, "obs")
            memory, features = tower(self._model.prepare(weights, parts), memory, None)
            values.append(self._value(state, features.astype(jnp.float32)))
        return jnp.stack([values[0], jnp.where(batch.terminated, 0, values[1])], axis=-1)

    def _value(self, state: LimitState, features: jax.Array) -> jax.Array:
        return to_reward_units(nnx.merge(self._graph, state["params"])(features)[:, 0], state["returns"])

    def _critic(self, rngs: nnx.Rngs) -> Head:
        return Head(self._model.feature_size, self._model.config.hidden, 1, 0.0, rngs, has_norm=True)
