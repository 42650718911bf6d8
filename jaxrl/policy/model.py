"""A group's policy as pure functions of its `Weights`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, struct

from jaxrl.config.schema import Config, NetworkConfig
from jaxrl.errors import ConfigError
from jaxrl.policy import teammates
from jaxrl.policy.distribution import Distribution
from jaxrl.policy.inputs import ATTENTION, Input, plan_inputs
from jaxrl.policy.network import Memory, Network
from jaxrl.policy.normalize import preserve_values, to_reward_units
from jaxrl.slots.events import Obs
from jaxrl.slots.moments import Moments
from jaxrl.slots.spec import GroupSpec, WorldSpec

Params = dict[str, Any]  # nested dicts of arrays
Mates = Mapping[str, tuple[int, int]]


class Weights(struct.PyTreeNode):
    """All that a policy has learnt. Nothing here depends on the number of slots or worlds."""

    params: Params
    obs_moments: dict[str, Moments]
    value_moments: Moments


class Model:
    """The static half of a policy: its architecture.

    `mates` holds, for each group that its critic attends over, how many at most and how wide each is seen.
    """

    def __init__(self, group: GroupSpec, config: NetworkConfig, mates: Mates | None = None) -> None:
        self.group, self.config, self.teammates = group, config, dict(sorted((mates or {}).items()))
        lists = {teammates.part_name(name): teammates.list_space(*own) for name, own in self.teammates.items()}
        self.spaces = group.inputs | lists
        self.inputs = plan_inputs(group, config)
        self.inputs |= {name: Input(space, ATTENTION, ATTENTION, is_sequence=True) for name, space in lists.items()}
        network = nnx.eval_shape(lambda: Network(group, self.inputs, config, nnx.Rngs(0)))
        self._graph, state = nnx.split(network)
        self._param_types = nnx.to_pure_dict(state)
        critic_size = network.critic_tower.memory_size if network.critic_tower else 0
        self._memory_sizes = (network.tower.memory_size, critic_size)
        self.is_recurrent = network.tower.memory_size > 0

    def init(self, key: jax.Array) -> Weights:
        params = nnx.to_pure_dict(nnx.state(Network(self.group, self.inputs, self.config, nnx.Rngs(key))))
        return Weights(params, *self._empty_moments())

    def weight_types(self) -> Weights:
        """The shapes and types that `init` gives, without computing anything."""
        return Weights(self._param_types, *jax.eval_shape(self._empty_moments))

    def network(self, weights: Weights) -> Network:
        is_halved = self.config.precision == "bfloat16"
        return nnx.merge(self._graph, jax.tree.map_with_path(_halved, weights.params) if is_halved else weights.params)

    def blank_memory(self, batch: tuple[int, ...]) -> Memory:
        return Memory(*(jnp.zeros((*batch, size), jnp.float32) for size in self._memory_sizes))

    def apply(
        self, weights: Weights, obs: Obs, mask: jax.Array, memory: Memory, reload: jax.Array | None = None
    ) -> tuple[Distribution, jax.Array, Memory]:
        """The one policy step: the action distribution, `[..., 2]` values in reward units, and new memory.

        Arrays lead with `[agent]`; or, to replay packed rows, with `[step, row]`, where `reload` marks the
        steps that start from their own stored `memory`.
        """
        network = self.network(weights)
        distribution, values, memory = network(self._prepare(weights, obs), mask, memory, reload)
        return distribution, to_reward_units(values, weights.value_moments), memory

    def apply_actor(
        self, weights: Weights, obs: Obs, mask: jax.Array, memory: jax.Array
    ) -> tuple[Distribution, jax.Array]:
        """The step without the critic, and so without its inputs or its memory."""
        network = self.network(weights)
        memory, features = network.tower(self._prepare(weights, obs), memory, None)
        return network.decide(features, mask), memory

    def _prepare(self, weights: Weights, obs: Obs) -> Obs:
        moments = weights.obs_moments
        return {name: own.prepare(obs[name], moments.get(name)) for name, own in self.inputs.items() if name in obs}

    def _empty_moments(self) -> tuple[dict[str, Moments], Moments]:
        shapes = {name: own.moments_shape for name, own in self.inputs.items() if self.config.normalize_observations}
        return {name: Moments.empty(shape) for name, shape in shapes.items() if shape is not None}, Moments.empty((2,))


class RandomModel(Model):
    """Uniform over the allowed actions, and a unit Gaussian over continuous ones. It takes no weights."""

    def __init__(self, group: GroupSpec) -> None:
        self.group, self.spaces, self.teammates, self._memory_sizes = group, group.inputs, {}, (0, 0)

    def apply(
        self, weights: Any, obs: Obs, mask: jax.Array, memory: Memory, reload: jax.Array | None = None
    ) -> tuple[Distribution, jax.Array, Memory]:
        values = jnp.zeros((*mask.shape[:-1], 2), jnp.float32)
        return self.apply_actor(weights, obs, mask, memory.actor)[0], values, memory

    def apply_actor(self, weights: Any, obs: Obs, mask: jax.Array, memory: jax.Array) -> tuple[Distribution, jax.Array]:
        layout, batch = self.group.actions, mask.shape[:-1]
        outputs = jnp.zeros((*batch, layout.mask_width + layout.continuous_size), jnp.float32)
        return Distribution.of(outputs, jnp.zeros(layout.continuous_size, jnp.float32), mask, layout), memory


def _halved(path: Any, array: jax.Array) -> jax.Array:
    """The hidden matrices. Outputs need their digits, and a user's own module chooses for itself."""
    names = [part.key for part in path]
    is_hidden = names[-1] in ("kernel", "recur") and not {"output", "module"}.intersection(names)
    return array.astype(jnp.bfloat16) if is_hidden else array


def build_models(spec: WorldSpec, config: Config) -> dict[str, Model]:
    return {
        name: RandomModel(group) if config.plays_randomly(name) else _build(spec, name, config.for_group(name).network)
        for name, group in spec.groups.items()
    }


def _build(spec: WorldSpec, name: str, config: NetworkConfig) -> Model:
    mates = {
        other: (min(config.teammates, max(group.capacity - (other == name), 1)), teammates.seen_width(group))
        for other, group in spec.groups.items()
        if config.critic == "team" and (other == name or not spec.parties)  # a scene's groups may come at any time
    }
    if mates and all(width == 1 for _, width in mates.values()):
        raise ConfigError(
            "network.critic=team shows the critic no large image or Sequence of a team-mate, and these observations "
            "have nothing else. Use world_state or separate."
        )
    return Model(spec.groups[name], config, mates)


def learning(models: dict[str, Model]) -> dict[str, Model]:
    """Only these have weights."""
    return {name: model for name, model in models.items() if not isinstance(model, RandomModel)}


def with_value_moments(weights: Weights, moments: Moments) -> Weights:
    """New value moments, with the same predictions."""
    critic = weights.params["critic"]
    output = preserve_values(critic["output"], weights.value_moments, moments)
    return weights.replace(params=weights.params | {"critic": critic | {"output": output}}, value_moments=moments)
