"""Read and check what a `SlotEnv` declares: its groups, capacities, spaces and teams."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import chex
import gymnasium
import jax

from jaxrl.config.schema import Config
from jaxrl.envs.naming import check_group_names
from jaxrl.errors import ConfigError, ContractError
from jaxrl.slots.contract import SlotEnv
from jaxrl.slots.spaces import parts_of, without_part
from jaxrl.slots.spec import SOLE_GROUP, GroupSpec, WorldSpec


def declared_spec(env: SlotEnv, config: Config, world_state: Callable[[], chex.ArrayTree]) -> WorldSpec:
    """Check what `env` declares. `world_state` gives that field's shapes, and is called only if a critic reads it."""
    capacity = _attribute(env, "capacity")
    capacities = dict(capacity) if isinstance(capacity, Mapping) else {SOLE_GROUP: capacity}
    if not capacities or not all(isinstance(name, str) and name for name in capacities):
        raise ContractError(f"capacity must name its groups with text, but it is {capacity!r}.")
    check_group_names(config, capacities)
    groups = {}
    for name, slots in capacities.items():
        reads_world_state = config.for_group(name).network.critic == "world_state"
        groups[name] = GroupSpec(
            name,
            _count(slots, f"Group '{name}': capacity"),
            without_part(_space(env, "observation_space", name), config.env.mask),
            _space(env, "action_space", name),
            _world_state_size(world_state()) if reads_world_state else 0,
        )
    return WorldSpec(groups, _count(env.num_teams, "num_teams"))


def _world_state_size(world_state: chex.ArrayTree) -> int:
    size = sum(part.size for part in jax.tree.leaves(world_state))
    if not size:
        raise ConfigError("network.critic is world_state, but the environment gives no world_state.")
    return size


def _attribute(env: SlotEnv, name: str) -> Any:
    if not hasattr(env, name):
        raise ContractError(f"{type(env).__name__} has no `{name}`. Set it on the class or in __init__.")
    return getattr(env, name)


def _count(value: object, what: str) -> int:
    if not isinstance(value, Integral) or value < 1:
        raise ContractError(f"{what} must be a whole number of at least 1, but it is {value!r}.")
    return int(value)


def _space(env: SlotEnv, attribute: str, group: str) -> gymnasium.Space:
    """One space may serve all groups."""
    space = _attribute(env, attribute)
    if isinstance(env.capacity, Mapping) and isinstance(space, Mapping) and not isinstance(space, gymnasium.Space):
        if group not in space:
            raise ContractError(f"{attribute} has no entry for the group '{group}'; it has {list(space)}.")
        space = space[group]
    if not isinstance(space, gymnasium.Space):
        raise ContractError(f"Group '{group}': {attribute} must be a gymnasium space, not a {type(space).__name__}.")
    if any(isinstance(part, gymnasium.spaces.Sequence) for part in parts_of(space, "obs").values()):
        raise ContractError(
            f"Group '{group}': a JAX world's shapes are fixed, so {attribute} cannot hold a Sequence. Use a Box "
            "of [entity, feature] padded with zeros, and set its network.encoders entry to attention."
        )
    return space
