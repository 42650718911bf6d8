"""The actor-critic network."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx, struct

from jaxrl.config.schema import NetworkConfig
from jaxrl.policy.distribution import Distribution
from jaxrl.policy.encoders import Encoder
from jaxrl.policy.inputs import Input
from jaxrl.policy.layers import Dense, EmbeddingMatrix, affine, apply_kernel, centred, dense, inverse_rms, layer_norm
from jaxrl.policy.memory.base import Memory
from jaxrl.policy.memory.gated import GRU, LSTM, Gated
from jaxrl.policy.memory.linear import MinGRU, Traces
from jaxrl.policy.pointers import Pointers, plan_pointers
from jaxrl.policy.users import UsersMemory
from jaxrl.runtime.backend import backend
from jaxrl.slots.events import Obs
from jaxrl.slots.spec import GroupSpec

OWN, TEAM = 0, 1  # along the last axis of every value: the heads for the agent's own reward, and for its team's
CRITIC_PARTS = ("critic_tower", "critic")  # of `Network`, which acting does not need
_ACTOR_GAINS = {"orthogonal": 0.01, "fan_in": 0.2}
_DISCRETE_GAIN = 0.5  # under `fan_in`. Larger output weights make a small step in the layers before count for more


class MemoryState(struct.PyTreeNode):
    """Either may have width 0. The critic's never reaches the actor."""

    actor: jax.Array
    critic: jax.Array


class Tower(nnx.Module):
    """An encoder, then memory."""

    def __init__(self, inputs: Mapping[str, Input], config: NetworkConfig, rngs: nnx.Rngs) -> None:
        self.encoder = Encoder(inputs, config, rngs)
        self.cell = new_memory(config, self.encoder.size, rngs)
        self.memory_size = self.cell.size if self.cell else 0
        self.size = max(self.cell.width, config.hidden if config.layers else 0) if self.cell else self.encoder.size

    def __call__(self, obs: Obs, memory: jax.Array, reload: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        features = self.encoder(obs)
        if self.cell is None:
            return memory, features
        cell = self.cell
        with jax.named_scope("memory"):
            memory, output = cell.step(memory, features) if reload is None else cell.unroll(memory, features, reload)
        # A skip connection: the current observation bypasses the memory, which only has to learn what is hidden.
        return memory, self._pad(features) + self._pad(output) if self.encoder.layers else output

    def _pad(self, x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, self.size - x.shape[-1])]) if x.shape[-1] < self.size else x


class Head(nnx.Module):
    def __init__(
        self, inputs: int, width: int, outputs: int, gain: float, rngs: nnx.Rngs, has_norm: bool = False
    ) -> None:
        self.has_norm = has_norm
        self.hidden = dense(inputs, width, rngs)
        self.output = dense(width, outputs, rngs, gain, role=EmbeddingMatrix)

    def __call__(self, features: jax.Array) -> jax.Array:
        x = self.hidden(features)
        return self.output(jax.nn.relu(layer_norm(x) if self.has_norm else x))


def _joined_heads(actor: Head, critic: Head, features: jax.Array) -> list[jax.Array]:
    """The outputs of both heads, computed as one wider head, which takes half as many kernels.

    The critic's LayerNorm never writes out the normalised units: the mean is subtracted from the weights, and the
    scale, which commutes with the ReLU, is applied to the outputs.
    """
    hidden = [(layer.kernel[...], layer.biases) for layer in (actor.hidden, critic.hidden)]
    if critic.has_norm:
        hidden[1] = centred(hidden[1][0]), centred(hidden[1][1])
    x = affine(features, *(jnp.concatenate(pair, axis=-1) for pair in zip(*hidden, strict=True)))
    kernel = jax.scipy.linalg.block_diag(actor.output.kernel[...], critic.output.kernel[...])
    both, count = apply_kernel(jax.nn.relu(x), kernel), actor.output.out_features
    if critic.has_norm:
        both *= jnp.where(jnp.arange(count + 2) < count, 1, inverse_rms(x[..., actor.hidden.out_features :]))
    return jnp.split(both + jnp.concatenate([actor.output.biases, critic.output.biases]), [count], axis=-1)


class Network(nnx.Module):
    def __init__(self, group: GroupSpec, inputs: Mapping[str, Input], config: NetworkConfig, rngs: nnx.Rngs) -> None:
        self.layout = group.actions
        self.tower = Tower({name: part for name, part in inputs.items() if name in group.actor_inputs}, config, rngs)
        self.critic_tower = None if config.critic == "shared" else Tower(inputs, config, rngs)
        outputs = self.layout.mask_width + self.layout.continuous_size
        gain = (
            _DISCRETE_GAIN if config.init == "fan_in" and not self.layout.continuous_size else _ACTOR_GAINS[config.init]
        )
        self.actor = Head(self.tower.size, config.hidden, outputs, gain, rngs)
        # Initialised to zero, so that the value of a reward that the world never gives stays exactly zero.
        self.critic = Head((self.critic_tower or self.tower).size, config.hidden, 2, 0.0, rngs, config.layer_norm)
        self.log_std = nnx.Param(jnp.full(self.layout.continuous_size, math.log(config.initial_std), jnp.float32))
        plan = plan_pointers(group, inputs, config)
        self.pointers = Pointers(plan, inputs, self.tower.size, config, rngs) if plan else None
        if config.init == "fan_in":
            _scale_by_fan_in(self)

    def __call__(
        self, obs: Obs, mask: jax.Array, memory: MemoryState, reload: jax.Array | None
    ) -> tuple[Distribution, jax.Array, MemoryState, jax.Array]:
        """The action distribution, the two values in normalised units, the new memory, and what the actor read."""
        actor_memory, features = self.tower(obs, memory.actor, reload)
        critic_memory, critic_features = memory.critic, features
        if self.critic_tower is not None:
            critic_memory, critic_features = self.critic_tower(obs, memory.critic, reload)
        if self.critic_tower is None and backend().is_accelerator:
            outputs, values = _joined_heads(self.actor, self.critic, features)
        else:
            outputs, values = self.actor(features), self.critic(critic_features)
        distribution = self._distribution(obs, features, outputs, mask)
        return distribution, values, MemoryState(actor_memory, critic_memory), features

    def decide(self, obs: Obs, features: jax.Array, mask: jax.Array) -> Distribution:
        return self._distribution(obs, features, self.actor(features), mask)

    def _distribution(self, obs: Obs, features: jax.Array, outputs: jax.Array, mask: jax.Array) -> Distribution:
        outputs = self.pointers(obs, features, outputs) if self.pointers else outputs
        return Distribution.of(outputs, self.log_std[...], mask, self.layout)


def new_memory(config: NetworkConfig, inputs: int, rngs: nnx.Rngs) -> Memory | None:
    width = config.memory_units or config.hidden
    match config.memory:
        case "none":
            return None
        case "lstm":
            return LSTM(inputs, width, rngs)
        case "gru":
            return GRU(inputs, width, rngs)
        case "mingru":
            return MinGRU(inputs, width, config.memory_layers, rngs)
        case "traces":
            return Traces(inputs, width, config.memory_layers, rngs)
    return UsersMemory(config.memory, inputs, width, rngs)


def _scale_by_fan_in(network: Network) -> None:
    """An orthogonal matrix keeps a vector's length, so one that widens it shrinks each entry. This undoes that."""
    for _, module in nnx.iter_graph(network):
        if isinstance(module, Dense | Gated):
            kernel = module.kernel if isinstance(module, Dense) else module.recur
            inputs, outputs = kernel.shape
            kernel[...] *= math.sqrt(max(outputs / max(inputs, 1), 1))
