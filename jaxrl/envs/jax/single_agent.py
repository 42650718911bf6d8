"""Single-agent environments of gymnax, Craftax, Brax and Jumanji, each as a world of one slot."""

from __future__ import annotations

import dataclasses
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from gymnasium import spaces
from jax.typing import ArrayLike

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
)
from jaxrl.envs.params import Params
from jaxrl.errors import ConfigError, ContractError, import_extra, suggest
from jaxrl.slots.contract import TimeStep
from jaxrl.slots.plain import mask_in

if TYPE_CHECKING:
    import brax.envs
    import jumanji
    from gymnax.environments.environment import Environment, EnvParams, EnvState

_CRAFTAX = [f"Craftax-{game}{view}-v1" for game in ("", "Classic-") for view in ("Symbolic", "Pixels")]
_STEP_COUNTERS = {"max_steps_in_episode": "time", "max_timesteps": "timestep"}  # by the name of the time limit
_CLOCKS = ("step_count", "step", "steps", "time", "timestep", "t")  # in an observation of Jumanji


def gymnax_factory(name: str) -> Callable[..., tuple[Environment, EnvParams]]:
    """`env.kwargs` may be constructor arguments, or fields of the environment's `EnvParams`."""
    gymnax = import_extra("gymnax", "'gymnax>=1.1'")
    check_registered("gymnax", name, gymnax.registered_envs)

    def make(**kwargs: object) -> tuple[Environment, EnvParams]:
        env, params = gymnax.make(name)
        fields = [field.name for field in dataclasses.fields(params)]
        arguments = list(inspect.signature(type(env)).parameters)
        for key in kwargs:
            if key not in fields + arguments:
                raise ConfigError(f"gymnax:{name} takes no '{key}' in env.kwargs. {suggest(key, fields + arguments)}")
        env, params = gymnax.make(name, **{key: kwargs[key] for key in kwargs if key in arguments})
        return env, params.replace(**{key: kwargs[key] for key in kwargs if key in fields})

    return make


def craftax_factory(name: str) -> Callable[..., tuple[Environment, EnvParams]]:
    """`env.kwargs` are fields of the environment's `EnvParams`."""
    craftax = import_extra("craftax.craftax_env", "craftax")
    check_registered("Craftax", name, _CRAFTAX)

    def make(**kwargs: object) -> tuple[Environment, EnvParams]:
        with redirect_stdout(sys.stderr):  # it reports on its textures
            env = craftax.make_craftax_env_from_name(name, auto_reset=False)
        return env, env.default_params.replace(**kwargs)

    return make


def brax_factory(name: str) -> Callable[..., brax.envs.Env]:
    """`env.kwargs` are the arguments of `brax.envs.create`."""
    envs = import_extra("brax.envs", "brax")
    check_registered("Brax", name, envs._envs)
    return partial(envs.create, name)


def jumanji_factory(name: str) -> Callable[..., jumanji.Environment]:
    library = import_extra("jumanji", "jumanji dm-tree")
    check_registered("Jumanji", name, sorted(library.registered_environments()))
    return partial(library.make, name)


