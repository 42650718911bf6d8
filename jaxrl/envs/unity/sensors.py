"""One sensor's space, and its readings as arrays. Images are held with their channels last."""

import io
import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import Image

from jaxrl.config.unity import release
from jaxrl.envs.unity.wire import GOAL, PNG
from jaxrl.slots.spaces import Goal, PaddedEntities

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_EQUIVARIANT, _VARIABLE_SIZE = 2, 4  # flags among a dimension's properties


class Sensor:
    """Made from its first reading. Anything unreadable raises a `ValueError` that says why."""

    def __init__(self, first: Any, package_version: str, as_declared: bool = False) -> None:
        self.declared = shape = tuple(first.shape)
        if not shape or min(shape) < 0:
            raise ValueError(f"it declares the shape {shape}")
        self._channels_first = len(shape) == 3 and _has_channels_first(first, package_version)
        self._shape = (*shape[1:], shape[0]) if self._channels_first else shape
        self._bytes, self._is_png = 4 * math.prod(shape), first.compression == PNG
        # Packages 3.0.0 to 4.0.0 moved the channels to the front in the declaration, and not in the data.
        self._sends_first = self._channels_first and (as_declared or release(package_version) > (4, 0, 0))
        box = Goal if first.kind == GOAL else spaces.Box
        if self._is_png:
            self.space = box(0, 255, self._shape, np.uint8)
        else:
            is_buffer = len(shape) == 2 and any(flags & _VARIABLE_SIZE for flags in first.properties[:1])
            self.space = (PaddedEntities if is_buffer else box)(-np.inf, np.inf, self._shape)

    def read(self, reading: Any) -> np.ndarray:
        if self._is_png:
            return self._decompress(reading)
        if len(data := reading.floats.data) != self._bytes:
            raise ValueError(f"it has {len(data) // 4} values, and its first reading declared {self.declared}")
        values = np.frombuffer(data, "<f4")
        return np.moveaxis(values.reshape(self.declared), 0, -1) if self._sends_first else values.reshape(self._shape)

    def _decompress(self, reading: Any) -> np.ndarray:
        planes = np.concatenate(list(_pictures(reading.compressed)), axis=-1)
        channels, mapping = self._shape[-1], list(reading.mapping)
        mapping = mapping or ([0, 0, 0] if channels == 1 else list(range(channels)))
        targets = np.array(mapping) == np.arange(channels)[:, None]
        if planes.shape[:2] != self._shape[:-1] or len(mapping) > planes.shape[-1] or not targets.any(-1).all():
            raise ValueError(f"its PNGs hold {planes.shape}, which does not fit {self.declared} by {mapping}")
        if targets.sum() == channels:
            return planes[..., targets.argmax(-1)]
        means = planes[..., : len(mapping)] @ (targets / targets.sum(-1, keepdims=True)).T.astype(np.float32)
        return np.rint(means).astype(np.uint8)


def _has_channels_first(first: Any, package_version: str) -> bool:
    """Package 3.0 moved them to the front, under the same protocol version."""
    shape, is_spatial = tuple(first.shape), [bool(flags & _EQUIVARIANT) for flags in first.properties]
    if first.compression == PNG and shape[:2] != shape[1:]:
        return next(_pictures(first.compressed)).shape[:2] == shape[1:]
    if is_spatial in ([False, True, True], [True, True, False]):
        return is_spatial[-1]
    return release(package_version) >= (3,)


def _pictures(data: bytes) -> Iterator[np.ndarray]:
    """Each of some PNG files that stand end to end, as `[height, width, 3]`."""
    start = 0
    while not start or data.startswith(_PNG_SIGNATURE, start):
        try:
            end, kind = start + len(_PNG_SIGNATURE), b""
            while kind != b"IEND":
                size, kind = struct.unpack_from(">I4s", data, end)
                end += size + 12
            yield np.asarray(Image.open(io.BytesIO(data[start:end]), formats=["PNG"]).convert("RGB"))
        except (OSError, SyntaxError, struct.error):
            raise ValueError("its PNG is damaged") from None
        start = end
