"""Side channels: the engine's settings and the parameters go to Unity, and statistics come back."""

import struct
from collections.abc import Iterator, Mapping
from uuid import UUID

from jaxrl.config.lessons import Lesson
from jaxrl.config.unity import UnityConfig
from jaxrl.envs.unity.wire import malformed

_ENGINE = UUID("e951342c-4f7e-11ea-b238-784f4387d1f7").bytes_le
_PARAMETERS = UUID("534c891e-810f-11ea-a9d0-822485860400").bytes_le
_STATISTICS = UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le
_FRAME = struct.Struct("<16sI")
_CONSTANT, _SAMPLER = 0, 1
_UNIFORM, _NORMAL, _INTERVALS = 0, 1, 2
_LATEST, _SUM = 1, 2  # the other ways to aggregate are a mean and a histogram


def engine_frames(unity: UnityConfig) -> bytes:
    settings = [
        struct.pack("<iii", 0, unity.width, unity.height),
        struct.pack("<ii", 1, unity.quality_level),
        struct.pack("<if", 2, unity.time_scale),
        struct.pack("<ii", 3, unity.target_frame_rate),
        struct.pack("<ii", 4, unity.capture_frame_rate),
    ]
    return b"".join(_frame(_ENGINE, setting) for setting in settings)


def parameter_frames(lessons: Mapping[str, Lesson], seed: int) -> bytes:
    """Unity does the sampling, anew each time that the scene reads a parameter."""
    frames = []
    for offset, (name, lesson) in enumerate(lessons.items()):
        key = name.encode("ascii")
        frames.append(_frame(_PARAMETERS, struct.pack("<i", len(key)) + key + _value(lesson, (seed + offset) % 2**31)))
    return b"".join(frames)


class Statistics:
    """What `StatsRecorder.Add` has been given. A histogram is reported as its mean."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, int]] = {}  # with what each is to be divided by

    def read(self, data: bytes) -> None:
        """Frames of other channels are passed over."""
        try:
            for payload in (payload for channel, payload in _frames(data) if channel == _STATISTICS):
                key, value, kind = struct.unpack_from(f"<4x{struct.unpack_from('<I', payload)[0]}sfi", payload)
                name = key.decode("ascii", errors="replace")
                total, count = (0.0, 0) if kind == _LATEST else self._sums.get(name, (0.0, 0))
                self._sums[name] = total + value, 1 if kind == _SUM else count + 1
        except struct.error:
            raise malformed("a side channel's frame is cut off") from None

    def take(self) -> dict[str, float]:
        sums, self._sums = self._sums, {}
        return {name: total / count for name, (total, count) in sums.items()}


def _value(lesson: Lesson, seed: int) -> bytes:
    if lesson.normal:
        return struct.pack("<iiiff", _SAMPLER, seed, _NORMAL, *lesson.normal)
    if not lesson.uniform:
        return struct.pack("<if", _CONSTANT, lesson.value)
    ends = [end for interval in lesson.uniform for end in interval]
    if len(ends) == 2:
        return struct.pack("<iiiff", _SAMPLER, seed, _UNIFORM, *ends)
    return struct.pack(f"<iiii{len(ends)}f", _SAMPLER, seed, _INTERVALS, len(ends), *ends)


def _frame(channel: bytes, payload: bytes) -> bytes:
    return _FRAME.pack(channel, len(payload)) + payload


def _frames(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    offset = 0
    while offset < len(data):
        channel, size = _FRAME.unpack_from(data, offset)
        yield channel, struct.unpack_from(f"{size}s", data, offset + _FRAME.size)[0]
        offset += _FRAME.size + size