class GymnaxWorld(LibraryWorld):
    """Craftax has the same API."""

    capacity = 1

    def __init__(self, env: Environment, env_params: EnvParams | None = None) -> None:
        self._env = env
        self._params: EnvParams = getattr(env, "default_params", None) if env_params is None else env_params
        self._step = self._stock_step if has_stock_step(env) else FinalStep(env, "reset_env", _is_done)
        obs, _ = jax.eval_shape(lambda: env.reset(jax.random.key(0), self._params))
        self.observation_space = space_of_sample(obs, env.observation_space(self._params))
        self.action_space = to_gymnasium(env.action_space(self._params))

    def reset(self, key: jax.Array, params: Params) -> tuple[EnvState, TimeStep]:
        obs, state = self._env.reset(key, self._env_params(params))
        return state, _timestep(obs)

    def step(self, key: jax.Array, state: EnvState, action: ArrayTree, params: Params) -> tuple[EnvState, TimeStep]:
        env_params = self._env_params(params)
        result = self._step(key, state, jax.tree.map(lambda part: part[0], action), env_params)
        if len(result) not in (5, 6):
            raise ContractError("step must return (obs, state, reward, terminated, truncated, info).")
        obs, state, reward, *ends, info = result
        flags = [as_flag(end) for end in ends]
        terminated, truncated = flags if len(flags) == 2 else self._split_done(flags[0], info, state, env_params)
        step = _timestep(obs, reward, ~terminated, terminated | truncated)
        return state, step.replace(truncated=truncated, stats=stats_in(info))

    def _stock_step(self, key: jax.Array, state: EnvState, action: ArrayTree, env_params: EnvParams) -> tuple:
        obs, state, reward, ended, info = self._env.step_env(key, state, action, env_params)
        truncated = [self._env.is_truncated(state, env_params)] if hasattr(self._env, "is_truncated") else []
        return obs, state, reward, ended, *truncated, info

    def _split_done(
        self, done: jax.Array, info: object, state: EnvState, env_params: EnvParams
    ) -> tuple[jax.Array, jax.Array]:
        """The termination and the truncation, from an older API's one `done`."""
        out_of_time = as_flag(False)
        if isinstance(info, Mapping) and "truncated" in info:
            out_of_time = as_flag(info["truncated"]) & ~as_flag(info.get("terminated", False))
        elif name := next((name for name in _STEP_COUNTERS if hasattr(env_params, name)), None):
            inner = find_in_state(state, lambda part: hasattr(part, _STEP_COUNTERS[name]))
            limit = getattr(env_params, name)
            out_of_time = as_flag(getattr(inner, _STEP_COUNTERS[name], 0) >= limit)
            with suppress(AttributeError, NotImplementedError):  # `is_terminal` is optional
                out_of_time &= ~as_flag(self._env.is_terminal(inner, env_params.replace(**{name: limit + 1})))
        return done & ~out_of_time, done & out_of_time

    def _env_params(self, params: Params) -> EnvParams:
        """`env.params` may name any field of the environment's `EnvParams`."""
        fields = dataclasses.fields(self._params) if dataclasses.is_dataclass(self._params) else ()
        changes = {field.name: params[field.name] for field in fields if field.name in params}
        return dataclasses.replace(self._params, **changes) if changes else self._params


class BraxWorld(LibraryWorld):
    capacity = 1

    def __init__(self, env: brax.envs.Env) -> None:
        self._env = without_auto_reset(env)
        self.observation_space = space_of_sample(_as_dicts(jax.eval_shape(self._env.reset, jax.random.key(0)).obs))
        self.action_space = spaces.Box(-1, 1, (env.action_size,))

    def reset(self, key: jax.Array, params: Params) -> tuple[ArrayTree, TimeStep]:
        state = self._env.reset(key)
        return state, _timestep(_as_dicts(state.obs))

    def step(self, key: jax.Array, state: ArrayTree, action: jax.Array, params: Params) -> tuple[ArrayTree, TimeStep]:
        state = self._env.step(state, action[0])
        done, truncated = as_flag(state.done), as_flag(state.info.get("truncation", False))
        stats = stats_in(state.info.get("episode_metrics", state.metrics))
        stats.pop("reward", None)  # Brax leaves it at 0, and has `sum_reward`
        step = _timestep(_as_dicts(state.obs), state.reward, ~done | truncated, done)
        return state, step.replace(truncated=truncated, stats=stats)

    def step_infos(self, state: ArrayTree, stats: dict[str, jax.Array]) -> dict[str, jax.Array]:
        """Its `stats` are sums over the episode."""
        return stats_in(state.metrics)


