"""A JaxMARL environment as a world with one slot for each of its agents."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree

from jaxrl.config.schema import Config
from jaxrl.envs.jax.foreign import (
    FinalStep,
    LibraryWorld,
    Overtime,
    as_flag,
    check_registered,
    find_in_state,
    has_stock_step,
    space_of_sample,
    stats_in,
    to_gymnasium,
    without_auto_reset,
    wrapper_layers,
)
from jaxrl.envs.naming import check_patterns, group_agents, team_of
from jaxrl.envs.params import Params
from jaxrl.errors import ConfigError, ContractError, import_extra, suggest
from jaxrl.slots.contract import SlotEnv, TimeStep

ByAgent = Mapping[Hashable, ArrayTree]
Flags = dict[Hashable, jax.Array]
_REQUIREMENTS = "jaxmarl 'gymnax>=1.1'"


def factory(name: str) -> Callable[..., object]:
    """`env.kwargs` go to the constructor. SMAX also takes `map`, the name of a scenario."""
    jaxmarl = import_extra("jaxmarl", _REQUIREMENTS)
    check_registered("JaxMARL", name, jaxmarl.registered_envs)

    def make(**kwargs: object) -> object:
        if "SMAX" in name and "map" in kwargs:
            kwargs["scenario"] = _scenario(str(kwargs.pop("map")))
        return jaxmarl.make(name, **kwargs)

    return make


def adapt(env: Any, config: Config) -> SlotEnv:
    return SmaxWorld(env, config) if hasattr(env, "unit_type_health") else JaxMarlWorld(env, config)


def _scenario(name: str) -> object:
    scenarios = import_extra("jaxmarl.environments.smax.smax_env", _REQUIREMENTS).MAP_NAME_TO_SCENARIO
    if name not in scenarios:
        raise ConfigError(f"env.kwargs.map: SMAX has no map '{name}'. {suggest(name, scenarios)}")
    return scenarios[name]


class JaxMarlWorld(LibraryWorld):
    """An agent whose `done` is set is dead. An end that only the time limit causes is a truncation."""

    def __init__(self, env: Any, config: Config) -> None:
        env = without_auto_reset(env)  # MABrax has Brax's inside
        self._env, self._is_stock = env, has_stock_step(env)
        self._overtime = Overtime(env, "step_env" if self._is_stock else "step")
        self._step = env.step_env if self._is_stock else FinalStep(env, "reset", lambda result: result[3]["__all__"])
        obs, _ = jax.eval_shape(lambda: env.reset(jax.random.key(0)))
        if not isinstance(obs, Mapping) or any(agent not in obs for agent in env.agents):
            raise ContractError(f"{type(env).__name__} does not give its observations as a dict by agent.")
        spaces = {agent: (space_of_sample(obs[agent]), to_gymnasium(env.action_space(agent))) for agent in env.agents}
        self._members: dict[str, list[Hashable]] = {}
        for agent, group in group_agents(spaces, config, {}).items():
            self._members.setdefault(group, []).append(agent)
        self._teams = {agent: team_of(agent, config) for agent in env.agents}
        check_patterns(env.agents, config)
        self.num_teams = max(1, len(config.env.teams))
        self.capacity = {group: len(agents) for group, agents in self._members.items()}
        self.observation_space = {group: spaces[agents[0]][0] for group, agents in self._members.items()}
        self.action_space = {group: spaces[agents[0]][1] for group, agents in self._members.items()}

    def reset(self, key: jax.Array, params: Params) -> tuple[ArrayTree, TimeStep]:
        obs, env_state = self._env.reset(key)
        rewards, alive = dict.fromkeys(self._env.agents, 0.0), dict.fromkeys(self._env.agents, True)
        return (env_state, 0, alive), self._timestep(env_state, obs, rewards, alive)

    def step(self, key: jax.Array, state: ArrayTree, action: ArrayTree, params: Params) -> tuple[ArrayTree, TimeStep]:
        env_state, ticks, was_alive = state
        actions = {
            agent: jax.tree.map(lambda part, slot=slot: part[slot], action[group])
            for group, agents in self._members.items()
            for slot, agent in enumerate(agents)
        }
        in_overtime = self._dones_in_overtime(key, env_state, actions)
        obs, env_state, rewards, dones, info = self._step(key, env_state, actions)
        dones = {agent: as_flag(done) for agent, done in dones.items()}
        true_ends = in_overtime or self._true_ends(env_state, ticks + 1, dones, was_alive)
        cut = dones["__all__"] & ~true_ends["__all__"]
        alive = {agent: ~jnp.where(cut, true_ends[agent], dones[agent]) for agent in self._env.agents}
        step = self._timestep(env_state, obs, rewards, alive).replace(done=dones["__all__"], truncated=cut)
        return (env_state, ticks + 1, alive), step.replace(stats=stats_in(info, len(alive)) | (step.stats or {}))

    def _dones_in_overtime(self, key: jax.Array, env_state: ArrayTree, actions: ByAgent) -> Flags | None:
        result = self._overtime(key, env_state, actions)
        return None if result is None else {agent: as_flag(done) for agent, done in result[3].items()}

    def _true_ends(self, env_state: ArrayTree, ticks: jax.Array, dones: Flags, was_alive: Flags) -> Flags:
        """`dones` without the effect of the time limit, where that cannot be moved. Nobody is taken to die at it."""
        limit = getattr(self._env, "max_steps", getattr(self._env, "num_inner_steps", None))
        timed_out = as_flag(limit is not None and ticks >= limit)
        ends = {agent: dones[agent] & ~(timed_out & was_alive[agent]) for agent in self._env.agents}
        return ends | {"__all__": dones["__all__"] & ~timed_out}

    def _timestep(self, env_state: ArrayTree, obs: ByAgent, rewards: ByAgent, alive: ByAgent) -> TimeStep:
        """The caller sets `done` and `truncated`."""
        masks = self._masks(env_state)
        return TimeStep(
            obs=self._by_group(obs),
            reward=self._by_group({agent: jnp.reshape(rewards[agent], ()) for agent in self._env.agents}),
            alive=self._by_group(alive),
            done=False,
            truncated=False,
            action_mask=None if masks is None else self._by_group(masks),
            team=self._by_group(self._teams),
            world_state=obs.get("world_state"),
        )

    def _masks(self, env_state: ArrayTree) -> ByAgent | None:
        for method in ("get_legal_moves", "get_avail_actions"):
            owners = (env for env in wrapper_layers(self._env) if hasattr(type(env), method) or method in vars(env))
            owner = next(owners, None)
            if owner is None or not hasattr(self._env, method):
                continue
            try:
                masks = getattr(owner, method)(self._state_of(owner, env_state))
            except NotImplementedError:
                continue
            continuous = any(type(self._env.action_space(agent)).__name__ == "Box" for agent in self._env.agents)
            return None if continuous else masks
        return None

    def _state_of(self, layer: Any, env_state: ArrayTree) -> ArrayTree:
        """The state of `layer`. A wrapper forwards a call to its environment, but does not unwrap the state for it."""
        if layer is self._env:
            return env_state
        kind = type(jax.eval_shape(layer.reset, jax.random.key(0))[1])
        return find_in_state(env_state, lambda part: isinstance(part, kind))

    def _by_group(self, by_agent: ByAgent) -> dict[str, ArrayTree]:
        return {
            group: jax.tree.map(lambda *parts: jnp.stack(parts), *(by_agent[agent] for agent in agents))
            for group, agents in self._members.items()
        }


class SmaxWorld(JaxMarlWorld):
    """SMAX pays one reward to a whole side, the dead included, so that is a team reward."""

    def __init__(self, env: Any, config: Config) -> None:
        super().__init__(env, config)
        self._teams = {agent: int(index >= env.num_allies) for index, agent in enumerate(env.agents)}
        self.num_teams = max(self._teams.values()) + 1  # 1 against a scripted enemy

    def _dones_in_overtime(self, key: jax.Array, env_state: ArrayTree, actions: ByAgent) -> None:
        """The units show how a battle has ended, so the expensive step is not taken twice."""

    def _true_ends(self, env_state: ArrayTree, ticks: jax.Array, dones: Flags, was_alive: Flags) -> Flags:
        return dones | {"__all__": ~self._has_units(env_state).all()}

    def _timestep(self, env_state: ArrayTree, obs: ByAgent, rewards: ByAgent, alive: ByAgent) -> TimeStep:
        agents, has_units = self._env.agents, self._has_units(env_state).astype(jnp.float32)
        result = (0.5 + (has_units - has_units[::-1]) / 2)[: self.num_teams]
        team_reward = jnp.array([rewards[agent] for agent in (agents[0], agents[-1])[: self.num_teams]])
        individual = dict.fromkeys(agents, 0.0)
        if not self._is_stock:  # if a wrapper pays the units different rewards, they are individual ones
            paid = jnp.stack([jnp.reshape(rewards[agent], ()) for agent in agents])
            teams = jnp.array([self._teams[agent] for agent in agents])
            is_shared = (paid == team_reward[teams]).all()
            team_reward, individual = team_reward * is_shared, dict(zip(agents, paid * ~is_shared, strict=True))
        step = super()._timestep(env_state, obs, individual, alive)
        return step.replace(team_reward=team_reward, team_result=result, stats={"win_rate": result[0] == 1})

    def _has_units(self, env_state: ArrayTree) -> jax.Array:
        """Whether each side has a unit left."""
        units = find_in_state(env_state, lambda part: hasattr(part, "unit_alive")).unit_alive
        allies = self._env.num_allies
        return jnp.stack([units[:allies].any(), units[allies:].any()])
