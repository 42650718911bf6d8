"""What all kinds of vectorised environment have in common."""

from collections.abc import Sequence
from types import ModuleType
from typing import TypeVar

import jax
import numpy as np

from jaxrl.config.schema import Config
from jaxrl.envs.infos import LastInfo
from jaxrl.slots.spec import WorldSpec

Number = TypeVar("Number", int, np.ndarray, jax.Array)
HAS_RESTED = -1  # in place of the previous episode's length
_MIN_LENGTH = 100  # ticks. Shorter episodes are not staggered, so small runs have a fixed batch size
_GOLDEN = 0.6180339887  # its multiples spread evenly, however many worlds there are


class Worlds:
    """A batch of worlds. Opening it only probes the environment: the run then resolves its config, and calls
    `configure`.
    """

    spec: WorldSpec
    count: int
    kind: str  # the kind of environment, as `jaxrl check` prints it
    stat_names: Sequence[str] = ()
    package = ""  # the package that the environment comes from
    is_python = False  # a Gymnasium, PettingZoo or RLlib environment
    is_vectorised = False  # a Python environment that steps all its worlds at once
    is_parallel = False  # they step without Python, so several CPU cores can share them
    is_resizable = False  # `configure` can change their number
    is_fixed = True  # their number stays the same during a run, so they can be sharded over devices
    has_infos = False  # statistics are per life, and a name is unknown until a life ends with it
    has_cases = False  # each episode can be seeded separately, which gives a fixed test set

    def choose_keys(self, config: Config) -> Config:
        """Fill in the keys that only the running worlds can tell."""
        return config

    def configure(self, config: Config) -> None:
        """Replace the config that they were opened with, before they start."""

    def spare(self, config: Config) -> "Worlds | None":
        """A second batch of the same environment, if that is possible. It must be closed before this one starts."""
        return None

    def rewind(self, ticks: int) -> None:
        """Start a new policy's first rollout with up to `ticks` ticks of the probe's random play, if there was any."""

    def last_infos(self) -> list[LastInfo]:
        """The last infos of the lives and episodes that ended in the latest rollout."""
        return []

    def take_stats(self) -> dict[str, float]:
        """Named numbers that the worlds have reported since the last call, apart from those of their episodes."""
        return {}

    def close(self) -> None:
        """Release their processes and environments."""


def rest_after(
    length: Number, previous: Number, world: Number, rollout_length: int, xp: ModuleType
) -> tuple[Number, Number]:
    """The ticks to rest after an episode of `length`, and the `previous` for the next call. This staggers the worlds.

    If all episodes have one length, longer than a rollout, each rollout holds a single phase of the game, and learning
    from it undoes the other phases. So after two such episodes in a row a world rests, once, for a fraction of their
    length. No agent is alive in it meanwhile, so no episode is cut and no return changes.
    """
    in_step = (length == previous) & (length > max(rollout_length, _MIN_LENGTH))
    ticks = xp.where(in_step, world * _GOLDEN % 1 * length, 0).astype(xp.int32)
    return ticks, xp.where(in_step | (previous == HAS_RESTED), HAS_RESTED, length)
