"""Helpers for other JAX libraries: their spaces, observations and infos, and their wrappers and auto-resets."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax.typing import ArrayLike

from jaxrl.envs.adapters.running_statistics import are_running_statistics, learns_statistics
from jaxrl.envs.infos import MAX_NAMES, TOO_MANY, named_leaves
from jaxrl.errors import ConfigError, ContractError, suggest, warn
from jaxrl.slots.contract import SlotEnv

Env = TypeVar("Env")
# The modules whose `step` is `step_env` followed by an auto-reset.
_STOCK = {
    "gymnax.environments.environment",
    "jaxmarl.environments.multi_agent_env",
    "craftax.environment_base.environment_bases",
}
_TIME_LIMITS = ("max_steps", "time_limit", "episode_length", "max_episode_steps", "max_cycles", "horizon")


def check_registered(library: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise ConfigError(f"{library} has no environment '{name}'. {suggest(name, known)}")


def as_flag(value: ArrayLike) -> jax.Array:
    return jnp.reshape(value, ()).astype(bool)


class LibraryWorld(SlotEnv):
    """The adapter of another library's environment."""

    def step_infos(self, state: Any, stats: dict[str, jax.Array]) -> dict[str, jax.Array]:
        """The numbers of the latest step alone."""
        return stats


def stats_in(info: object, agents: int = 1) -> dict[str, jax.Array]:
    """An array with an entry for each agent gives its mean."""
    arrays = {
        name: jnp.asarray(value) for name, value in named_leaves(info) if isinstance(value, jax.Array | int | float)
    }
    numbers = {
        name: array.astype(jnp.float32).mean()
        for name, array in arrays.items()
        if (array.size == 1 or array.shape == (agents,)) and not jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    }
    if len(numbers) > MAX_NAMES:
        warn(TOO_MANY)
    return dict(list(numbers.items())[:MAX_NAMES])


def to_gymnasium(space: Any) -> spaces.Space:
    match type(space).__name__:
        case _ if isinstance(space, spaces.Space):
            return space
        case "Discrete":
            return spaces.Discrete(int(space.n))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(np.asarray(space.num_categories))
        case "Box":
            shape = tuple(np.atleast_1d(space.shape).astype(int).tolist()) if space.shape != () else ()
            low, high = (np.broadcast_to(np.asarray(side, np.float32), shape) for side in (space.low, space.high))
            return spaces.Box(low, high, shape)
        case "Dict":
            return spaces.Dict({key: to_gymnasium(part) for key, part in space.spaces.items()})
        case "Tuple":
            return spaces.Tuple([to_gymnasium(part) for part in space.spaces])
    raise ContractError(f"A space of type {type(space).__name__} is not supported.")


def space_of_sample(sample: chex.ArrayTree, declared: object = None) -> spaces.Space:
    """The space of an actual observation, since the one that these libraries declare can be wrong.

    `declared` is used only for what the sample cannot show: that an integer is a category.
    """
    if isinstance(sample, Mapping):
        parts = getattr(declared, "spaces", {})
        return spaces.Dict({key: space_of_sample(part, parts.get(key)) for key, part in sample.items()})
    if isinstance(sample, tuple | list):
        return spaces.Tuple([space_of_sample(part) for part in sample])
    if not hasattr(sample, "shape"):
        raise ContractError(f"An observation of type {type(sample).__name__} is not supported.")
    if type(declared).__name__ == "Discrete" and sample.shape == () and np.issubdtype(sample.dtype, np.integer):
        return to_gymnasium(declared)
    if sample.dtype == np.uint8:
        return spaces.Box(0, 255, sample.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, sample.shape)


def has_stock_step(env: object) -> bool:
    """Whether `step` is the library's, which is `step_env` followed by an auto-reset. Then `step_env` can be called
    directly.
    """
    return "step" not in vars(env) and getattr(getattr(type(env), "step", None), "__module__", None) in _STOCK


def wrapper_layers(env: Env) -> Iterator[Env]:
    """`env`, and all that it wraps."""
    yield env
    if name := _wrapped_attribute(env):
        yield from wrapper_layers(vars(env)[name])


def without_auto_reset(env: Env) -> Env:
    """Brax's and Jumanji's wrapper would drop the final observation, and the trainer resets by itself."""
    if not (name := _wrapped_attribute(env)):
        return env
    inner = without_auto_reset(vars(env)[name])
    if type(env).__name__.endswith("AutoResetWrapper"):
        return inner
    return env if inner is vars(env)[name] else _shallow_copy(env, {name: inner})


def find_in_state(state: chex.ArrayTree, matches: Callable[[object], bool]) -> chex.ArrayTree:
    """The part of a wrapper's state that `matches`, at any depth, or else the whole state."""
    return next((part for part in jax.tree.leaves(state, is_leaf=matches) if matches(part)), state)


