"""The static description of a world: all that the policy and the learner may know about it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from gymnasium import spaces

from jaxrl.errors import ContractError
from jaxrl.slots.actions import ActionLayout
from jaxrl.slots.events import EpisodeRule
from jaxrl.slots.spaces import SIMPLE, parts_of, size_of

Spaces = tuple[spaces.Space, spaces.Space]  # observation, action
SOLE_GROUP = "agent"  # the group of a world that names none
WORLD_STATE = "world_state"


@dataclass(frozen=True, eq=False)
class GroupSpec:
    """Agents that share spaces and a policy."""

    name: str
    capacity: int
    observation_space: spaces.Space
    action_space: spaces.Space
    world_state_size: int = 0  # 0 unless this group's critic reads the world's state
    max_entities: int = 16  # the room for each Sequence in the observation; no weight depends on it

    def __post_init__(self) -> None:
        with errors_name_group(self.name):
            _check_observations(self.observation_space)
            _check_actions(self.action_space)

    @cached_property
    def sequences(self) -> dict[str, spaces.Sequence]:
        parts = parts_of(self.observation_space, "obs")
        return {name: part for name, part in parts.items() if isinstance(part, spaces.Sequence)}

    @cached_property
    def actor_inputs(self) -> dict[str, spaces.Space]:
        """A Sequence is held as rows padded with zeros, whose last column is 1 where the row is in use."""
        return parts_of(self.observation_space, "obs") | {
            name: spaces.Box(-np.inf, np.inf, (self.max_entities, spaces.flatdim(part.feature_space) + 1))
            for name, part in self.sequences.items()
        }

    @cached_property
    def inputs(self) -> dict[str, spaces.Space]:
        """The actor's inputs, and those that only the critic reads."""
        if not self.world_state_size:
            return self.actor_inputs
        return self.actor_inputs | {WORLD_STATE: spaces.Box(-np.inf, np.inf, (self.world_state_size,))}

    @cached_property
    def actions(self) -> ActionLayout:
        return ActionLayout(self.action_space)


@dataclass(frozen=True, eq=False)
class WorldSpec:
    groups: dict[str, GroupSpec]
    num_teams: int = 1
    rule: EpisodeRule = field(default_factory=EpisodeRule)
    takes_turns: bool = False  # it is known that one agent decides on each tick
    costs: tuple[str, ...] = ()  # a JAX world's, or those that a Python world's limits name

    @property
    def slots(self) -> int:
        return sum(group.capacity for group in self.groups.values())


@contextmanager
def errors_name_group(name: str) -> Iterator[None]:
    """Name the group in any violation of the contract found inside."""
    try:
        yield
    except ContractError as error:
        raise ContractError(f"Group '{name}': {error}") from None


def _supported_parts(space: spaces.Space, name: str, attribute: str) -> dict[str, spaces.Space]:
    parts = parts_of(space, name)
    for part_name, part in parts.items():
        is_entity_list = name == "obs" and isinstance(part, spaces.Sequence) and part.feature_space.is_np_flattenable
        if not isinstance(part, SIMPLE) and not is_entity_list:
            raise ContractError(
                f"{part_name} is a {type(part).__name__}. Build {attribute} from gymnasium's Box, Discrete, "
                "MultiDiscrete, MultiBinary, Dict and Tuple."
            )
    return parts


def _check_observations(space: spaces.Space) -> None:
    parts = _supported_parts(space, "obs", "observation_space")
    if not any(isinstance(part, spaces.Sequence) or size_of(part) for part in parts.values()):
        raise ContractError("there are no observations. Give the environment's observation_space at least one.")


def _check_actions(space: spaces.Space) -> None:
    _supported_parts(space, "action", "action_space")
    layout = ActionLayout(space)
    if not layout.branches and not layout.continuous_size:
        raise ContractError(
            "there are no action branches and no continuous actions. Give the environment's action_space at least one."
        )
    for branch, size in enumerate(layout.branches):
        if size < 1:
            raise ContractError(
                f"action branch {branch} has size {size}. "
                "Give it at least one action in the environment's action_space, or remove it."
            )
