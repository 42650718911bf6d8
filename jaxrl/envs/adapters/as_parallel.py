"""RLlib's multi-agent API, and Gymnasium's with a Tuple entry for each agent, adapted to PettingZoo's parallel API."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.envs.adapters.pettingzoo import AGENT_LISTS, ALL, COMMON, STEP, ParallelWorld
from jaxrl.envs.adapters.world import Agent, unpack
from jaxrl.errors import ContractError
from jaxrl.slots.plain import MASK_KEY, is_a

if TYPE_CHECKING:
    from jaxrl.envs.adapters.world import Actions


class _ParallelView:
    """Gives another kind of multi-agent environment the interface of PettingZoo's parallel ones."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.agents: list[Agent] = []

    def __getattr__(self, name: str) -> object:
        return getattr(self.env, name)


class _RllibView(_ParallelView):
    """An agent lives from its first observation until it is terminated or truncated. RLlib also ignores `agents`."""

    @property
    def possible_agents(self) -> list[Agent]:
        lists = (getattr(self.env, name, None) for name in (*AGENT_LISTS, "observation_spaces"))
        ids = next((ids for ids in lists if ids is not None and len(ids)), ())
        return sorted(ids, key=str) if isinstance(ids, set) else list(ids)

    def observation_space(self, agent: Agent) -> object:
        return self._space("observation_space", agent)

    def action_space(self, agent: Agent) -> object:
        return self._space("action_space", agent)

    def reset(self, seed: int | None) -> tuple[object, object]:
        obs, infos = unpack(self.env.reset(seed=seed), "reset", "observations, infos")
        self.agents = list(obs)
        return obs, infos

    def step(self, actions: Actions) -> tuple[object, ...]:
        obs, rewards, died, cut, infos = result = unpack(self.env.step(dict(actions)), "step", STEP)
        if not all(isinstance(part, Mapping) for part in (obs, rewards, died, cut)):
            return result
        ended = {agent for agent in [*self.agents, *obs] if died.get(agent) or cut.get(agent)}
        # As in RLlib, the episode is over once all who were in it have ended, whatever `ALL` says.
        if self.agents and ended.issuperset(self.agents) and not cut.get(ALL):
            died = {**died, ALL: True}
        self.agents = [agent for agent in dict.fromkeys([*self.agents, *obs]) if agent not in ended]
        return obs, {agent: reward for agent, reward in rewards.items() if agent != ALL}, died, cut, infos

    def _space(self, name: str, agent: Agent) -> Any:
        if getter := getattr(self.env, f"get_{name}", None):
            return getter(agent)
        plural, single = getattr(self.env, f"{name}s", None), getattr(self.env, name, None)
        if plural and agent not in plural.keys():  # noqa: SIM118, as a Dict space's `in` tests a sample
            raise ContractError(f"{name}s has no entry for the agent {agent!r}.")
        by_agent: Any = plural or (getattr(single, "spaces", {}) if is_a(single, "Dict") else {})
        return by_agent[agent] if plural or agent in by_agent else single


class _TupleView(_ParallelView):
    """Rewards have an entry for each agent. Flags and infos either have one too, or apply to all agents."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.possible_agents = [f"agent_{number}" for number in range(len(env.action_space))]

    def observation_space(self, agent: str) -> object:
        return self.env.observation_space[self.possible_agents.index(agent)]

    def action_space(self, agent: str) -> object:
        return self.env.action_space[self.possible_agents.index(agent)]

    def reset(self, seed: int | None) -> tuple[object, object]:
        obs, info = unpack(self.env.reset(seed=seed), "reset", "observations, info")
        self.agents = list(self.possible_agents)  # kept to the end, since `step` needs an action for the dead too
        self._ended: set[Agent] = set()
        return self._by_agent(obs, "observations"), self._infos(info)

    def step(self, actions: Actions) -> tuple[object, ...]:
        obs, rewards, *flags, info = unpack(self.env.step(tuple(actions[a] for a in self.agents)), "step", STEP)
        died, cut = (
            self._by_agent(np.ravel(flag) if np.size(flag) > 1 else [np.any(flag)] * len(self.agents), "flags")
            for flag in flags
        )
        seen = {agent: part for agent, part in self._by_agent(obs, "observations").items() if agent not in self._ended}
        self._ended |= {agent for agent in self.agents if died[agent] or cut[agent]}
        return seen, self._by_agent(rewards, "rewards"), died, cut, self._infos(info)

    def _infos(self, info: Any) -> dict[Agent, object]:
        if isinstance(info, Sequence):
            return self._by_agent(info, "infos")
        masks = self._by_agent(info[MASK_KEY], MASK_KEY) if info and MASK_KEY in info else {}
        return {**{agent: {MASK_KEY: mask} for agent, mask in masks.items()}, COMMON: info}

    def _by_agent(self, values: Any, name: str) -> dict[Agent, object]:
        if not hasattr(values, "__len__") or len(values) != len(self.agents):
            raise ContractError(f"The {name} need an entry for each of {len(self.agents)} agents, not {values!r:.60}.")
        return dict(zip(self.agents, values))


class RllibWorld(ParallelWorld):
    kind = "an RLlib MultiAgentEnv"

    def __init__(self, env: object) -> None:
        super().__init__(_RllibView(env))


class TupleWorld(ParallelWorld):
    kind = "a Gymnasium environment with a Tuple entry for each agent"

    def __init__(self, env: object) -> None:
        super().__init__(_TupleView(env))
