"""A group's policy as pure functions of its `Weights`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, struct
from gymnasium import spaces

from jaxrl.config.schema import Config, NetworkConfig
from jaxrl.policy.distribution import Distribution
from jaxrl.policy.network import Memory, Network
from jaxrl.policy.normalize import normalize_obs, preserve_values, to_reward_units
from jaxrl.slots.events import Obs
from jaxrl.slots.moments import Moments
from jaxrl.slots.spaces import shape_of
from jaxrl.slots.spec import GroupSpec, WorldSpec

Params = dict[str, Any]  # nested dicts of arrays


class Weights(struct.PyTreeNode):
    """All that a policy has learnt. Nothing here depends on the number of slots or worlds."""

    params: Params
    obs_moments: dict[str, Moments]
    value_moments: Moments


class Model:
    """The static half of a policy: its architecture."""

    def __init__(self, group: GroupSpec, config: NetworkConfig) -> None:
        self.group, self.config = group, config
        network = nnx.eval_shape(lambda: Network(group, config, nnx.Rngs(0)))
        self._graph, state = nnx.split(network)
        self._param_types = nnx.to_pure_dict(state)
        critic_size = network.critic_tower.memory_size if network.critic_tower else 0
        self._memory_sizes = (network.tower.memory_size, critic_size)
        self.is_recurrent = network.tower.memory_size > 0

    def init(self, key: jax.Array) -> Weights:
        params = nnx.to_pure_dict(nnx.state(Network(self.group, self.config, nnx.Rngs(key))))
        return Weights(params, *self._empty_moments())

    def weight_types(self) -> Weights:
        """The shapes and types that `init` gives, without computing anything."""
        return Weights(self._param_types, *jax.eval_shape(self._empty_moments))

    def _empty_moments(self) -> tuple[dict[str, Moments], Moments]:
        of_obs = {
            name: Moments.empty(shape_of(space))
            for name, space in self.group.inputs.items()
            if self.config.normalize_observations and isinstance(space, spaces.Box)
        }
        return of_obs, Moments.empty((2,))

    def blank_memory(self, batch: tuple[int, ...]) -> Memory:
        return Memory(*(jnp.zeros((*batch, size), jnp.float32) for size in self._memory_sizes))

    def apply(
        self, weights: Weights, obs: Obs, mask: jax.Array, memory: Memory, reload: jax.Array | None = None
    ) -> tuple[Distribution, jax.Array, Memory]:
        """The one policy step: the action distribution, `[..., 2]` values in reward units, and new memory.

        Arrays lead with `[agent]`; or, to replay packed rows, with `[step, row]`, where `reload` marks the
        steps that start from their own stored `memory`.
        """
        network = nnx.merge(self._graph, weights.params)
        distribution, values, memory = network(normalize_obs(obs, weights.obs_moments), mask, memory, reload)
        return distribution, to_reward_units(values, weights.value_moments), memory

    def apply_actor(
        self, weights: Weights, obs: Obs, mask: jax.Array, memory: jax.Array
    ) -> tuple[Distribution, jax.Array]:
        """The step without the critic, and so without its inputs or its memory."""
        network = nnx.merge(self._graph, weights.params)
        memory, features = network.tower(normalize_obs(obs, weights.obs_moments), memory, None)
        return network.decide(features, mask), memory


def build_models(spec: WorldSpec, config: Config) -> dict[str, Model]:
    return {name: Model(group, config.for_group(name).network) for name, group in spec.groups.items()}


def with_value_moments(weights: Weights, moments: Moments) -> Weights:
    """New value moments, with the same predictions."""
    critic = weights.params["critic"]
    output = preserve_values(critic["output"], weights.value_moments, moments)
    return weights.replace(params=weights.params | {"critic": critic | {"output": output}}, value_moments=moments)
