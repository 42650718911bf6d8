"""Messages between the trainer's interpreter and a simulator's, which share no library but Python's own.

They are pickles in which arrays are plain bytes, since NumPy 1 cannot read NumPy 2's, and in which no class of the
simulator appears.
"""

from __future__ import annotations

import io
import os
import pickle
import struct
from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from types import BuiltinFunctionType, FunctionType
from typing import IO, Any

import numpy as np

from jaxrl.slots.plain import Index

GREETING = b"jaxrl is listening\n"  # what a start-up script prints comes before it
_PROTOCOL = 4
_LENGTH = struct.Struct("<Q")
_MAX_FOREIGN = 100_000  # the id of an agent that is alive is sent on every tick, so it is never the oldest
_BASES: Any = ((str, str.__str__), (int, int), (float, float), (Mapping, dict), (tuple, tuple))
_numbers: OrderedDict[Hashable, int] = OrderedDict()
_objects: dict[int, Hashable] = {}
_counter = count()


@dataclass(frozen=True)
class Foreign:
    """Stands in for an object of the other interpreter, such as an agent's id."""

    number: int
    text: str = field(compare=False)

    def __repr__(self) -> str:
        return self.text


def send(stream: IO[bytes], data: bytes) -> None:
    """`data` is from `dumps`."""
    stream.write(_LENGTH.pack(len(data)))
    stream.write(data)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Raises `EOFError` if the other process has gone."""
    header = stream.read(_LENGTH.size)
    if len(header) < _LENGTH.size or len(data := stream.read(size := _LENGTH.unpack(header)[0])) < size:
        raise EOFError
    return pickle.loads(data)


def dumps(message: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file, _PROTOCOL).dump(message)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """It is called for all but Python's own types."""
        kind = type(value)
        if kind is np.ndarray and value.dtype.kind in "biuf":
            return _array, (value.tobytes(), value.dtype.str, value.shape)
        if kind is Index:
            return Index, (int(value),)
        if kind is Foreign:
            return _restore, (value.number, value.text)
        home = (value if isinstance(value, (type, FunctionType, BuiltinFunctionType)) else kind).__module__ or ""
        if home.startswith("jaxrl.") or (home == "builtins" and not isinstance(value, Collection)):
            return NotImplemented
        return _same, (_plain(value),)


def _plain(value: Any) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, (np.dtype, os.PathLike)):
        return str(value)
    for base, convert in _BASES:
        if isinstance(value, base):
            return convert(value)
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array if array.dtype.kind in "biuf" else array.tolist()
    is_list = isinstance(value, range) or (isinstance(value, Collection) and not isinstance(value, Hashable))
    return list(value) if is_list else _stand_in(value)


def _stand_in(value: object) -> object:
    with suppress(TypeError):  # what cannot be hashed is no id, and is only ever shown
        number = _numbers[value] = _numbers.pop(value) if value in _numbers else next(_counter)
        _objects[number] = value
        if len(_numbers) > _MAX_FOREIGN:
            del _objects[_numbers.popitem(last=False)[1]]
        return Foreign(number, str(value))
    return Foreign(-1, str(value))


def _restore(number: int, text: str) -> object:
    return _objects[number] if number in _objects else Foreign(number, text)


def _array(data: bytes, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(shape, dtype, bytearray(data))


def _same(value: object) -> object:
    return value
