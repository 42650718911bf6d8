"""A gymnax environment as a world of one slot."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.envs.jax.foreign_spaces import space_of_sample, to_gymnasium
from jaxrl.errors import ConfigError, import_extra, suggest
from jaxrl.slots.contract import SlotEnv, TimeStep


def factory(name: str) -> Callable[..., Any]:
    """Its keyword arguments may be the constructor's, or fields of the environment's `EnvParams`."""
    gymnax = import_extra("gymnax", "'gymnax>=1.1'")
    if name not in gymnax.registered_envs:
        raise ConfigError(f"gymnax has no environment '{name}'. {suggest(name, gymnax.registered_envs)}")

    def make(**kwargs: Any) -> Any:
        env, params = gymnax.make(name)
        fields = [field.name for field in dataclasses.fields(params)]
        arguments = list(inspect.signature(type(env)).parameters)
        for key in kwargs:
            if key not in fields + arguments:
                raise ConfigError(f"gymnax:{name} takes no '{key}' in env.kwargs. {suggest(key, fields + arguments)}")
        env, params = gymnax.make(name, **{key: kwargs[key] for key in kwargs if key in arguments})
        return env, params.replace(**{key: kwargs[key] for key in kwargs if key in fields})

    return make


class GymnaxWorld(SlotEnv):
    capacity = 1

    def __init__(self, env: Any, env_params: Any = None) -> None:
        self._env = env
        self._params = env.default_params if env_params is None else env_params
        obs, _ = jax.eval_shape(lambda: env.reset(jax.random.key(0), self._params))
        self.observation_space = space_of_sample(obs, env.observation_space(self._params))
        self.action_space = to_gymnasium(env.action_space(self._params))

    def reset(self, key: jax.Array, params: Mapping[str, jax.Array]) -> tuple[Any, TimeStep]:
        obs, state = self._env.reset(key, self._with(params))
        return state, TimeStep(_one_slot(obs), jnp.zeros(1), jnp.ones(1, bool), done=False)

    def step(self, key: jax.Array, state: Any, action: Any, params: Mapping[str, jax.Array]) -> tuple[Any, TimeStep]:
        # `step` would reset at once; `step_env` leaves the final observation, and the time limit, to us.
        action = jax.tree.map(lambda part: part[0], action)
        settings = self._with(params)
        obs, state, reward, terminated, _ = self._env.step_env(key, state, action, settings)
        terminated = jnp.reshape(terminated, ()).astype(bool)
        truncated = jnp.reshape(self._env.is_truncated(state, settings), ()).astype(bool)
        alive = ~terminated[None]
        return state, TimeStep(_one_slot(obs), jnp.reshape(reward, 1), alive, terminated | truncated, truncated)

    def _with(self, params: Mapping[str, jax.Array]) -> Any:
        """`env.params` may name any field of the environment's `EnvParams`."""
        names = [field.name for field in dataclasses.fields(self._params) if field.name in params]
        return self._params.replace(**{name: params[name] for name in names})


def _one_slot(obs: Any) -> Any:
    return jax.tree.map(lambda part: jnp.asarray(part)[None], obs)
