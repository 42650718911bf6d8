"""Copies of an environment that was given ready-made. Each has its settings, but its own random state."""

import inspect
import io
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from numbers import Number
from types import ModuleType
from typing import Any, TypeVar

import cloudpickle
import numpy as np
from gymnasium.utils import EzPickle

from jaxrl.envs.adapters.world import close_env
from jaxrl.errors import ConfigError, users_code

T = TypeVar("T")
_ADVICE = "Pass a function that makes one."
_DEPTH = 3  # how far below an environment's attributes a copy is compared with it


def copier(env: T) -> Callable[[], T]:
    """A factory that gives `env` as it is now."""
    pickler = _Copier()
    try:
        data = pickler.dumps(env)
        lost = _lost_settings(env, data) if pickler.may_lose else []
    except Exception as error:
        raise ConfigError(f"The environment cannot be copied for each world ({error}). {_ADVICE}") from None
    if lost:
        raise ConfigError(f"A copy of the environment, which each world needs, would lose its {lost[0]}. {_ADVICE}")
    return lambda: cloudpickle.loads(data)


def _lost_settings(env: object, data: bytes) -> list[str]:
    """Where `env` differs from two copies that agree. What a reset changes is no setting."""
    first, second = cloudpickle.loads(data), cloudpickle.loads(data)
    given, copied, other = (dict(_values(one)) for one in (env, first, second))
    lost = [path for path in given if given[path] != copied.get(path) == other.get(path)]
    if lost:
        second.reset(seed=0)
        other = dict(_values(second))
        changed = tuple(f"{path}." for path in other if other[path] != copied.get(path))
        lost = [path for path in lost if not f"{path}.".startswith(changed)]
    close_env(first)
    close_env(second)
    return [path.lstrip(".") for path in lost]


def _values(
    value: object, path: str = "", parents: tuple[int, ...] = (), depth: int = 1
) -> Iterator[tuple[str, object]]:
    """The plain values inside `value` by their paths, and the type of everything else."""
    if isinstance(value, str | bytes | Number | np.generic | np.ndarray):
        yield path, np.asarray(value).tobytes() if np.asarray(value).dtype != object else None
    elif value is not None and not _is_screen(value):
        yield path, type(value).__name__
        if id(value) not in parents and depth:
            depth = _DEPTH if hasattr(type(value), "reset") else depth - 1  # so that wrappers do not count
            for name, part in _parts(value).items():
                yield from _values(part, f"{path}.{name}", (*parents, id(value)), depth)


def _parts(value: object) -> Mapping[object, object]:
    if isinstance(value, Mapping | list | tuple):
        return value if isinstance(value, Mapping) else dict(enumerate(value))
    if isinstance(value, type | ModuleType):
        return {}
    parts = dict(getattr(value, "__dict__", {}))
    if "this" in parts:  # an object of SWIG, such as Box2D's world, shows its settings only as properties
        for name, _ in inspect.getmembers(type(value), lambda member: isinstance(member, property)):
            with suppress(Exception):  # raised by all but numbers and vectors
                if type(part := getattr(value, name)) is not int:  # those count bodies and contacts
                    parts[name] = np.asarray(part, float)
    return parts


def _is_screen(value: object) -> bool:
    return getattr(type(value), "__module__", "").startswith("pygame")


class _Copier(cloudpickle.Pickler):
    """With an `owner`, the pickle is only a fingerprint of one of that object's attributes."""

    def __init__(self, owner: object = None) -> None:
        self._file, self._owner = io.BytesIO(), owner
        self.may_lose = False  # some environment decides for itself what a copy gets
        super().__init__(self._file)

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, value: object) -> int | None:
        """A fingerprint omits floats and arrays, which the constructor may draw at random, and are never handles."""
        is_left_out = value is self._owner or isinstance(value, float | np.floating | np.ndarray)
        return 0 if self._owner is not None and is_left_out else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.random.Generator):
            return _new_generator, (type(value), type(value.bit_generator))
        if type(value) in (np.random.RandomState, random.Random):
            return _new_rng, (type(value),)
        if not isinstance(value, type) and "_ezpickle_args" in getattr(value, "__dict__", ()):
            kept = _attributes_to_keep(value)
            self.may_lose |= kept.keys() != vars(value).keys()
            return _constructor(value), (), kept, None, None, _set_attributes
        if hasattr(type(value), "reset"):
            hooks = ("__reduce_ex__", "__reduce__", "__getstate__")
            self.may_lose |= any(getattr(type(value), hook) is not getattr(object, hook) for hook in hooks)
        return super().reducer_override(value)


def _attributes_to_keep(env: EzPickle) -> dict[str, object]:
    """The attributes to set on a copy. EzPickle only calls the constructor again, so it loses later changes.

    An attribute that cannot be pickled is left to the constructor. One that differs between two new instances may be
    a handle on a simulator, which must not be shared, or a setting that the user has replaced, which must be kept.
    """
    kept = {name: vars(env)[name] for name, fingerprint in _fingerprints(env).items() if fingerprint}
    unsure = sorted(kept.keys() & _unstable_attributes(env, reset=False))
    # What the constructor draws at random is harmless if a reset draws it again, like a deck of cards.
    if unsure and (unsure := sorted(_unstable_attributes(env, reset=True).intersection(unsure))):
        raise ValueError(f"each new {type(env).__name__} has another {unsure[0]}, so a change to that could be lost")
    return kept


def _unstable_attributes(env: EzPickle, reset: bool) -> set[str]:
    """Those that differ between two new instances."""
    fingerprints = []
    for _ in range(2):
        with users_code():
            new = _constructor(env)()
            if reset:
                new.reset(seed=0)
            fingerprints.append(_fingerprints(new))
        close_env(new)
    return {name for name, _ in fingerprints[0].items() ^ fingerprints[1].items()}


def _fingerprints(env: object) -> dict[str, bytes]:
    """Each attribute pickled, or empty where it cannot be."""
    fingerprints = dict.fromkeys(vars(env), b"")
    for name, value in vars(env).items():
        with suppress(Exception):
            fingerprints[name] = _Copier(env).dumps(value)
    return fingerprints


def _constructor(env: EzPickle) -> Callable[[], Any]:
    return partial(type(env), *env._ezpickle_args, **env._ezpickle_kwargs)


def _set_attributes(env: object, settings: dict[str, object]) -> None:
    vars(env).update(settings)


def _new_rng(kind: Callable[[int], T]) -> T:
    """`np.random` has just been seeded for the world that is being built."""
    return kind(int(np.random.randint(2**31)))


def _new_generator(kind: type[np.random.Generator], bits: type[np.random.BitGenerator]) -> np.random.Generator:
    return kind(_new_rng(bits))
