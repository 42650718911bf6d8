"""The networks for pictures, which are `[batch, height, width, channel]`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxrl.policy.layers import ModuleList, dense, digits
from jaxrl.runtime.backend import backend

Shape = tuple[int, ...]


class Convolution(nnx.Module):
    """On a CPU it is one matrix product over patches, since XLA's own convolution is many times slower to train there.

    With a `stride` above 1 the kernel is twice that and the image is padded. Otherwise it is 3 x 3, and is padded
    only if it `keeps_size`.
    """

    def __init__(
        self, shape: Shape, stride: int, channels: int, rngs: nnx.Rngs, keeps_size: bool = False, gain: float = 2**0.5
    ) -> None:
        self.stride, self.keeps_size = stride, keeps_size
        *sides, inputs = jax.eval_shape(self._patches, jax.ShapeDtypeStruct((1, *shape), jnp.float32)).shape[1:]
        self.shape = (*sides, channels)
        self.mix = dense(inputs, channels, rngs, gain)

    def __call__(self, image: jax.Array) -> jax.Array:
        return jax.nn.relu(self.linear(image))

    def linear(self, image: jax.Array) -> jax.Array:
        return self._convolve(image) if backend().is_accelerator else self.mix(self._patches(image))

    def geometry(self, sides: Sequence[int]) -> tuple[list[tuple[int, int]], list[int]]:
        """For each of an image's two sides: the padding before and after it, and the window's size in blocks."""
        if self.keeps_size:
            return [(1, 1), (1, 1)], [3, 3]
        if self.stride == 1:
            return [(0, 0), (0, 0)], [min(side, 3) for side in sides]
        extras = [self.stride + -side % self.stride for side in sides]
        return [(extra // 2, extra - extra // 2) for extra in extras], [2, 2]

    def _convolve(self, image: jax.Array) -> jax.Array:
        """The same weights, rearranged from the order of `_patches`, so that cuDNN can take them."""
        assert self.mix.bias is not None
        stride, (padding, (height, width)) = self.stride, self.geometry(image.shape[1:3])
        kernel = self.mix.kernel[...].reshape(height, width, stride, stride, image.shape[-1], -1).swapaxes(1, 2)
        kernel = kernel.reshape(height * stride, width * stride, image.shape[-1], -1)
        options: dict[str, Any] = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "precision": digits(kernel)}
        mixed = jax.lax.conv_general_dilated(image.astype(kernel.dtype), kernel, (stride, stride), padding, **options)
        return (mixed + self.mix.bias[...]).astype(kernel.dtype)

    def _patches(self, image: jax.Array) -> jax.Array:
        stride, (padding, window) = self.stride, self.geometry(image.shape[1:3])
        if np.any(padding):
            image = jnp.pad(image, [(0, 0), *padding, (0, 0)])
        if stride > 1:  # fold each stride x stride block into channels; a patch is then 2 x 2 blocks
            count, height, width, _ = image.shape
            blocks = image.reshape(count, height // stride, stride, width // stride, -1).swapaxes(2, 3)
            image = jax.lax.collapse(blocks, 3)
        height, width = (side - size + 1 for side, size in zip(image.shape[1:3], window, strict=True))
        return jnp.concatenate([image[:, y : y + height, x : x + width] for y, x in np.ndindex(*window)], axis=-1)


class Residual(nnx.Module):
    """IMPALA's block (Espeholt et al., 2018). It starts close to the identity."""

    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        self.shape = shape
        self.hidden = Convolution(shape, 1, shape[-1], rngs, keeps_size=True)
        self.output = Convolution(shape, 1, shape[-1], rngs, keeps_size=True, gain=0.1)

    def __call__(self, image: jax.Array) -> jax.Array:
        return jax.nn.relu(image + self.output.linear(self.hidden(image)))


class Cnn(nnx.Module):
    """Strided convolutions until the image is at most 12 pixels across, then one of 3 x 3. `kind` is `network.cnn`."""

    def __init__(self, shape: Shape, kind: str, rngs: nnx.Rngs) -> None:
        layers: list[Convolution | Residual] = []
        channels, stride = 32 if kind in ("wide", "fine") else 16, 0
        if kind == "fine":  # on a board every cell counts
            layers.append(Convolution(shape, 1, channels, rngs, keeps_size=True))
            shape = layers[-1].shape
        while stride != 1:
            stride = 1 if max(shape[:2]) <= 12 or kind == "fine" else 4 if min(shape[:2]) >= 64 and not layers else 2
            layers.append(Convolution(shape, stride, 2 * channels if layers else channels, rngs))
            shape = layers[-1].shape
            layers += [Residual(shape, rngs)] if kind == "residual" else []
        self.layers, self.size = ModuleList(layers), math.prod(shape)

    def __call__(self, image: jax.Array) -> jax.Array:
        for layer in self.layers:
            image = layer(image)
        return image.reshape(len(image), self.size)
