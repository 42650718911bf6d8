"""From the parts of an observation to one vector of features."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from gymnasium import spaces

from jaxrl.config.schema import NetworkConfig
from jaxrl.policy.layers import dense
from jaxrl.slots.events import Obs
from jaxrl.slots.spaces import choices_of, shape_of, size_of


class Flat(nnx.Module):
    """Numbers as they are."""

    def __init__(self, space: spaces.Space) -> None:
        self.size = size_of(space)

    def __call__(self, part: jax.Array) -> jax.Array:
        return part.reshape(len(part), self.size).astype(jnp.float32)


class OneHot(nnx.Module):
    def __init__(self, space: spaces.Space) -> None:
        sizes, starts = choices_of(space)
        self.size = int(sizes.sum())
        # Feature i is 1 where the element `sources[i]` equals `values[i]`.
        self.sources = tuple(np.repeat(np.arange(len(sizes)), sizes).tolist())
        self.values = tuple(int(start + value) for n, start in zip(sizes, starts, strict=True) for value in range(n))

    def __call__(self, part: jax.Array) -> jax.Array:
        elements = part.reshape(len(part), -1)
        return (elements[:, np.array(self.sources)] == np.array(self.values)).astype(jnp.float32)


class Encoder(nnx.Module):
    """Each part is encoded as its space suggests; dense layers then mix them."""

    def __init__(self, inputs: Mapping[str, spaces.Space], config: NetworkConfig, rngs: nnx.Rngs) -> None:
        inputs = {name: space for name, space in inputs.items() if size_of(space)}
        self.ranks = tuple((name, len(shape_of(space))) for name, space in inputs.items())
        self.parts = nnx.List([_for_space(space) for space in inputs.values()])
        widths = [sum(part.size for part in self.parts)] + [config.hidden] * config.layers
        self.layers = nnx.List([dense(width, config.hidden, rngs) for width in widths[:-1]])
        self.size = widths[-1]

    def __call__(self, obs: Obs) -> jax.Array:
        """Any leading axes are merged, so that the work is a few large matrix products."""
        features = []
        for (name, rank), encode in zip(self.ranks, self.parts, strict=True):
            batch = obs[name].shape[: obs[name].ndim - rank]
            features.append(encode(jax.lax.collapse(obs[name], 0, len(batch))))
        x = jnp.concatenate(features, axis=-1)
        for layer in self.layers:
            x = jax.nn.relu(layer(x))
        return x.reshape(*batch, -1)


def _for_space(space: spaces.Space) -> Flat | OneHot:
    return OneHot(space) if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else Flat(space)
