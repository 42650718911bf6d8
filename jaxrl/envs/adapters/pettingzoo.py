"""Multi-agent environments: PettingZoo's parallel and turn-based (AEC) APIs, and those shaped like them."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from jaxrl.config.references import import_module
from jaxrl.envs.adapters.gymnasium import portable
from jaxrl.envs.adapters.world import Agent, TickReport, World, read_reward, unpack
from jaxrl.errors import ConfigError, ContractError, import_extra, suggest
from jaxrl.slots.plain import mask_in

if TYPE_CHECKING:
    from jaxrl.envs.adapters.world import Actions

    ByAgent = Mapping[Agent, object]

ALL = "__all__"  # in terminations or truncations: whether the episode is over
COMMON = "__common__"  # in infos: RLlib's key for what belongs to no single agent
RESULT = "team_result"  # in an agent's info
STEP = "observations, rewards, terminations, truncations, infos"
_TURN_BASED = "turn_based_aec_to_parallel_wrapper"
_TERMINATED = object()  # in place of a final observation
AGENT_LISTS = ("possible_agents", "agents", "_agent_ids")


def factory(name: str) -> Callable[..., object]:
    """`name` is `ID`, or `module:ID` where importing the module registers it. The parallel form is preferred."""
    pettingzoo = import_extra("pettingzoo", "'pettingzoo>=1.28'")
    if not hasattr(pettingzoo, "aec_registry"):
        raise ConfigError("This release of PettingZoo has no ids. Name the module, as in package.game_v1:parallel_env")
    module, _, wanted = name.rpartition(":")
    if module:
        import_module(module)
    for form, registry in (("parallel", pettingzoo.parallel_registry), ("aec", pettingzoo.aec_registry)):
        for env_id in registry:
            if _normalise_id(wanted) in (_normalise_id(env_id), _normalise_id(env_id.rpartition("/")[2])):
                return partial(_make, pettingzoo, form, portable(registry[env_id]))
    known = [_normalise_id(env_id.rpartition("/")[2]) for env_id in pettingzoo.aec_registry]
    hint = "" if module else " If a package registers it, write pettingzoo:PACKAGE:ID."
    raise ConfigError(f"PettingZoo has no environment '{wanted}'. {suggest(wanted, known)}{hint}")


def _normalise_id(env_id: str) -> str:
    """`classic/tictactoe-v3` and `classic.tictactoe_v3` are the same."""
    return env_id.replace(".", "/").replace("-v", "_v")


def _make(pettingzoo: ModuleType, form: str, spec: Any, /, **kwargs: object) -> object:
    try:
        return pettingzoo.make(form, spec, **kwargs)
    except pettingzoo.env_registry.exceptions.FailedToImport as error:
        raise ConfigError(
            f"{spec.id} needs more: {error.__cause__}. Install it: pip install 'pettingzoo[{spec.namespace}]'"
        ) from None


def _results(infos: ByAgent) -> dict[Agent, object]:
    return {agent: info[RESULT] for agent, info in infos.items() if isinstance(info, Mapping) and RESULT in info}


class _AgentsWorld(World):
    may_pay_dead = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        owners = (env, getattr(env, "unwrapped", env))  # not all wrappers forward attributes
        self._owner = next((owner for owner in owners if hasattr(owner, "action_masks")), None)
        self._action_masks = getattr(self._owner, "action_masks", None)
        self._masks_take_agent = callable(self._action_masks) and bool(inspect.signature(self._action_masks).parameters)

    def spaces(self, agent: Agent) -> tuple[Any, Any]:
        return self.env.observation_space(agent), self.env.action_space(agent)

    def declared_agents(self) -> Iterable[Agent]:
        return () if (agents := getattr(self.env, "possible_agents", None)) is None else agents

    def _view(self, agent: Agent, obs: object, info: object) -> tuple[object, object]:
        mask = mask_in(obs, info, self.mask_path)
        if mask is None and callable(self._action_masks):
            mask = self._action_masks(agent) if self._masks_take_agent else self._action_masks()
            # Copied, because the next agent's may be built in the same array.
            mask = copy.deepcopy(mask[agent] if isinstance(mask, Mapping) and agent in mask else mask)
        elif mask is None and isinstance(self._action_masks, Mapping):
            mask = getattr(self._owner, "action_masks", {}).get(agent)  # it may have been replaced
        return obs, mask


class _ActionsWithPlaceholders(dict):
    """An environment may look up the action of a listed agent that is not acting. It gets a valid placeholder."""

    def __init__(self, actions: Actions, env: Any) -> None:
        super().__init__(actions)
        self._env = env

    def __missing__(self, agent: Agent) -> object:
        if agent not in self._env.agents:
            raise KeyError(agent)
        space = self._env.action_space(agent)
        space.seed(0)
        return space.sample()


class ParallelWorld(_AgentsWorld):
    kind = "a parallel PettingZoo environment"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        # That wrapper gives every agent an observation, and then drops all actions but the current player's.
        self._aec_env = next((layer.aec_env for layer in self.layers() if type(layer).__name__ == _TURN_BASED), None)
        self.takes_turns = self._aec_env is not None

    def reset(self, seed: int | None) -> TickReport:
        obs, infos = unpack(self.env.reset(seed=seed), "reset", "observations, infos")
        self._living: list[Agent] = []
        self._lingering: set[Agent] = set()  # ended, but still in `agents`
        return self._report(obs, {}, {}, {}, infos)

    def step(self, actions: Actions) -> TickReport:
        result = self.env.step(_ActionsWithPlaceholders(actions, self.env))
        obs, rewards, died, cut, infos = unpack(result, "step", STEP)
        if not (isinstance(died, Mapping) and isinstance(cut, Mapping)):
            raise ContractError("terminations and truncations must be dicts by agent.")
        is_cut = bool(cut.get(ALL) and not died.get(ALL))
        report = self._report(obs, rewards, died, dict.fromkeys([*self._living, ALL], True) if is_cut else cut, infos)
        report.done = bool(died.get(ALL) or is_cut) if ALL in died or ALL in cut else not self._living
        report.is_cut = is_cut
        return report

    def _report(
        self, obs: object, rewards: object, terminations: ByAgent, truncations: ByAgent, infos: ByAgent | None
    ) -> TickReport:
        if not (isinstance(obs, Mapping) and isinstance(rewards, Mapping)):
            raise ContractError("rewards and observations must be dicts by agent.")
        died = {agent for agent, flag in terminations.items() if flag}
        truncated = {agent: obs.get(agent) for agent, flag in truncations.items() if flag and agent not in died}
        gone = {agent for agent in self._lingering if agent not in obs}.union(died, truncated)
        self._lingering = gone.intersection(self.env.agents)
        before = self._living
        self._living = living = [agent for agent in self.env.agents if agent not in gone]
        infos = infos or {}
        if ALL in died:  # those without a flag survive to a true end, whether or not they are still in `agents`
            obs, living = {}, [*before, *living]
        elif self._aec_env is not None:
            obs = {agent: seen for agent, seen in obs.items() if agent == self._aec_env.agent_selection}
        acting = {agent: self._view(agent, obs[agent], infos.get(agent)) for agent in living if agent in obs}
        waiting = dict.fromkeys(agent for agent in living if agent not in obs) if len(acting) < len(living) else ()
        results = _results(infos) if died or truncated else {}
        report = TickReport(acting, waiting, rewards, died, truncated, results=results, infos=infos)
        report.episode_info = infos.get(COMMON, infos.get(ALL))
        if len(obs) > len(acting):
            report.unlisted = obs.keys() - acting.keys() - gone - set(before)
        return report


class _LastRewards:
    """Makes the rewards of an AEC life add up to what `last()` hands it.

    `last()` speaks only for the agent whose turn it is. So `rewards` is passed on after each move, and any difference
    is settled on the agent's turn, which is before its next decision.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self.paid: dict[Agent, tuple[float, float]] = {}  # by `rewards`: in the life, and since its last turn
        # Two ways in which a game can fail to keep `last()` up. While either fits, `rewards` stands.
        self._is_always_zero = self._is_running_total = True

    def of_move(self) -> dict[Agent, float]:
        rewards = {agent: _reward_of(agent, given) for agent, given in self._env.rewards.items()}
        for agent, reward in rewards.items():
            if reward and agent in self._env.agents:
                in_life, since_turn = self.paid.get(agent, (0, 0))
                self.paid[agent] = in_life + reward, since_turn + reward
        return rewards

    def settle(self, agent: Agent, rewards: dict[Agent, float]) -> None:
        in_life, since_turn = self.paid.get(agent, (0, 0))
        self.paid[agent] = in_life, 0
        try:
            handed = self._env.last(observe=False)[1]
        except (AttributeError, KeyError, TypeError):  # the game does not implement it
            return
        handed = _reward_of(agent, handed)
        self._is_always_zero &= not handed
        self._is_running_total &= math.isclose(handed, in_life, rel_tol=1e-5, abs_tol=1e-9)
        if not (self._is_always_zero or self._is_running_total or math.isclose(handed, since_turn, rel_tol=1e-6)):
            rewards[agent] = rewards.get(agent, 0) + handed - since_turn


