"""The interface that adapters of Python environments implement. They report by agent id, and know no slots."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxrl.errors import ContractError, users_code
from jaxrl.runtime.global_rng import seed_globals, seed_quickly

if TYPE_CHECKING:
    Actions = dict[Hashable, object]

Agent = Hashable
NOT_FINITE_REWARD = "reward is NaN or infinite."
MAX_DECLARED = 100_000  # ids that are read from `possible_agents`
_MAX_WRAPPERS = 32
LARGEST_REWARD = float(np.finfo(np.float32).max)


@dataclass
class TickReport:
    """One world after a reset or a tick. Its arrays may be overwritten by the next call on any world.

    An id that is both in `died` or `truncated` and in `acting` or `waiting` has ended one life and begun
    another; its reward is the old life's. A living agent that is in none of these has vanished.
    """

    acting: Mapping[Agent, tuple[object, object]] = field(default_factory=dict)  # observation, and mask or None
    waiting: Collection[Agent] = ()
    rewards: Mapping[Agent, object] = field(default_factory=dict)
    died: Collection[Agent] = ()
    truncated: Mapping[Agent, object] = field(default_factory=dict)  # the final observation; None = the last one seen
    done: bool = False  # the episode is over, and any agents that are still alive die
    results: Mapping[Agent, object] = field(default_factory=dict)  # the result of each agent's team
    team_rewards: Mapping[int, float] = field(default_factory=dict)  # by the team's number
    birth_rewards: Mapping[Agent, float] = field(default_factory=dict)  # of the lives that begin
    dying: Collection[Agent] = ()  # those of `waiting` that are terminated, and may still be handed a reward
    is_cut: bool = False  # the episode is over because time ran out, even if no agent was left to truncate
    infos: Mapping[Agent, object] = field(default_factory=dict)  # read for the agents that end
    episode_info: object = None  # read if the episode ends
    unlisted: Collection[Agent] = ()  # they have an observation, and are not among the world's agents

    def has_alive(self, agent: Agent) -> bool:
        return agent in self.acting or agent in self.waiting


class World(ABC):
    """One copy of an environment."""

    kind: str  # the kind of environment, as `jaxrl check` prints it
    can_rest = True  # it can pause between episodes while the other worlds go on
    takes_turns = False
    mask_path: str | None = None  # env.mask
    may_pay_dead = False  # its rewards can name an agent that has died

    def __init__(self, env: Any) -> None:
        self.env = env

    @abstractmethod
    def reset(self, seed: int | None) -> TickReport: ...

    def step(self, actions: Actions) -> TickReport:
        """`actions` has an entry for exactly the agents that were last reported as acting."""
        raise TypeError("This world can only step together with the rest of its batch.")

    @abstractmethod
    def spaces(self, agent: Agent) -> tuple[Any, Any]:
        """Those of its observations and of its actions, as the environment gives them."""

    def declared_agents(self) -> Iterable[Agent]:
        """Ids that may appear. It is only a hint, to size the slots by."""
        return ()

    def group_of(self, agent: Agent) -> str | None:
        """The agent's group, if the environment names it. Otherwise the config and the spaces decide."""
        return None

    def team_of(self, agent: Agent) -> int | None:
        """The agent's team, if the environment knows it. Otherwise the config decides."""
        return None

    def observe(self, agent: Agent) -> object:
        """What a waiting agent sees now, if the environment can say so."""
        return None

    def method(self, name: str) -> Callable[..., object] | None:
        """An optional method of the environment or of a wrapper. Not all wrappers forward attributes."""
        return next((found for env in self.layers() if callable(found := getattr(env, name, None))), None)

    def layers(self) -> Iterator[Any]:
        """The environment, and all that it wraps."""
        env = self.env
        for _ in range(_MAX_WRAPPERS):
            yield env
            if (env := getattr(env, "aec_env", getattr(env, "env", None))) is None:
                return


class ArrayReport(NamedTuple):
    """Several worlds of one agent after a tick. Arrays lead with `[world]`, and the next call may overwrite them.

    Observations and masks are arrays that are nested like their space, or a list with an entry for each world.
    """

    obs: Any
    mask: Any
    reward: Any
    terminated: np.ndarray
    truncated: np.ndarray
    ready: np.ndarray  # an agent is there to act on `obs`: the same as before, or a new one if that has ended
    entries: dict[str, np.ndarray]  # of the infos, as `columns_in` gives them
    shown: np.ndarray | None = None  # the worlds that `obs` and `mask` are of, if not all
    final: tuple[list[int], Any] | None = None  # if `obs` is after a reset: some worlds, and their final observations


class WorldBatch:
    """Several worlds. One that `has_arrays` can also be stepped as a whole."""

    has_arrays = False
    vector_size: int | None = None  # of a vectorised environment, which resets itself, and has one of `worlds` for all
    is_resizable = False  # a vectorised one that takes any number of worlds

    def __init__(self, worlds: Sequence[World]) -> None:
        self.worlds = worlds

    def seed_globals(self, seed: int) -> None:
        """Seed `random` and `np.random` in the process that the worlds are in."""
        seed_globals(seed)

    def step(self, moves: Iterable[tuple[int, Actions, int | None]]) -> Iterator[TickReport]:
        """Each move is a world's index, its actions, and any seed for the global generators, which worlds share.

        It steps lazily, so that each report is read before the next world can overwrite its arrays.
        """
        for index, actions, seed in moves:
            if seed is not None:
                seed_quickly(seed)
            yield self.worlds[index].step(actions)

    def reset_arrays(self, indices: list[int], seed: int | None) -> tuple[Any, Any]:
        """The first observations and masks."""
        raise NotImplementedError

    def step_arrays(self, indices: list[int], actions: Any) -> ArrayReport:
        """`actions` is nested like the space, and each of its arrays has a row for each of `indices`."""
        raise NotImplementedError

    def close(self) -> None:
        for env in {id(world.env): world.env for world in self.worlds}.values():
            close_env(env)


def close_env(env: object) -> None:
    with users_code():
        getattr(env, "close", lambda: None)()


def unpack(result: object, method: str, names: str) -> tuple[Any, ...]:
    """`result`, if it is a tuple with one entry for each of the comma-separated `names`."""
    if not isinstance(result, tuple) or len(result) != names.count(",") + 1:
        sent = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
        raise ContractError(f"{method} must return ({names}), but it returned {sent}.")
    return result


def read_reward(given: object) -> float:
    try:
        reward = float(given if isinstance(given, Real) else np.asarray(given).item())
    except (TypeError, ValueError):
        raise ContractError(f"reward must be one number, not {given!r:.60}.") from None
    if not abs(reward) <= LARGEST_REWARD:
        raise ContractError(NOT_FINITE_REWARD)
    return reward
