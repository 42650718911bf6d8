"""How many slots host worlds get, in which groups, and how that grows."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice

import gymnasium
from gymnasium import spaces

from jaxrl.config.schema import Config
from jaxrl.envs.adapters.world import MAX_DECLARED, Agent, World
from jaxrl.envs.host.extras import ParamsSender, world_state
from jaxrl.envs.naming import check_patterns, group_agents, group_of, team_of
from jaxrl.errors import ConfigError, ContractError
from jaxrl.runtime import cluster
from jaxrl.slots.plain import MASK_KEY, build_space, describe_space, is_a
from jaxrl.slots.spaces import without_part
from jaxrl.slots.spec import GroupSpec, Spaces, WorldSpec

_MAX_GROUPS = 32  # each has its own network, and each new one recompiles the update
_MAX_TRUSTED_AGENTS = 64  # a longer `possible_agents` may list ids that are never alive together
_MAX_EMPTY_TICKS = 1000


@dataclass(frozen=True)
class Need:
    """One world's request for more slots, more entities or a new group, on behalf of `agent`."""

    agent: Agent
    spaces: Spaces
    slots: int = 1
    entities: int = 1
    group: str | None = None  # if the environment names it


def usable_spaces(world: World, agent: Agent) -> Spaces:
    observation, action = (
        build_space(describe_space(space)) if is_a(space, "Space") and not isinstance(space, gymnasium.Space) else space
        for space in world.spaces(agent)
    )
    for name, space in (("observation_space", observation), ("action_space", action)):
        if not isinstance(space, gymnasium.Space):
            raise ContractError(f"{name} of {agent!r} must be a gymnasium space, not a {type(space).__name__}.")
    return without_mask_and_text(without_part(observation, world.mask_path)), action


def first_spec(probe: World, config: Config, known: Mapping[str, Spaces]) -> WorldSpec:
    """The groups seen at a reset of `probe`, and those that it declares. `known` ones keep their names."""
    ParamsSender(probe, config).new_episode(config.seed)
    present = _first_agents(probe, config.seed)
    declared = list(islice(probe.declared_agents(), 1024))
    agents = {agent: usable_spaces(probe, agent) for agent in [*declared, *present]}
    if not any(pair in known.values() for pair in agents.values()):
        known = {}  # a different environment altogether, which the caller reports
    for agent in present:
        team_of(agent, config)  # refuses an agent that has none
    if declared and not known:  # a stored run may be played with fewer agents than it was trained with
        check_patterns([*present, *islice(probe.declared_agents(), MAX_DECLARED)], config)
    groups = group_agents(agents, config, known)
    living, listed = (Counter(groups[agent] for agent in dict.fromkeys(some)) for some in (present, agents))
    specs = {}
    for name, pair in {**known, **{groups[agent]: pair for agent, pair in agents.items()}}.items():
        expected = listed[name] if listed[name] <= max(_MAX_TRUSTED_AGENTS, 2 * living[name]) else 2 * living[name]
        limit = config.env.capacity
        # With a limit, a group gets all of it, unless the world has declared how few of its agents are in that group.
        slots = limit if limit and (len(listed) == 1 or not declared) else max(expected, 1)
        specs[name] = GroupSpec(name, min(slots, limit or slots), *pair)
        if config.for_group(name).network.critic == "world_state":
            specs[name] = replace(specs[name], world_state_size=len(world_state(probe)))
    return WorldSpec(
        _check_group_count(specs),
        max(1, len(config.env.teams)),
        takes_turns=probe.takes_turns,
        costs=tuple(config.limits),
    )


def with_room(spec: WorldSpec, needs: Iterable[Need], config: Config) -> WorldSpec:
    """`spec`, grown to meet `needs`. A size that grows at least doubles, so that recompiling stays rare."""
    groups = dict(spec.groups)
    for need in needs:
        name = need.group or group_of(need.agent, need.spaces, spaces_by_group(groups), config)
        group = groups.get(name) or _late_group(name, need, spec, config)
        slots = _double_until(group.capacity, need.slots)
        entities = _double_until(group.max_entities, need.entities)
        groups[name] = replace(group, capacity=min(slots, config.env.capacity or slots), max_entities=entities)
    return replace(spec, groups=_check_group_count(groups))


def largest_in_cluster(spec: WorldSpec) -> WorldSpec:
    """`spec` itself, unless another process has needed more room."""
    local = [size for group in spec.groups.values() for size in (group.capacity, group.max_entities)]
    if (largest := cluster.largest_of_all(local)) == local:
        return spec
    sizes = zip(spec.groups.items(), largest[::2], largest[1::2], strict=True)
    groups = {name: replace(group, capacity=slots, max_entities=entities) for (name, group), slots, entities in sizes}
    return replace(spec, groups=groups)


def spaces_by_group(groups: Mapping[str, GroupSpec]) -> dict[str, Spaces]:
    return {name: (group.observation_space, group.action_space) for name, group in groups.items()}


def _late_group(name: str, need: Need, spec: WorldSpec, config: Config) -> GroupSpec:
    if cluster.process_count() > 1:
        raise ConfigError(
            f"The agent {need.agent!r} starts the new group '{name}' in mid-run, and several processes have "
            "to know all groups at the start. List it in possible_agents."
        )
    critics = {config.for_group(other).network.critic for other in spec.groups}
    reads_state = config.for_group(name).network.critic == "world_state"
    size = max(group.world_state_size for group in spec.groups.values()) if reads_state else 0
    if ("team" in critics and spec.rule.groups_meet) or (reads_state and not size):
        raise ConfigError(
            f"The agent {need.agent!r} starts the new group '{name}' in mid-run, and this network.critic "
            "has to know all groups at the start. List it in possible_agents, or use shared or separate."
        )
    return GroupSpec(name, 1, *need.spaces, size)


def _check_group_count(groups: dict[str, GroupSpec]) -> dict[str, GroupSpec]:
    if len(groups) > _MAX_GROUPS:
        raise ContractError(
            f"The agents have more than {_MAX_GROUPS} different pairs of spaces, and each needs its own policy. "
            "Pad their observations to a few common sizes, and mask the actions that some lack."
        )
    return groups


def _double_until(size: int, needed: int) -> int:
    while size < needed:
        size *= 2
    return size


def _first_agents(probe: World, seed: int) -> list[Agent]:
    """A world may begin empty. If it also declares no agents, it is stepped until one appears."""
    report = probe.reset(seed)
    for _ in range(_MAX_EMPTY_TICKS):
        if report.acting or report.waiting or any(True for _ in probe.declared_agents()):
            return [*report.acting, *report.waiting]
        report = probe.reset(None) if report.done else probe.step({})
    raise ContractError(f"No agent appeared in {_MAX_EMPTY_TICKS} ticks, and the environment has no possible_agents.")


def without_mask_and_text(space: gymnasium.Space, top: bool = True) -> gymnasium.Space:
    """A mask is not an input, and the policy reads no text, such as MiniGrid's mission."""
    if not isinstance(space, spaces.Dict):
        return space
    kept = {
        key: without_mask_and_text(part, top=False)
        for key, part in space.spaces.items()
        if not (top and key == MASK_KEY) and not (part.dtype is not None and part.dtype.kind == "U")
    }
    return spaces.Dict(kept)
