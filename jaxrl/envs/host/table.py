"""The slot table: the only place in the trainer that knows agents by id."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxrl.config.schema import Config
from jaxrl.envs.host.allocator import SlotAllocator
from jaxrl.envs.host.exchange import Exchange
from jaxrl.envs.host.infos import LastInfo, numbers_in
from jaxrl.envs.host.layout import Need, spaces_by_group, usable_spaces
from jaxrl.envs.host.optional_methods import ParamsHook, world_state
from jaxrl.envs.host.precision import PrecisionWatch
from jaxrl.envs.host.source import Agent, TickReport, World
from jaxrl.envs.naming import agent_text, group_of, pattern_group, team_of
from jaxrl.envs.stagger import rest_after
from jaxrl.errors import ContractError
from jaxrl.slots.actions import Index
from jaxrl.slots.faults import BAD_RESULT, NOT_FINITE
from jaxrl.slots.single import check_parts, read_parts
from jaxrl.slots.spec import WORLD_STATE, WorldSpec

_FOR_EVER = -1
_LARGEST_REWARD = float(np.finfo(np.float32).max)
_VANISHED = (
    "An agent left `agents` with neither its termination nor its truncation set. Such lives are truncated at "
    "their last observation; set one of the two to say how they ended."
)
_STRAY = "A reward went to an id that is no living agent's. Such rewards are counted in the metrics, and train nothing."


class Host(Protocol):
    """What a table needs from the process that it runs in."""

    spec: WorldSpec

    def make_room(self, need: Need, /) -> None:
        """Return once `spec` has grown and every table is bound to the new exchange."""

    def warn(self, message: str) -> None: ...

    def note(self, info: LastInfo) -> None: ...


class Place(NamedTuple):
    slots: SlotAllocator
    slot: int
    team: int


class SlotTable:
    """Writes one world's reports into its row of the exchange, whose outcomes the caller has cleared.

    Every ending frees its slot at once, and an id that comes back is a new life.
    """

    def __init__(self, world: World, index: int, config: Config, host: Host) -> None:
        self.world, self.index, self._config, self._host = world, index, config, host
        self.living: dict[Agent, Place] = {}
        self.ticks = self._previous_ticks = 0
        self.rest = 0  # ticks until its next episode begins
        self.case_seed: int | None = None  # if its episode is one of a test set, and its last
        self.params = ParamsHook(world, config)
        self._names_lives = config.is_only_played
        self._results: dict[int, float] = {}  # by team, as declared so far in this episode
        self._acting: list[tuple[Agent, Place]] = []
        self._groups: dict[str, SlotAllocator] = {}
        self._group_cache: dict[Any, tuple[str, Any]] = {}
        self._precision = PrecisionWatch(host.warn) if index == 0 else None

    def bind(self, spec: WorldSpec, exchange: Exchange) -> None:
        self._outcome = exchange.tick.world
        self._state_size = max(group.world_state_size for group in spec.groups.values())
        for name, group in spec.groups.items():
            self._groups.setdefault(name, SlotAllocator()).bind(group, exchange, self.index)

    def actions(self) -> dict[Agent, Any]:
        return {agent: slots.group.actions.pick(slots.actions, slot, Index) for agent, (slots, slot, _) in self._acting}

    def clear(self) -> None:
        """It stands empty until `reset`. The caller clears its row."""
        for slots, slot, _ in self.living.values():
            slots.release(slot)
        self.living, self._acting, self.rest = {}, [], _FOR_EVER

    def reset(self, seed: int | None) -> None:
        self.ticks, self.rest, self._results = 0, 0, {}
        self.params.new_episode(seed)
        self._place_the_living(self.world.reset(seed), {})

    def advance(self, report: TickReport) -> None:
        """Record a tick, and reset the world if that ended its episode."""
        self.ticks += report.takes_time
        if report.warning:
            self._host.warn(report.warning)
        unclaimed = self._pay(report.rewards)
        for team, reward in report.team_rewards.items():
            self._outcome.team_reward[self.index, team] += reward
        for agent, result in report.results.items():
            self._declare(agent, result)
        all_go_on = not report.died and not report.truncated and self.living.keys() <= report.acting.keys()
        terminated = [self.living[agent].team for agent in report.terminated if agent in self.living]
        truncated = [] if all_go_on else self._end_lives(report)
        limit = self._config.env.max_episode_ticks
        timed_out = not report.done and limit is not None and self.ticks >= limit
        if report.done or timed_out:
            self._end_episode(report, timed_out, truncated, terminated)
            self._rest_or_reset()
        else:
            self._place_the_living(report, unclaimed)
            if any(reward and agent not in report.died for agent, reward in unclaimed.items()):
                self._host.warn(_STRAY)
        if unclaimed:
            self._outcome.stray_reward[self.index] = sum(unclaimed.values())

    def rest_on(self) -> None:
        """In place of `advance`, while `rest` lasts."""
        self.rest -= 1
        if not self.rest:
            self.reset(None)

    def fault(self, agent: Agent, message: str) -> ContractError:
        return ContractError(f"World {self.index}, agent {agent!r}, tick {self.ticks} of its episode: {message}")

    def agent_in(self, group: str, slot: int) -> Agent:
        return next(agent for agent, place in self.living.items() if place[:2] == (self._groups[group], slot))

    def _rest_or_reset(self) -> None:
        ppo, self._acting = self._config.ppo, []
        if self.case_seed is not None:
            self.rest = _FOR_EVER
        # Short episodes come by the thousand, and are spared the arithmetic.
        elif ppo.stagger and self.world.can_rest and self.ticks > ppo.rollout_length:
            after = rest_after(self.ticks, self._previous_ticks, self.index, ppo.rollout_length, np)
            self.rest, self._previous_ticks = map(int, after)
        else:
            self._previous_ticks = min(self._previous_ticks, 0)
        if not self.rest:
            self.reset(None)

    def _pay(self, rewards: Any) -> dict[Agent, float]:
        """Returns the rewards of those who hold no slot: the newborn, and the long dead."""
        unclaimed = {}
        shared: dict[int, list[float]] = {}
        for agent, reward in rewards.items():
            if type(reward) is not float or not abs(reward) <= _LARGEST_REWARD:
                reward = self._number(agent, reward)
            if (place := self.living.get(agent)) is None:
                unclaimed[agent] = reward
            elif self._config.env.shared_reward:
                shared.setdefault(place.team, []).append(reward)
            else:
                place.slots.outcome.reward[place.slot] = reward
        for team, reported in shared.items():
            self._outcome.team_reward[self.index, team] = math.fsum(reported) / len(reported)
        return {} if self._config.env.shared_reward else unclaimed  # theirs would be the same reward again

    def _number(self, agent: Agent, given: Any) -> float:
        try:
            reward = float(given if isinstance(given, Real) else np.asarray(given).item())
        except (TypeError, ValueError):
            raise self.fault(agent, f"reward must be one number, not {given!r:.60}.") from None
        if not abs(reward) <= _LARGEST_REWARD:
            raise self.fault(agent, NOT_FINITE.format(field="reward"))
        return reward

    def _declare(self, agent: Agent, result: Any) -> None:
        if not isinstance(result, Real | np.bool_) or not 0 <= float(result) <= 1:
            raise self.fault(agent, BAD_RESULT.format(field=f"team_result is {result!r:.40}, and"))
        self._results[self._team_of(agent)] = float(result)

    def _team_of(self, agent: Agent) -> int:
        return team_of(agent, self._config) if (team := self.world.team_of(agent)) is None else team

    def _end_lives(self, report: TickReport) -> list[int]:
        """Returns the team of each one who was truncated."""
        for agent in report.died:
            if agent in self.living:
                self._end(agent, report)
        cut = {agent: obs for agent, obs in report.truncated.items() if agent in self.living}
        for agent in self.living:
            if agent not in report.acting and agent not in report.waiting and agent not in cut:
                self._host.warn(_VANISHED)
                cut[agent] = None
        return [self._truncate(agent, obs, report) for agent, obs in cut.items()]

    def _end_episode(self, report: TickReport, timed_out: bool, truncated: list[int], terminated: list[int]) -> None:
        """`truncated` and `terminated` hold the team of each one who has just ended in that way."""
        # Flags by agent do not say how a team ended, so it goes as most of its members do.
        true_ends = {team for team in truncated if terminated.count(team) >= truncated.count(team)}
        true_ends |= {place.team for place in self.living.values()}
        # Those acting come first: asking what another sees may write over their observation.
        for agent in sorted(self.living, key=lambda agent: agent not in report.acting):
            if timed_out:
                obs = report.acting[agent][0] if agent in report.acting else self.world.observe(agent)
                self._truncate(agent, obs, report)
            else:
                self._end(agent, report)
        self._note(report.episode_info)
        outcome, row = self._outcome, self.index
        outcome.done[row], outcome.timed_out[row], outcome.team_done[row] = True, timed_out, True
        outcome.team_result[row] = [self._results.get(team, math.nan) for team in range(self._host.spec.num_teams)]
        if timed_out or truncated:
            outcome.team_cut[row] = [timed_out or team not in true_ends for team in range(self._host.spec.num_teams)]

    def _note(self, info: Any, *life: Any) -> None:
        numbers = numbers_in(info) if isinstance(info, Mapping) and info else {}
        if numbers or (life and self._names_lives):
            self._host.note(LastInfo(numbers, self.index, *life))

    def _end(self, agent: Agent, report: TickReport, is_cut: bool = False) -> None:
        slots, slot, team = self.living.pop(agent)
        self._note(report.infos.get(agent), slots.group.name, slot, team, agent_text(agent), is_cut)
        slots.outcome.ended[slot], slots.presence.alive[slot], slots.presence.team[slot] = True, False, 0
        slots.release(slot)

    def _truncate(self, agent: Agent, obs: Any, report: TickReport) -> int:
        slots, slot, team = self.living[agent]
        if obs is None:
            for name, last in slots.obs.items():
                slots.final_obs[name][slot] = last[slot]
        else:
            parts = self._read(agent, slots, obs)
            self._guard(agent, check_parts, slots.group, parts, "the final ")
            slots.write(slots.final_obs, slot, parts)
            if slots.group.world_state_size:
                slots.final_obs[WORLD_STATE][slot] = self._guard(agent, world_state, self.world, self._state_size)
        slots.outcome.truncated[slot] = True
        self._end(agent, report, is_cut=True)
        return team

    def _place_the_living(self, report: TickReport, unclaimed: dict[Agent, float]) -> None:
        self._acting = []
        for agent, (obs, mask) in report.acting.items():
            place = self.living.get(agent) or self._allocate(
                agent, unclaimed.pop(agent, report.birth_rewards.get(agent, 0))
            )
            slots, slot, _ = place
            if type(obs) is np.ndarray and obs.shape == slots.plain_shape:
                slots.obs["obs"][slot] = obs
            else:
                parts = self._read(agent, slots, obs)  # first: it may move the arrays
                slots.write(slots.obs, slot, parts)
            if self._precision and not self._precision.see(slots.group, obs):
                self._precision = None
            if mask is not None or slots.has_masks:
                self._guard(agent, slots.write_mask, slot, mask)
            slots.presence.acting[slot] = True
            self._acting.append((agent, place))
        if self._state_size and self._acting:
            self._show_state()
        for agent in report.waiting:
            if agent not in self.living:
                slots, slot, _ = self._allocate(agent, unclaimed.pop(agent, 0.0))
                for last in slots.obs.values():
                    last[slot] = 0  # not the previous occupant's

    def _show_state(self) -> None:
        state = self._guard(self._acting[0][0], world_state, self.world, self._state_size)
        for _, (slots, slot, _) in self._acting:
            if slots.group.world_state_size:
                slots.obs[WORLD_STATE][slot] = state

    def _allocate(self, agent: Agent, birth_reward: float) -> Place:
        limit = self._config.env.capacity
        if limit is not None and len(self.living) >= limit:
            raise self.fault(agent, f"there is no slot for it, as env.capacity is {limit}. Raise or unset that.")
        slots = self._slots_of(agent)
        if slots.is_full:
            self._make_room(agent, slots=slots.group.capacity + 1)
        place = self.living[agent] = Place(slots, slots.take(), self._team_of(agent))
        presence, slot = slots.presence, place.slot
        presence.alive[slot] = presence.born[slot] = slots.mask[slot] = True
        presence.birth_reward[slot], presence.team[slot] = birth_reward, place.team
        return place

    def _slots_of(self, agent: Agent) -> SlotAllocator:
        """Comparing spaces is slow, so the answer is kept for as long as they are the same objects."""
        if (declared := self.world.group_of(agent)) is not None:
            if declared not in self._groups:
                self._make_room(agent)
            return self._groups[declared]
        given = self.world.spaces(agent)
        key = (pattern_group(agent, self._config), *map(id, given))
        if key not in self._group_cache:
            spaces = usable_spaces(self.world, agent)
            while (
                name := group_of(agent, spaces, spaces_by_group(self._host.spec.groups), self._config)
            ) not in self._groups:
                self._make_room(agent)
            if len(self._group_cache) >= 256:
                self._group_cache.clear()
            self._group_cache[key] = name, given  # holding them keeps their ids from being reused
        return self._groups[self._group_cache[key][0]]

    def _read(self, agent: Agent, slots: SlotAllocator, obs: Any) -> dict[str, np.ndarray]:
        parts = self._guard(agent, read_parts, slots.group, obs, self._host.warn)
        for name in slots.group.sequences:
            if len(parts[name]) > slots.group.max_entities:
                self._make_room(agent, entities=len(parts[name]))
        return parts

    def _make_room(self, agent: Agent, slots: int = 1, entities: int = 1) -> None:
        self._host.make_room(Need(agent, usable_spaces(self.world, agent), slots, entities, self.world.group_of(agent)))

    def _guard(self, agent: Agent, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except ContractError as error:
            raise self.fault(agent, str(error)) from None
