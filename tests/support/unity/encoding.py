"""Protocol buffers by hand, so that the player shares no code with the trainer."""

import struct
from collections import defaultdict
from functools import lru_cache

remembered = lru_cache(4096)  # the player is timed beside the trainer, so it should be quick


@remembered
def varint(value):
    if 0 <= value < 128:
        return bytes([value])
    value &= 2**64 - 1
    return bytes([value & 127 | 128]) + varint(value >> 7)


@remembered
def whole(number, value):
    return varint(number << 3) + varint(int(value)) if value else b""


@remembered
def real(number, value):
    return varint(number << 3 | 5) + struct.pack("<f", value) if value else b""


def nested(number, *parts):
    data = parts[0].encode() if parts and isinstance(parts[0], str) else b"".join(parts)
    return varint(number << 3 | 2) + varint(len(data)) + data


def packed(number, values):
    return _packed(number, tuple(values))


@remembered
def _packed(number, values):
    return nested(number, *(varint(int(value)) for value in values)) if len(values) else b""


def read_varint(data, place):
    value = shift = 0
    while data[place] & 128:
        value, shift, place = value | (data[place] & 127) << shift, shift + 7, place + 1
    return value | data[place] << shift, place + 1


def fields(data):
    """The values of each field, by its number."""
    found, place = defaultdict(list), 0
    while place < len(data):
        tag, place = read_varint(data, place)
        value, place = (4, place) if tag & 7 == 5 else read_varint(data, place)
        if tag & 7:
            value, place = data[place : place + value], place + value
        found[tag >> 3].append(value)
    return found


def inside(data, *numbers):
    for number in numbers:
        data = b"".join(fields(data)[number])
    return data


def unpacked(data):
    values, place = [], 0
    while place < len(data):
        value, place = read_varint(data, place)
        values.append(value)
    return values
