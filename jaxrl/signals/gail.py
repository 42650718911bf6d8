"""Generative adversarial imitation (Ho and Ermon, 2016)."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from gymnasium import spaces

from jaxrl.arrays.packed import take
from jaxrl.config.signals import GailConfig
from jaxrl.demos.demonstrations import Demonstrations
from jaxrl.policy.model import Model, Weights
from jaxrl.signals.intrinsic import Embedder
from jaxrl.signals.signal import Signal, Transitions
from jaxrl.slots.actions import Action
from jaxrl.slots.events import Obs
from jaxrl.slots.spaces import split

Seen = tuple[Obs, jax.Array]  # the prepared observation, and the action as one vector
_PENALTY = 0.5


class Gail(Signal):
    """A discriminator tells the expert's decisions from the policy's, which earns -log(1 - D) for fooling it.

    It sees observations as the policy does, and has no memory.
    """

    name = "gail"

    def __init__(self, model: Model, config: GailConfig) -> None:
        self._model, self._uses_actions, self.learning_rate = model, config.use_actions, config.learning_rate
        self._graph = nnx.graphdef(nnx.eval_shape(lambda: self._build(nnx.Rngs(0))))

    def init(self, key: jax.Array, observation_space: spaces.Space, action_space: spaces.Space) -> Any:
        return {"params": nnx.to_pure_dict(nnx.state(self._build(nnx.Rngs(key))))}

    def rewards(self, state: Any, weights: Weights, batch: Transitions) -> jax.Array:
        return jax.nn.softplus(self._logits(state, self._of_policy(weights, batch)))

    def losses(
        self, state: Any, weights: Weights, batch: Transitions, demos: Demonstrations, key: jax.Array
    ) -> jax.Array:
        """`[decision]`. Each of the policy's is set against one of the expert's."""
        expert = take(demos, jax.random.randint(key, batch.valid.shape, 0, len(demos)))
        ours = self._loss(state, self._of_policy(weights, batch), sign=1)
        return ours + self._loss(state, self._seen(weights, expert.obs, expert.action), sign=-1)

    def _loss(self, state: Any, seen: Seen, sign: int) -> jax.Array:
        """With a penalty on the slope (Mescheder et al., 2018). A sharp border would leave the reward flat."""
        obs, action = seen
        floats = {name: part for name, part in obs.items() if jnp.issubdtype(part.dtype, jnp.floating)}
        logits, back = jax.vjp(lambda floats: self._logits(state, (obs | floats, action)), floats)
        slopes = jax.tree.leaves(back(jnp.ones_like(logits)))
        return jax.nn.softplus(sign * logits) + _PENALTY * sum(
            jnp.square(one).reshape(len(one), -1).sum(1) for one in slopes
        )

    def _build(self, rngs: nnx.Rngs) -> Embedder:
        layout = self._model.group.actions
        return Embedder(
            self._model, 1, 0.1, rngs, beside=self._uses_actions * (layout.mask_width + layout.continuous_size)
        )

    def _logits(self, state: Any, seen: Seen) -> jax.Array:
        return nnx.merge(self._graph, state["params"])(*seen)[:, 0]

    def _of_policy(self, weights: Weights, batch: Transitions) -> Seen:
        group = self._model.group
        return self._seen(
            weights, split(group.observation_space, batch.obs, "obs"), group.actions.from_env(batch.action)
        )

    def _seen(self, weights: Weights, obs: Obs, action: Action) -> Seen:
        vector = self._model.group.actions.as_vector(action)
        return self._model.prepare(weights, obs), vector if self._uses_actions else vector[:, :0]