def _reward_of(agent: Agent, given: object) -> float:
    try:
        return read_reward(given)
    except ContractError as error:
        raise ContractError(f"for agent {agent!r}, {error}") from None


class AecWorld(_AgentsWorld):
    """A tick is one agent's move. A flagged agent waits for its `step(None)`, which ends its life and takes no tick."""

    kind = "a turn-based (AEC) PettingZoo environment"
    takes_turns = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._rewards = _LastRewards(env)

    def reset(self, seed: int | None) -> TickReport:
        self.env.reset(seed=seed)
        self._rewards.paid.clear()
        self._living: set[Agent] = set()
        self._flagged: dict[Agent, object] = {}  # the final observation of each life that awaits its `step(None)`
        rewards: dict[Agent, float] = {}
        report = self._report(rewards)
        report.birth_rewards, report.done = rewards, False
        return report

    def step(self, actions: Actions) -> TickReport:
        if not actions:  # everyone had ended by the time that the reset returned
            return TickReport(done=True)
        (action,) = actions.values()
        self.env.step(action)
        return self._report(self._rewards.of_move())

    def observe(self, agent: Agent) -> object:
        return self.env.observe(agent)

    def _report(self, rewards: dict[Agent, float]) -> TickReport:
        env = self.env
        infos: dict[Agent, object] = {}
        retired = self._step_ended(rewards, infos)
        living = [agent for agent in env.agents if not self._is_flagged(agent)]
        self._living = set(living)
        ended = {}
        for agent in list(self._flagged):
            if agent in retired or not living or agent in self._living or agent not in env.agents:
                ended[agent] = self._flagged.pop(agent)
                self._rewards.paid.pop(agent, None)
        died = [agent for agent, obs in ended.items() if obs is _TERMINATED]
        truncated = {agent: obs for agent, obs in ended.items() if obs is not _TERMINATED}
        report = TickReport({}, (), rewards, died, truncated, done=not living, results=_results(infos), infos=infos)
        if not living:
            return report
        mover = env.agent_selection
        if mover not in self._living:
            raise ContractError(f"agent_selection stays on {mover!r}, which has ended or is not in `agents`.")
        self._rewards.settle(mover, rewards)
        obs = env.observe(mover)
        infos.update(env.infos)
        report.acting = {mover: self._view(mover, obs, infos.get(mover))}
        report.waiting = dict.fromkeys(agent for agent in [*living, *self._flagged] if agent != mover)
        report.dying = [agent for agent, obs in self._flagged.items() if obs is _TERMINATED]
        return report

    def _step_ended(self, rewards: dict[Agent, float], infos: dict[Agent, object]) -> set[Agent]:
        """Notes who is flagged, and calls `step(None)` while it is the turn of one of them. Returns whose it was."""
        env = self.env
        unseen, retired = self._living | self._flagged.keys(), set()
        for _ in range(2 * len(env.agents) + 1):  # bounded, in case ended agents are never removed
            flagged = [agent for agent in env.agents if self._is_flagged(agent)]
            if not flagged:
                break
            infos.update(env.infos)  # before the ended agents are removed
            for agent in flagged:
                if agent in unseen:
                    unseen.remove(agent)
                    # Copied, because the environment may build every observation in the same array.
                    is_dead = env.terminations.get(agent)
                    self._flagged[agent] = _TERMINATED if is_dead else copy.deepcopy(env.observe(agent))
            if (agent := env.agent_selection) not in flagged:
                break
            if agent in self._flagged and agent not in retired:
                self._rewards.settle(agent, rewards)
            retired.add(agent)
            env.step(None)
        return retired

    def _is_flagged(self, agent: Agent) -> bool:
        return self.env.terminations.get(agent) or self.env.truncations.get(agent)