class FinalStep:
    """Calls the user's `step`, but returns an episode's last observation and state in place of the next one's first.

    Those come from a shadow copy of the environment whose reset returns what its step just returned, so they too pass
    through every wrapper. Everything else comes from the real environment, because a wrapper may hide the end of an
    episode and rely on the reset. `reset` names the method that `step` resets with.
    """

    def __init__(self, env: Any, reset: str, is_done: Callable[[tuple], jax.Array]) -> None:
        self._env, self._reset, self._is_done = env, reset, is_done
        self._stepped: dict[int, tuple] = {}
        self._is_stepping = self._resets = False
        self._shadow = self._make_shadow(env)

    def __call__(self, *arguments: object) -> tuple:
        self._stepped.clear()
        unreset = self._shadow.step(*arguments)
        if not self._resets:
            return unreset
        real = self._env.step(*arguments)
        done = jnp.any(self._is_done(real))
        return *jax.tree.map(lambda a, b: jnp.where(done, a, b), tuple(unreset[:2]), tuple(real[:2])), *real[2:]

    def _make_shadow(self, env: Env) -> Env:
        name = _wrapped_attribute(env)
        shadow = _shallow_copy(env, {name: self._make_shadow(vars(env)[name])} if name else {})
        if hasattr(type(env), "step_env"):
            self._intercept(shadow)
        return shadow

    def _intercept(self, shadow: Any) -> None:
        step_env, reset, public_reset = shadow.step_env, getattr(shadow, self._reset), shadow.reset

        def record(*args: object, **kwargs: object) -> tuple:
            is_inner, self._is_stepping = self._is_stepping, True  # a reset from within `step_env` is part of the game
            result = step_env(*args, **kwargs)
            self._is_stepping = is_inner
            if not is_inner:
                self._stepped[id(shadow)] = tuple(result[:2])
            return result

        def replay(*args: object, **kwargs: object) -> tuple:
            self._resets |= id(shadow) in self._stepped
            return self._stepped.pop(id(shadow), None) or reset(*args, **kwargs)

        def reset_anew(*args: object, **kwargs: object) -> tuple:
            self._stepped.clear()
            return public_reset(*args, **kwargs)

        vars(shadow).update({"step_env": record, "reset": reset_anew} | {self._reset: replay})


class Overtime:
    """Takes a step in a copy of an environment that has a later time limit.

    JaxMARL and Jumanji give one flag for a time limit and for a true end. If the copy goes on, it was only the limit.
    The compiler drops what is not used of this step, and shares most of the rest with the real one.
    """

    def __init__(self, env: object, method: str) -> None:
        self._reads_limit = False
        self._step = getattr(self._copy(env), method)
        self._has_limit = any(_time_limits(layer) for layer in wrapper_layers(env))

    def __call__(self, *arguments: object) -> tuple | None:
        """None if the step does not follow the limit, for example because it is a closure over the original."""
        if self._has_limit:
            with suppress(TypeError, ValueError):  # the limit is also the size of an array in the state
                result = self._step(*jax.tree.map(lambda leaf: leaf, arguments))  # a step may write into its state
                return result if self._reads_limit else None
        return None

    def _copy(self, env: object) -> object:
        name = _wrapped_attribute(env)
        limits = {key: self._later(limit) for key, limit in _time_limits(env).items()}
        kind = type(type(env).__name__, (type(env),), limits)
        return _shallow_copy(env, {name: self._copy(vars(env)[name])} if name else {}, kind)

    def _later(self, limit: ArrayLike) -> property:
        def read(env: object) -> object:
            self._reads_limit = True
            return 2 * limit + 1

        return property(read)


def _time_limits(env: object) -> dict[str, ArrayLike]:
    limits: dict[str, Any] = {name: getattr(env, name, None) for name in _TIME_LIMITS}
    return {name: limit for name, limit in limits.items() if isinstance(limit, int | float | np.number | jax.Array)}


def _wrapped_attribute(env: object) -> str | None:
    attributes = getattr(env, "__dict__", {})
    return next((name for name in ("_env", "env") if hasattr(attributes.get(name), "step")), None)


def _shallow_copy(env: Env, changes: dict[str, object], kind: type[Env] | None = None) -> Env:
    """`copy.copy` recurses forever on a wrapper that forwards attributes."""
    copied = object.__new__(kind or type(env))
    vars(copied).update(vars(env) | changes)
    return copied


def refuse_statistics_in_state(env: Any, state: object) -> None:
    """For a JAX environment. The state of the game inside the wrappers may hold anything."""
    *wrappers, game = wrapper_layers(env)
    if wrappers and are_running_statistics(names := _field_names(state)):
        with suppress(TypeError, AttributeError):  # its `reset` needs more than a key
            names -= _field_names(jax.eval_shape(game.reset, jax.random.key(0)))
        if are_running_statistics(names):
            raise learns_statistics(" or ".join(type(wrapper).__name__ for wrapper in wrappers))


def _field_names(tree: object) -> set[str]:
    keys = (key for path, _ in jax.tree.leaves_with_path(tree) for key in path)
    return {jax.tree_util.keystr((key,)).strip(".[']") for key in keys}
