"""The slot table: the only place in the trainer that knows agents by id."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from numbers import Real
from typing import Protocol, TypeVar

import numpy as np

from jaxrl.config.schema import Config
from jaxrl.envs.adapters.world import LARGEST_REWARD, Agent, TickReport, World, read_reward
from jaxrl.envs.host.exchange import Exchange, Place, SlotAllocator
from jaxrl.envs.host.extras import ParamsSender, read_duration, world_state
from jaxrl.envs.host.late_pay import DeadAgents, Ended
from jaxrl.envs.host.layout import Need, spaces_by_group, usable_spaces
from jaxrl.envs.host.precision import PrecisionCheck
from jaxrl.envs.host.sums import LifeInfos
from jaxrl.envs.infos import LastInfo, numbers_in
from jaxrl.envs.naming import agent_text, group_of, pattern_group, team_of
from jaxrl.envs.worlds import rest_after
from jaxrl.errors import ConfigError, ContractError
from jaxrl.slots.events import NO_GROUP
from jaxrl.slots.faults import BAD_RESULT
from jaxrl.slots.plain import without_envelope
from jaxrl.slots.single import check_parts, read_parts
from jaxrl.slots.spaces import split
from jaxrl.slots.spec import WORLD_STATE, Spaces, WorldSpec

T = TypeVar("T")
_FOREVER = -1
_MAX_REMEMBERED = 1024  # ids without a slot, whose groups are kept in case they are paid
_VANISHED = (
    "it left `agents` with neither its termination nor its truncation set. Such lives are truncated at their last "
    "observation; set one of the two to say how they ended."
)
_UNLISTED = "it has an observation, but is not in `agents`, so it is ignored. If it is alive, add it to `agents`."
_STRAY = (
    "a reward went to this id, which holds no slot. It counts for the episode and for the id's team and group, and "
    "trains nothing. If the agent had died, the dead keep their slots from now on, and earn what they are paid."
)


class Host(Protocol):
    """What a table needs from the process that it runs in."""

    spec: WorldSpec
    summed: dict[str, None]  # the names in infos that are summed over lives, in order

    def make_room(self, need: Need, /) -> None:
        """Return once `spec` has grown and every table is bound to the new exchange."""

    def warn(self, message: str, where: str = "") -> None:
        """Each message is shown once, with the first place at which it applied."""

    def note(self, info: LastInfo) -> None: ...


def where(world: int, agent: Agent | None, tick: int) -> str:
    who = "" if agent is None else f", agent {agent!r}"
    return f"World {world}{who}, tick {tick} of its episode: "


class SlotTable:
    """Writes one world's reports into its row of the exchange, whose outcomes the caller has cleared.

    An ending frees its slot at once, unless the dead may still be paid. An id that comes back is a new life.
    """

    def __init__(self, world: World, index: int, config: Config, host: Host) -> None:
        self.world, self.index, self._config, self._host = world, index, config, host
        self.living: dict[Agent, Place] = {}
        self._dead = DeadAgents(world.may_pay_dead and not config.env.shared_reward)
        self.ticks = self._previous_ticks = self._ticks_in_all = 0
        self.rest = 0  # ticks until its next episode begins
        self.case_seed: int | None = None  # set if it plays one episode of a test set, and then stops
        self.params = ParamsSender(world, config)
        self._results: dict[int, float] = {}  # by team, as declared so far in this episode
        self._acting: list[tuple[Agent, Place]] = []
        self._dying: Collection[Agent] = ()
        self._slotless: dict[Agent, str] = {}  # the groups of this episode's latest ended or stray ids
        self._groups: dict[str, SlotAllocator] = {}
        self._group_cache: dict[Hashable, tuple[str, Spaces]] = {}
        self._infos = LifeInfos(host.summed, config, world.takes_turns)
        self._precision = PrecisionCheck(host.warn, is_sampling=index == 0)

    def bind(self, spec: WorldSpec, exchange: Exchange) -> None:
        self._outcome = exchange.tick.world
        self._state_size = max(group.world_state_size for group in spec.groups.values())
        for name, group in spec.groups.items():
            self._groups.setdefault(name, SlotAllocator()).bind(group, exchange, self.index)

    def actions(self) -> dict[Agent, object]:
        return {agent: slots.action_of(slot) for agent, (slots, slot, _) in self._acting}

    def clear(self) -> None:
        """Empty the world until `reset`. The caller clears its row of the exchange."""
        for slots, slot, _ in [*self.living.values(), *(ended.place for ended in self._dead.by_id.values())]:
            slots.release(slot)
        self.living, self._dead.by_id, self._acting, self.rest = {}, {}, [], _FOREVER
        self._ticks_in_all = 0
        self._infos.clear()

    def reset(self, seed: int | None) -> None:
        self.ticks, self.rest, self._results = 0, 0, {}
        self._slotless, self._dying = {}, ()
        self._dead.are_kept |= self.case_seed is not None
        self.params.new_episode(seed)
        self._write_views(self.located(None, self.world.reset, seed), {})

    def advance(self, report: TickReport) -> None:
        """Record a tick, and reset the world if that ended its episode."""
        self.ticks += 1
        self._ticks_in_all += 1
        self._outcome.duration[self.index] = self._duration(report)
        for agent in report.unlisted:
            self.warn(agent, _UNLISTED)
        unclaimed = self._write_rewards(report)
        limit = self._config.env.max_episode_ticks
        timed_out = not report.done and limit is not None and self.ticks >= limit
        self.located(None, self._infos.add, report, self.living, self._acting, report.done or timed_out)
        for team, reward in report.team_rewards.items():
            self._outcome.team_reward[self.index, team] += reward
        for agent, result in report.results.items():
            self._record_result(agent, result)
        all_continue = not report.died and not report.truncated and self.living.keys() <= report.acting.keys()
        any_truncated = not all_continue and self._end_lives(report)
        if report.done or timed_out:
            self._write_stray(report, unclaimed)
            self._end_episode(report, timed_out, is_cut=timed_out or any_truncated or report.is_cut)
            self._rest_or_reset()
        else:
            if self._dead.by_id:
                self._release_dead(report)
            self._write_views(report, unclaimed)
            self._write_stray(report, unclaimed)
            self._dying = report.dying

    def rest_one_tick(self) -> None:
        """Called instead of `advance` while the world rests."""
        self.rest -= 1
        self._ticks_in_all += 1
        if not self.rest:
            self.reset(None)

    def fault(self, agent: Agent, message: str) -> ContractError:
        return ContractError(self._where(agent) + message)

    def warn(self, agent: Agent, message: str) -> None:
        self._host.warn(message, self._where(agent))

    def located(self, agent: Agent | None, function: Callable[..., T], *arguments: object, ahead: int = 0) -> T:
        """Call `function`, and name the world, the agent and the tick in a refusal. It may work `ahead` of `ticks`."""
        try:
            return function(*arguments)
        except (ConfigError, ContractError) as error:
            raise type(error)(self._where(agent, ahead) + str(error)) from None

    def agent_in(self, group: str, slot: int) -> Agent:
        return next(agent for agent, place in self.living.items() if place[:2] == (self._groups[group], slot))

    def _where(self, agent: Agent | None, ahead: int = 0) -> str:
        return where(self.index, agent, self.ticks + ahead)

    def _rest_or_reset(self) -> None:
        ppo, self._acting = self._config.ppo, []
        if self.case_seed is not None:
            self.rest = _FOREVER
        # Short episodes are frequent and never staggered, so they skip the computation.
        elif ppo.stagger and self.world.can_rest and self.ticks > ppo.rollout_length:
            after = rest_after(self.ticks, self._previous_ticks, self.index, ppo.rollout_length, np)
            self.rest, self._previous_ticks = map(int, after)
        else:
            self._previous_ticks = min(self._previous_ticks, 0)
        if not self.rest:
            self.reset(None)

    @property
    def _ends_rollout(self) -> bool:
        return not self._config.is_only_played and self._ticks_in_all % self._config.ppo.rollout_length == 0

    def _duration(self, report: TickReport) -> float:
        """Where agents take turns, a lap of the living takes 1 however many they are."""
        if name := self._config.env.duration:
            movers = (agent for agent, _ in self._acting)
            return self.located(None, read_duration, name, report, movers) if self.living else 0
        return 1 / max(len(self.living) - len(self._dying), 1) if self.world.takes_turns else 1

    def _write_rewards(self, report: TickReport) -> dict[Agent, float]:
        """Returns the rewards of agents without a slot: those just born, and those that have given theirs up."""
        rewards = {}
        is_shared = self._config.env.shared_reward
        for agent, reward in report.rewards.items():
            if type(reward) is not float or not abs(reward) <= LARGEST_REWARD:
                reward = self.located(agent, read_reward, reward)
            place = self.living.get(agent)
            if place is None and agent in self._dead.by_id and not report.has_alive(agent):
                place = self._dead.by_id[agent].place
                self._dead.are_kept |= bool(reward)
            if is_shared or place is None:
                rewards[agent] = reward
            else:
                place.slots.outcome.reward[place.slot] = reward
        if not is_shared:
            return rewards
        self._write_shared(rewards)
        return {}

    def _write_shared(self, rewards: dict[Agent, float]) -> None:
        """A team's reward is the mean of what its living members report, or if there are none, its paid dead."""
        living, dead = defaultdict(list), defaultdict(list)
        for agent, reward in rewards.items():
            if agent in self.living and agent not in self._dying:
                living[self.living[agent].team].append(reward)
            elif reward and (agent in self._slotless or agent in self._dying):
                dead[self._team_of(agent)].append(reward)
        for team, reported in (dead | living).items():
            self._outcome.team_reward[self.index, team] = math.fsum(reported) / len(reported)

    def _write_stray(self, report: TickReport, rewards: dict[Agent, float]) -> None:
        for agent, reward in rewards.items():
            if not reward:
                continue
            is_present = report.has_alive(agent) or agent in report.died or agent in report.truncated
            self._dead.are_kept |= agent in self._slotless
            if agent in self._slotless or not is_present:  # and so not a newcomer whose life has no tick
                self.warn(agent, _STRAY)
            if agent not in self._slotless:
                self._remember(agent, self._group_without_slot(agent))
            self._outcome.stray_by_group[self._slotless[agent]][self.index, self._team_of(agent)] += reward

    def _group_without_slot(self, agent: Agent) -> str:
        name = pattern_group(agent, self._config)
        with suppress(Exception):  # the environment need not know the spaces of an id that is not alive
            known = spaces_by_group(self._host.spec.groups)
            name = name or group_of(agent, usable_spaces(self.world, agent), known, self._config)
        return name if name and name in self._groups else NO_GROUP

    def _remember(self, agent: Agent, group: str) -> None:
        self._slotless[agent] = group
        if len(self._slotless) > _MAX_REMEMBERED:
            del self._slotless[next(iter(self._slotless))]

    def _record_result(self, agent: Agent, result: object) -> None:
        if not isinstance(result, Real | np.bool_) or not 0 <= float(result) <= 1:
            raise self.fault(agent, BAD_RESULT.format(field=f"team_result is {result!r:.40}, and"))
        self._results[self._team_of(agent)] = float(result)

    def _team_of(self, agent: Agent) -> int:
        team = self.world.team_of(agent)
        return self.located(agent, team_of, agent, self._config) if team is None else team

    def _end_lives(self, report: TickReport) -> bool:
        """Returns whether any was truncated."""
        for agent in report.died:
            if agent in self.living:
                self._end(agent, report)
        cut = {agent: obs for agent, obs in report.truncated.items() if agent in self.living}
        for agent in self.living:
            if not report.has_alive(agent) and agent not in cut:
                self.warn(agent, _VANISHED)
                cut[agent] = None
        for agent, obs in cut.items():
            self._truncate(agent, obs, report)
        return bool(cut)

    def _end_episode(self, report: TickReport, timed_out: bool, is_cut: bool) -> None:
        # As in a JAX world, a survivor that is not truncated shows that its team's end is a true one.
        true_ends = {place.team for place in self.living.values()}
        # Acting agents come first: observing another agent may overwrite their observation.
        for agent in sorted(self.living, key=lambda agent: agent not in report.acting):
            if timed_out and agent not in report.dying:
                obs = report.acting[agent][0] if agent in report.acting else self.world.observe(agent)
                self._truncate(agent, obs, report)
            else:
                self._end(agent, report)
        for agent in list(self._dead.by_id):
            self._close(agent)
        if numbers := numbers_in(report.episode_info):
            self._host.note(LastInfo(numbers, self.index))
        outcome, row = self._outcome, self.index
        outcome.done[row], outcome.timed_out[row], outcome.team_done[row] = True, timed_out, True
        outcome.team_result[row] = [self._results.get(team, math.nan) for team in range(self._host.spec.num_teams)]
        if is_cut:
            outcome.team_cut[row] = [timed_out or team not in true_ends for team in range(self._host.spec.num_teams)]

    def _end(self, agent: Agent, report: TickReport, is_cut: bool = False) -> None:
        """A truncated life is closed at once, since its bootstrapped value stands for all that it could still earn."""
        slots, slot, team = place = self.living.pop(agent)
        slots.presence.alive[slot] = False
        blank = LastInfo({}, self.index, slots.group.name, slot, team, agent_text(agent), is_cut)
        self._dead.by_id[agent] = Ended(place, self._infos.last(agent, report, blank))
        if is_cut:
            self._close(agent)

    def _release_dead(self, report: TickReport) -> None:
        """Close the lives that are due. At a rollout's end, count those whose world has not yet paid a dead agent."""
        for agent in self._dead.due(report):
            self._close(agent)
        if self._ends_rollout and not self._dead.are_kept:
            for agent in self._dead.by_id:
                self._count(agent)

    def _count(self, agent: Agent) -> None:
        place, info = self._dead.by_id[agent]
        if info is not None:
            self._dead.by_id[agent], place.slots.outcome.counted[place.slot] = Ended(place, None), True
            self._host.note(info)

    def _close(self, agent: Agent) -> None:
        self._count(agent)
        slots, slot, _ = self._dead.by_id.pop(agent).place
        slots.outcome.ended[slot], slots.presence.team[slot] = True, 0
        slots.release(slot)
        self._remember(agent, slots.group.name)

    def _truncate(self, agent: Agent, obs: object, report: TickReport) -> None:
        slots, slot, _ = self.living[agent]
        if obs is None:
            for name, last in slots.obs.items():
                slots.final_obs[name][slot] = last[slot]
        else:
            parts = self._read(agent, slots, obs)
            self.located(agent, check_parts, slots.group, parts, "the final ")
            slots.write(slots.final_obs, slot, parts)
            if slots.group.world_state_size:
                slots.final_obs[WORLD_STATE][slot] = self.located(agent, world_state, self.world, self._state_size)
        slots.outcome.truncated[slot] = True
        self._end(agent, report, is_cut=True)

    def _write_views(self, report: TickReport, unclaimed: dict[Agent, float]) -> None:
        self._acting = []
        for agent, (obs, mask) in report.acting.items():
            place = self.living.get(agent) or self._allocate(
                agent, unclaimed.pop(agent, report.birth_rewards.get(agent, 0))
            )
            slots, slot, _ = place
            if type(obs) is np.ndarray and obs.shape == slots.plain_shape:
                slots.obs["obs"][slot] = obs
            else:
                parts = self._read(agent, slots, obs)  # first, since it may reallocate the arrays
                slots.write(slots.obs, slot, parts)
            if self._precision.is_sampling:
                space = slots.group.observation_space
                self._precision.add(slots.group, split(space, without_envelope(space, obs), "obs"), self.ticks)
            if mask is not None or slots.has_masks:
                self.located(agent, slots.write_mask, slot, mask)
            slots.presence.acting[slot] = True
            self._acting.append((agent, place))
        if self._state_size and self._acting:
            self._write_world_state()
        for agent in report.waiting:
            if agent not in self.living:
                slots, slot, _ = self._allocate(agent, unclaimed.pop(agent, 0.0))
                for last in slots.obs.values():
                    last[slot] = 0  # not the previous occupant's

    def _write_world_state(self) -> None:
        state = self.located(self._acting[0][0], world_state, self.world, self._state_size)
        for _, (slots, slot, _) in self._acting:
            if slots.group.world_state_size:
                slots.obs[WORLD_STATE][slot] = state

    def _allocate(self, agent: Agent, birth_reward: float) -> Place:
        limit = self._config.env.capacity
        if limit is not None and len(self.living) >= limit:
            raise self.fault(agent, f"there is no slot for it, as env.capacity is {limit}. Raise or unset that.")
        slots = self._slots_of(agent)
        if (evicted := self._dead.to_evict(slots, limit)) is not None:
            self._close(evicted)
        if slots.occupied == slots.group.capacity:
            self._make_room(agent, slots=slots.group.capacity + 1)
        place = self.living[agent] = Place(slots, slots.take(), self._team_of(agent))
        presence, slot = slots.presence, place.slot
        presence.alive[slot] = presence.born[slot] = slots.mask[slot] = True
        presence.birth_reward[slot], presence.team[slot] = birth_reward, place.team
        return place

    def _slots_of(self, agent: Agent) -> SlotAllocator:
        """The allocator of the agent's group. Comparing spaces is slow, so this is cached by their identity."""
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

    def _read(self, agent: Agent, slots: SlotAllocator, obs: object) -> dict[str, np.ndarray]:
        parts = self.located(agent, read_parts, slots.group, obs)
        for name in slots.group.sequences:
            if len(parts[name]) > slots.group.max_entities:
                self._make_room(agent, entities=len(parts[name]))
        return parts

    def _make_room(self, agent: Agent, slots: int = 1, entities: int = 1) -> None:
        self._host.make_room(Need(agent, usable_spaces(self.world, agent), slots, entities, self.world.group_of(agent)))