class JumanjiWorld(LibraryWorld):
    """One policy moves all agents. The mask is observed too, since it may be the only record of past moves."""

    capacity = 1

    def __init__(self, env: jumanji.Environment) -> None:
        self._env, self._spec = without_auto_reset(env), env.action_spec
        self._overtime = Overtime(self._env, "step")
        obs = _as_dicts(jax.eval_shape(self._env.reset, jax.random.key(0))[1].observation)
        self.observation_space = space_of_sample(obs)
        self.action_space, self._joint_shape = _jumanji_actions(self._spec, getattr(mask_in(obs), "shape", None))

    def reset(self, key: jax.Array, params: Params) -> tuple[ArrayTree, TimeStep]:
        state, step = self._env.reset(key)
        return state, self._convert(step)

    def step(self, key: jax.Array, state: ArrayTree, action: jax.Array, params: Params) -> tuple[ArrayTree, TimeStep]:
        action = jnp.stack(jnp.unravel_index(action[0], self._joint_shape)) if self._joint_shape else action[0]
        in_overtime = self._overtime(state, action.astype(self._spec.dtype))
        state, step = self._env.step(state, action.astype(self._spec.dtype))
        return state, self._convert(step, in_overtime is not None and _hides_time_limit(step, in_overtime[1]))

    def _convert(self, step: jumanji.types.TimeStep, is_cut: ArrayLike = False) -> TimeStep:
        obs, done, continues = _as_dicts(step.observation), step.last(), jnp.any(step.discount > 0) | is_cut
        mask = None if mask_in(obs) is None else mask_in(obs).reshape(1, -1)
        converted = _timestep(obs, jnp.sum(step.reward), ~done | continues, done)
        return converted.replace(truncated=continues, action_mask=mask, stats=stats_in(step.extras))


def _timestep(obs: ArrayTree, reward: ArrayLike = 0.0, alive: ArrayLike = True, done: ArrayLike = False) -> TimeStep:
    """Adds the slot axis."""
    obs = jax.tree.map(lambda part: jnp.asarray(part)[None], obs)
    return TimeStep(obs, jnp.reshape(reward, 1), jnp.reshape(alive, 1), done)


def _as_dicts(value: object) -> ArrayTree:
    """Named tuples and dataclasses become dicts, at any depth."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, Mapping):
        return {key: _as_dicts(part) for key, part in value.items() if part is not None}
    return value


def _hides_time_limit(step: jumanji.types.TimeStep, in_overtime: jumanji.types.TimeStep) -> jax.Array:
    """Whether only a time limit ends the episode, and the observation shows neither a running clock nor that limit."""
    obs, other = _as_dicts(step.observation), _as_dicts(in_overtime.observation)
    is_hidden = ~in_overtime.last()
    for (path, part), other_part in zip(jax.tree.leaves_with_path(obs), jax.tree.leaves(other), strict=True):
        is_clock = bool(path) and getattr(path[-1], "key", None) in _CLOCKS
        is_hidden &= jnp.all(part == 0) if is_clock else jnp.array_equal(part, other_part)  # Tetris's stays at 0
    return is_hidden


def _jumanji_actions(spec: Any, mask: tuple[int, ...] | None) -> tuple[spaces.Space, tuple[int, ...]]:
    """If the mask covers joint actions, the space is one Discrete, and the shape to unravel it to is returned too."""
    if not hasattr(spec, "maximum"):
        raise ContractError(f"Jumanji's action_spec must be a bounded array, not a {type(spec).__name__}.")
    low, high = (np.broadcast_to(np.asarray(side), spec.shape) for side in (spec.minimum, spec.maximum))
    if np.issubdtype(spec.dtype, np.floating):
        return spaces.Box(low, high, spec.shape), ()
    sizes = high.astype(int) - low + 1
    if mask is not None and mask[:-1] == spec.shape:
        sizes = np.full(spec.shape, mask[-1])
    elif mask == tuple(sizes.ravel()):
        return spaces.Discrete(math.prod(mask)), mask
    return spaces.MultiDiscrete(sizes, start=low) if spec.shape else spaces.Discrete(int(sizes), start=int(low)), ()


def _is_done(result: tuple) -> jax.Array:
    return jnp.stack([as_flag(end) for end in result[3:-1]])
