"""A group's policy as pure functions of its `Weights`."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct

from jaxrl.arrays.moments import Moments
from jaxrl.config.schema import Config, NetworkConfig
from jaxrl.errors import ConfigError
from jaxrl.policy import teammates
from jaxrl.policy.distribution import Distribution
from jaxrl.policy.inputs import ATTENTION, Input, plan_inputs
from jaxrl.policy.layers import in_bfloat16
from jaxrl.policy.network import MemoryState, Network
from jaxrl.policy.users import UsersMemory
from jaxrl.slots.events import Obs
from jaxrl.slots.spec import GroupSpec, WorldSpec

Params = dict[str, Any]  # nested dicts of arrays
TeammateSizes = Mapping[str, tuple[int, int]]
_BOX_WIDTH = 2.0  # in the policy's units, where the bounds are -1 and 1
_UNBOUNDED_FACTOR = 100  # the std of an action with no bounds may be this many times larger


class MaskSettings(NamedTuple):
    """The keys of `env` with these names."""

    on_empty_mask: str = "error"
    mask: str | None = None

    @classmethod
    def among(cls, keys: Mapping[str, Any]) -> Self:
        return cls(**{name: keys[name] for name in cls._fields if name in keys})


_USUAL_MASKS = MaskSettings()


class Weights(struct.PyTreeNode):
    """All that a policy has learnt. Nothing here depends on the number of slots or worlds."""

    params: Params
    obs_moments: dict[str, Moments]
    value_moments: Moments


class Model:
    """The static half of a policy: its architecture.

    `mates` holds, for each group that its critic attends over, the most team-mates and the features of each.
    `masks` holds the settings that it is trained with, which `Policy.act` follows.
    """

    always_samples = False
    memory_parts = 1

    def __init__(
        self,
        group: GroupSpec,
        config: NetworkConfig,
        mates: TeammateSizes | None = None,
        masks: MaskSettings = _USUAL_MASKS,
    ) -> None:
        self.masks = masks
        self.group, self.config, self.teammates = group, config, dict(sorted((mates or {}).items()))
        lists = {teammates.part_name(name): teammates.list_space(*sizes) for name, sizes in self.teammates.items()}
        self.spaces = group.inputs | lists
        self.inputs = plan_inputs(group, config)
        self.inputs |= {
            name: Input(space, ATTENTION, ATTENTION, True, config.least_spread) for name, space in lists.items()
        }
        network = nnx.eval_shape(lambda: Network(group, self.inputs, config, nnx.Rngs(0)))
        self._graph, state = nnx.split(network)
        self._param_types = nnx.to_pure_dict(state)
        self.roles: Params = nnx.to_pure_dict(state, type)  # each parameter's class, which declares its role
        critic_size = network.critic_tower.memory_size if network.critic_tower else 0
        self.memory_sizes = (network.tower.memory_size, critic_size)
        self.is_recurrent, self.feature_size = network.tower.memory_size > 0, network.tower.size
        self.memory_fits_float16 = getattr(network.tower.cell, "fits_float16", True)
        self.memory_parts = getattr(network.tower.cell, "parts", 1)
        if isinstance(network.tower.cell, UsersMemory):
            network.tower.cell.check()

    def init(self, key: jax.Array) -> Weights:
        params = nnx.to_pure_dict(nnx.state(Network(self.group, self.inputs, self.config, nnx.Rngs(key))))
        return Weights(params, *self._empty_moments())

    def weight_types(self) -> Weights:
        """The shapes and types that `init` gives, without computing anything."""
        return Weights(self._param_types, *jax.eval_shape(self._empty_moments))

    def network(self, weights: Weights) -> Network:
        is_bfloat16 = self.config.precision == "bfloat16"
        return nnx.merge(self._graph, in_bfloat16(weights.params, self.roles) if is_bfloat16 else weights.params)

    def blank_memory(self, batch: tuple[int, ...]) -> MemoryState:
        return MemoryState(*(jnp.zeros((*batch, size), jnp.float32) for size in self.memory_sizes))

    def apply(
        self, weights: Weights, obs: Obs, mask: jax.Array, memory: MemoryState, reload: jax.Array | None = None
    ) -> tuple[Distribution, jax.Array, MemoryState]:
        """The one policy step: the action distribution, `[..., 2]` values in reward units, and new memory.

        Arrays lead with `[agent]`; or, to replay packed rows, with `[step, row]`, where `reload` marks the
        steps that start from their own stored `memory`.
        """
        return self.apply_with_features(weights, obs, mask, memory, reload)[:3]

    def apply_with_features(
        self, weights: Weights, obs: Obs, mask: jax.Array, memory: MemoryState, reload: jax.Array | None
    ) -> tuple[Distribution, jax.Array, MemoryState, jax.Array]:
        distribution, values, memory, features = self.network(weights)(self.prepare(weights, obs), mask, memory, reload)
        return distribution, to_reward_units(values, weights.value_moments), memory, features

    def apply_actor(
        self, weights: Weights, obs: Obs, mask: jax.Array, memory: jax.Array
    ) -> tuple[Distribution, jax.Array]:
        """The step without the critic, and so without its inputs or its memory."""
        network, obs = self.network(weights), self.prepare(weights, obs)
        memory, features = network.tower(obs, memory, None)
        return network.decide(obs, features, mask), memory

    def replay_actor(
        self, weights: Weights, obs: Obs, mask: jax.Array, stored: jax.Array, reload: jax.Array
    ) -> tuple[Distribution, jax.Array]:
        """`apply_actor` for packed rows, with the memory after their last step."""
        network, obs = self.network(weights), self.prepare(weights, obs)
        memory, features = network.tower(obs, stored, reload)
        return network.decide(obs, features, mask), memory if self.is_recurrent else stored[-1]

    def clip_log_std(self, params: Params) -> Params:
        """Caps the std. One wider than the Box explores no more, but the entropy bonus would go on raising it."""
        if not self.group.actions.continuous_size:  # on several devices, JAX 0.11.2 segfaults on a constant of size 0
            return params
        max_log_std = np.log(max(_BOX_WIDTH, self.config.initial_std))
        limit = np.where(self.group.actions.is_bounded(), max_log_std, max_log_std + np.log(_UNBOUNDED_FACTOR)).astype(
            np.float32
        )
        return params | {"log_std": jnp.minimum(params["log_std"], limit)}

    def prepare(self, weights: Weights, obs: Obs) -> Obs:
        moments = weights.obs_moments
        return {name: part.prepare(obs[name], moments.get(name)) for name, part in self.inputs.items() if name in obs}

    def _empty_moments(self) -> tuple[dict[str, Moments], Moments]:
        shapes = {name: part.moments_shape for name, part in self.inputs.items() if self.config.normalize_observations}
        return {name: Moments.empty(shape) for name, shape in shapes.items() if shape is not None}, Moments.empty((2,))


class RandomModel(Model):
    """Uniform over the allowed actions, and a unit Gaussian over continuous ones. It takes no weights.

    This is also the base class of every model that does not learn.
    """

    always_samples = True  # also where the most likely action is asked for
    memory_fits_float16 = True

    def __init__(self, group: GroupSpec) -> None:
        self.group, self.spaces, self.teammates, self.memory_sizes = group, group.inputs, {}, (0, 0)

    def apply(
        self, weights: Weights, obs: Obs, mask: jax.Array, memory: MemoryState, reload: jax.Array | None = None
    ) -> tuple[Distribution, jax.Array, MemoryState]:
        values = jnp.zeros((*mask.shape[:-1], 2), jnp.float32)
        distribution, actor = self.apply_actor(weights, obs, mask, memory.actor)
        return distribution, values, memory.replace(actor=actor)

    def apply_actor(
        self, weights: Weights, obs: Obs, mask: jax.Array, memory: jax.Array
    ) -> tuple[Distribution, jax.Array]:
        layout, batch = self.group.actions, mask.shape[:-1]
        outputs = jnp.zeros((*batch, layout.mask_width + layout.continuous_size), jnp.float32)
        return Distribution.of(outputs, jnp.zeros(layout.continuous_size, jnp.float32), mask, layout), memory


def build_models(spec: WorldSpec, config: Config) -> dict[str, Model]:
    return {
        name: RandomModel(group) if config.is_fixed(name) else _build(spec, name, config)
        for name, group in spec.groups.items()
    }


def _build(spec: WorldSpec, name: str, config: Config) -> Model:
    network = config.for_group(name).network
    mates = {
        other: (min(network.teammates, max(group.capacity - (other == name), 1)), teammates.shared_width(group))
        for other, group in spec.groups.items()
        if network.critic == "team" and (other == name or spec.rule.groups_meet)
    }
    if mates and all(width == 1 for _, width in mates.values()):
        raise ConfigError(
            "network.critic=team shows the critic no large image or Sequence of a team-mate, and these observations "
            "have nothing else. Use world_state or separate."
        )
    return Model(spec.groups[name], network, mates, MaskSettings(config.env.on_empty_mask, config.env.mask))


def learning(models: dict[str, Model]) -> dict[str, Model]:
    """The models that learn, and so have weights."""
    return {name: model for name, model in models.items() if not isinstance(model, RandomModel)}


def with_value_moments(weights: Weights, moments: Moments) -> Weights:
    """New value moments, with the same predictions."""
    critic = weights.params["critic"]
    output = preserve_values(critic["output"], weights.value_moments, moments)
    return weights.replace(params=weights.params | {"critic": critic | {"output": output}}, value_moments=moments)


def value_scale(moments: Moments) -> jax.Array:
    """The std of the returns, with a floor, so that nearly equal returns are not magnified without limit."""
    return jnp.maximum(jnp.sqrt(moments.variance), jnp.maximum(0.1 * jnp.abs(moments.mean), 1e-6))


def to_reward_units(values: jax.Array, moments: Moments) -> jax.Array:
    return values * value_scale(moments) + moments.mean


def preserve_values(layer: dict[str, jax.Array], old: Moments, new: Moments) -> dict[str, jax.Array]:
    """The critic's last layer, changed so that it predicts under `new` what it did under `old`.

    This is PopArt (van Hasselt et al., 2016, "Learning values across many orders of magnitude").
    """
    ratio = value_scale(old) / value_scale(new)
    shift = (old.mean - new.mean) / value_scale(new)
    return {"kernel": layer["kernel"] * ratio, "bias": layer["bias"] * ratio + shift}
