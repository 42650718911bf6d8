"""What every adapter of a Python environment provides: reports by agent id, with no slots in sight."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxrl.envs.naming import Spaces
from jaxrl.errors import ContractError

Agent = Hashable
_MOST_WRAPPERS = 32


@dataclass(slots=True)
class TickReport:
    """One world after a reset or a tick. Its arrays may be overwritten by the next call on any world.

    An id that is both in `died` or `truncated` and in `acting` or `waiting` has ended one life and begun
    another; its reward is the old life's. A living agent that is in none of these has vanished.
    """

    acting: Mapping[Agent, tuple[Any, Any]] = field(default_factory=dict)  # observation, and mask or None
    waiting: Collection[Agent] = ()
    rewards: Mapping[Agent, Any] = field(default_factory=dict)
    died: Collection[Agent] = ()
    truncated: Mapping[Agent, Any] = field(default_factory=dict)  # the final observation; None = the last one seen
    done: bool = False  # any who are still living die with it
    results: Mapping[Agent, Any] = field(default_factory=dict)  # declared for each one's team
    team_rewards: Mapping[int, float] = field(default_factory=dict)  # by the team's number
    birth_rewards: Mapping[Agent, float] = field(default_factory=dict)  # of the lives that begin
    terminated: Collection[Agent] = ()  # those of `died` who were told that no time limit came with it
    takes_time: bool = True  # it counts towards `env.max_episode_ticks`
    infos: Mapping[Agent, Any] = field(default_factory=dict)  # read for those who end
    episode_info: Any = None  # read if the episode ends
    warning: str = ""  # shown once in a run


class World(ABC):
    """One copy of an environment."""

    kind: str  # of environment, for `check`
    can_rest = True  # it can stand still between episodes while the others go on
    takes_turns = False

    def __init__(self, env: Any) -> None:
        self.env = env

    @abstractmethod
    def reset(self, seed: int | None) -> TickReport: ...

    @abstractmethod
    def step(self, actions: dict[Agent, Any]) -> TickReport:
        """`actions` has an entry for exactly those who were last reported as acting."""

    @abstractmethod
    def spaces(self, agent: Agent) -> Spaces: ...

    def declared_agents(self) -> Iterable[Agent]:
        """Ids that may appear. It is only a hint, to size the slots by."""
        return ()

    def group_of(self, agent: Agent) -> str | None:
        """If the environment names its groups. Otherwise the config and the spaces decide."""
        return None

    def team_of(self, agent: Agent) -> int | None:
        """If the environment knows its teams. Otherwise the config decides."""
        return None

    def observe(self, agent: Agent) -> Any:
        """What a waiting agent sees now, if the environment can say so."""
        return None

    def method(self, name: str) -> Callable[..., Any] | None:
        """One that the environment may have, under any number of wrappers. Not all of them hand attributes on."""
        return next((found for env in self.layers() if callable(found := getattr(env, name, None))), None)

    def layers(self) -> Iterator[Any]:
        """The environment, and all that it wraps."""
        env = self.env
        for _ in range(_MOST_WRAPPERS):
            yield env
            if (env := getattr(env, "aec_env", getattr(env, "env", None))) is None:
                return


class Source:
    """Several worlds. A vectorised environment overrides `step` to advance them all at once."""

    def __init__(self, worlds: Sequence[World]) -> None:
        self.worlds = worlds

    def step(self, indices: Sequence[int], actions: list[dict[Agent, Any]]) -> Iterator[TickReport]:
        """Lazily, so that each report is read before the next world can write over it."""
        return (self.worlds[index].step(of_world) for index, of_world in zip(indices, actions, strict=True))

    def close(self) -> None:
        for env in {id(world.env): world.env for world in self.worlds}.values():
            if hasattr(env, "close"):
                env.close()


def unpack(result: Any, method: str, names: str) -> tuple[Any, ...]:
    """`result`, if it is a tuple with one entry for each of the comma-separated `names`."""
    if not isinstance(result, tuple) or len(result) != names.count(",") + 1:
        sent = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
        raise ContractError(f"{method} must return ({names}), but it returned {sent}.")
    return result
