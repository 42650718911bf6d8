"""PettingZoo's parallel and turn-based (AEC) environments, and any that are shaped like them."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from jaxrl.config.references import import_module
from jaxrl.envs.host.registrations import portable
from jaxrl.envs.host.source import Agent, TickReport, World, unpack
from jaxrl.envs.naming import Spaces
from jaxrl.errors import ConfigError, ContractError, import_extra, suggest
from jaxrl.slots.single import mask_in

ALL = "__all__"  # in terminations or truncations, it says outright whether the episode is over
COMMON = "__common__"  # in infos, RLlib's place for what is no one agent's
RESULT = "team_result"  # in an agent's info
STEP = "observations, rewards, terminations, truncations, infos"
_TURN_BASED = "turn_based_aec_to_parallel_wrapper"
_UNLISTED = "An id has an observation, but is not in `agents`, so it is ignored. If it is alive, add it to `agents`."
_DISAGREE = (
    "last() hands out other rewards than those in `rewards`, and it is `rewards` that is trained on. Set `rewards` "
    "anew on every move, and let _accumulate_rewards() carry them to last()."
)


def factory(name: str) -> Callable[..., Any]:
    """`name` is `ID`, or `module:ID` where importing the module registers it. The parallel form is preferred."""
    pettingzoo = import_extra("pettingzoo", "'pettingzoo>=1.28'")
    module, _, wanted = name.rpartition(":")
    if module:
        import_module(module)
    for form, registry in (("parallel", pettingzoo.parallel_registry), ("aec", pettingzoo.aec_registry)):
        for env_id in registry:
            if _plain(wanted) in (_plain(env_id), _plain(env_id.rpartition("/")[2])):
                return partial(_make, pettingzoo, form, portable(registry[env_id]))
    known = [_plain(env_id.rpartition("/")[2]) for env_id in pettingzoo.aec_registry]
    hint = "" if module else " If a package registers it, write pettingzoo:PACKAGE:ID."
    raise ConfigError(f"PettingZoo has no environment '{wanted}'. {suggest(wanted, known)}{hint}")


def _plain(env_id: str) -> str:
    """`classic/tictactoe-v3` and `classic.tictactoe_v3` are the same."""
    return env_id.replace(".", "/").replace("-v", "_v")


def _make(pettingzoo: Any, form: str, spec: Any, /, **kwargs: Any) -> Any:
    try:
        return pettingzoo.make(form, spec, **kwargs)
    except pettingzoo.env_registry.exceptions.FailedToImport as error:
        raise ConfigError(
            f"{spec.id} needs more: {error.__cause__}. Install it: pip install 'pettingzoo[{spec.namespace}]'"
        ) from None


def _results(infos: Mapping[Agent, Any]) -> dict[Agent, Any]:
    return {agent: info[RESULT] for agent, info in infos.items() if isinstance(info, Mapping) and RESULT in info}


class _AgentsWorld(World):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        owners = (env, getattr(env, "unwrapped", env))  # not all wrappers hand attributes on
        self._owner = next((owner for owner in owners if hasattr(owner, "action_masks")), None)
        self._action_masks = getattr(self._owner, "action_masks", None)
        self._masks_take_agent = callable(self._action_masks) and bool(inspect.signature(self._action_masks).parameters)

    def spaces(self, agent: Agent) -> Spaces:
        return self.env.observation_space(agent), self.env.action_space(agent)

    def declared_agents(self) -> Iterable[Agent]:
        return () if (agents := getattr(self.env, "possible_agents", None)) is None else agents

    def _view(self, agent: Agent, obs: Any, info: Any) -> tuple[Any, Any]:
        mask = mask_in(obs, info)
        if mask is None and callable(self._action_masks):
            mask = self._action_masks(agent) if self._masks_take_agent else self._action_masks()
            # Copied, because the next agent's may be built in the same array.
            mask = copy.deepcopy(mask[agent] if isinstance(mask, Mapping) and agent in mask else mask)
        elif mask is None and isinstance(self._action_masks, Mapping):
            mask = getattr(self._owner, "action_masks", {}).get(agent)  # it may have been replaced
        return obs, mask


class _Actions(dict):
    """An environment that still lists an ended agent may look up its action. It gets one, which is no decision."""

    def __init__(self, actions: dict[Agent, Any], env: Any) -> None:
        super().__init__(actions)
        self._env = env

    def __missing__(self, agent: Agent) -> Any:
        if agent not in self._env.agents:
            raise KeyError(agent)
        space = self._env.action_space(agent)
        space.seed(0)
        return space.sample()


class ParallelWorld(_AgentsWorld):
    kind = "a parallel PettingZoo environment"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        # That wrapper shows everyone an observation, and then drops all actions but the mover's.
        self._turns = next((layer.aec_env for layer in self.layers() if type(layer).__name__ == _TURN_BASED), None)
        self.takes_turns = self._turns is not None

    def reset(self, seed: int | None) -> TickReport:
        obs, infos = unpack(self.env.reset(seed=seed), "reset", "observations, infos")
        self._living: list[Agent] = []
        self._lingering: set[Agent] = set()  # ended, and still listed
        return self._report(obs, {}, {}, {}, infos)

    def step(self, actions: dict[Agent, Any]) -> TickReport:
        result = self.env.step(_Actions(actions, self.env))
        obs, rewards, died, cut, infos = unpack(result, "step", STEP)
        if not (isinstance(died, Mapping) and isinstance(cut, Mapping)):
            raise ContractError("terminations and truncations must be dicts by agent.")
        # An end for all is one for each, whether or not it is still listed.
        if died.get(ALL):
            died = {agent: not cut.get(agent) or died.get(agent) for agent in self._living} | {ALL: True}
        elif cut.get(ALL):
            cut = dict.fromkeys([*self._living, ALL], True)
        report = self._report(obs, rewards, died, cut, infos)
        report.done = bool(died.get(ALL) or cut.get(ALL)) if ALL in died or ALL in cut else not self._living
        return report

    def _report(self, obs: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any) -> TickReport:
        if not (isinstance(obs, Mapping) and isinstance(rewards, Mapping)):
            raise ContractError("rewards and observations must be dicts by agent.")
        died = {agent for agent, flag in terminations.items() if flag}
        truncated = {agent: obs.get(agent) for agent, flag in truncations.items() if flag and agent not in died}
        gone = {agent for agent in self._lingering if agent not in obs}.union(died, truncated)
        self._lingering = gone.intersection(self.env.agents)
        before = self._living
        self._living = living = [agent for agent in self.env.agents if agent not in gone]
        infos = infos or {}
        if self._turns is not None:
            obs = {agent: seen for agent, seen in obs.items() if agent == self._turns.agent_selection}
        acting = {agent: self._view(agent, obs[agent], infos.get(agent)) for agent in living if agent in obs}
        waiting = dict.fromkeys(agent for agent in living if agent not in obs) if len(acting) < len(living) else ()
        results = _results(infos) if died or truncated else {}
        unlisted = len(obs) > len(acting) and obs.keys() - acting.keys() - gone - set(before)
        warning, terminated = _UNLISTED if unlisted else "", [agent for agent in died if not truncations.get(agent)]
        report = TickReport(acting, waiting, rewards, died, truncated, results=results, terminated=terminated)
        report.warning, report.infos, report.episode_info = warning, infos, infos.get(COMMON, infos.get(ALL))
        return report


class AecWorld(_AgentsWorld):
    """A tick is one agent's move. The turns on which the ended are only shown out take no tick."""

    kind = "a turn-based (AEC) PettingZoo environment"
    takes_turns = True
    _audits_left = 1000  # moves

    def reset(self, seed: int | None) -> TickReport:
        self.env.reset(seed=seed)
        self._paid: dict[Agent, list[float]] = {}  # in this episode, and since the agent's last move
        report = self._report({})
        report.done = False
        return report

    def step(self, actions: dict[Agent, Any]) -> TickReport:
        if not actions:  # everyone had ended by the time that the reset returned
            return TickReport(done=True)
        ((mover, action),) = actions.items()
        self.env.step(action)
        rewards = dict(self.env.rewards)
        agrees = self._audits_left <= 0 or self._last_agrees(mover, rewards)
        report = self._report(rewards)
        report.warning = "" if agrees else _DISAGREE
        return report

    def _last_agrees(self, mover: Agent, rewards: dict[Agent, Any]) -> bool:
        """Other trainers read `last()`, so an environment may have been written to that alone."""
        self._audits_left -= 1
        try:
            self._paid.setdefault(mover, [0, 0])[1] = 0
            for agent, reward in rewards.items():
                self._paid[agent] = [paid + reward for paid in self._paid.get(agent, [0, 0])]
            told = self.env.last(observe=False)[1]
            return not told or bool(np.isclose(self._paid.get(self.env.agent_selection, 0), told, atol=1e-6).any())
        except (AttributeError, KeyError, TypeError, ValueError):  # it has no use for `last`, or no one is left
            return True

    def observe(self, agent: Agent) -> Any:
        return self.env.observe(agent)

    def _report(self, rewards: dict[Agent, Any]) -> TickReport:
        env = self.env
        died: set[Agent] = set()
        terminated: set[Agent] = set()
        truncated: dict[Agent, Any] = {}
        infos: dict[Agent, Any] = {}
        for _ in range(2 * len(env.agents) + 1):  # bounded, for an environment that never removes the ended
            ended = [agent for agent in env.agents if env.terminations.get(agent) or env.truncations.get(agent)]
            if ended:
                infos |= env.infos  # before the ended are shown out
            died.update(agent for agent in ended if env.terminations.get(agent))
            terminated.update(agent for agent in ended if not env.truncations.get(agent))
            # Copied, because the environment may build every observation in the same array.
            truncated |= {a: copy.deepcopy(env.observe(a)) for a in ended if a not in died and a not in truncated}
            if not env.agents or env.agent_selection not in ended:
                break
            env.step(None)
        living = [agent for agent in env.agents if not (env.terminations.get(agent) or env.truncations.get(agent))]
        report = TickReport({}, (), rewards, died, truncated, done=not living, results=_results(infos), infos=infos)
        if not living:
            report.terminated = terminated
            return report
        mover = env.agent_selection
        if mover not in living:
            raise ContractError(f"agent_selection stays on {mover!r}, which has ended or is not in `agents`.")
        obs = env.observe(mover)
        infos |= env.infos
        report.acting = {mover: self._view(mover, obs, infos.get(mover))}
        report.waiting = dict.fromkeys(agent for agent in living if agent != mover)
        return report
