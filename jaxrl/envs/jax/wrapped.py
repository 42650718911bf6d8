"""Going through a user's wrappers and own `step`, in libraries whose `step` resets at once."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

_STOCK = {
    "gymnax.environments.environment",
    "jaxmarl.environments.multi_agent_env",
    "craftax.environment_base.environment_bases",
}


def has_stock_step(env: Any) -> bool:
    """Then `step` is `step_env` and a reset, and the first alone will do."""
    return "step" not in vars(env) and getattr(getattr(type(env), "step", None), "__module__", None) in _STOCK


def layers(env: Any) -> Iterator[Any]:
    """`env`, and all that it wraps."""
    yield env
    if name := _link(env):
        yield from layers(vars(env)[name])


def without_auto_reset(env: Any) -> Any:
    """Brax's and Jumanji's wrapper would drop the final observation, and the trainer resets by itself."""
    if not (name := _link(env)):
        return env
    inner = without_auto_reset(vars(env)[name])
    if type(env).__name__.endswith("AutoResetWrapper"):
        return inner
    return env if inner is vars(env)[name] else _copy(env, {name: inner})


def part_of(state: Any, is_it: Callable[[Any], bool]) -> Any:
    """A wrapper's state holds its environment's, at some depth."""
    return next((part for part in jax.tree.leaves(state, is_leaf=is_it) if is_it(part)), state)


class FinalStep:
    """The user's `step`, but with the last observation and state of an episode in place of the next one's first.

    Those come from a twin whose reset gives back what its step just gave, so they too pass through every wrapper.
    All else is the real one's, because a wrapper may hide an end and rely on the reset. `reset` names the method
    that `step` resets with.
    """

    def __init__(self, env: Any, reset: str, is_done: Callable[[tuple], Any]) -> None:
        self._env, self._reset, self._is_done = env, reset, is_done
        self._stepped: dict[int, tuple] = {}
        self._is_stepping = self._resets = False
        self._twin = self._twin_of(env)

    def __call__(self, *arguments: Any) -> tuple:
        self._stepped.clear()
        unreset = self._twin.step(*arguments)
        if not self._resets:
            return unreset
        real = self._env.step(*arguments)
        done = jnp.any(self._is_done(real))
        return *jax.tree.map(lambda a, b: jnp.where(done, a, b), tuple(unreset[:2]), tuple(real[:2])), *real[2:]

    def _twin_of(self, env: Any) -> Any:
        twin = _copy(env, {name: self._twin_of(vars(env)[name])} if (name := _link(env)) else {})
        if hasattr(type(env), "step_env"):
            self._intercept(twin)
        return twin

    def _intercept(self, twin: Any) -> None:
        step_env, reset, public_reset = twin.step_env, getattr(twin, self._reset), twin.reset

        def record(*args: Any, **kwargs: Any) -> Any:
            is_inner, self._is_stepping = self._is_stepping, True  # a reset from within `step_env` is part of the game
            result = step_env(*args, **kwargs)
            self._is_stepping = is_inner
            if not is_inner:
                self._stepped[id(twin)] = tuple(result[:2])
            return result

        def replay(*args: Any, **kwargs: Any) -> Any:
            self._resets |= id(twin) in self._stepped
            return self._stepped.pop(id(twin), None) or reset(*args, **kwargs)

        def afresh(*args: Any, **kwargs: Any) -> Any:
            self._stepped.clear()
            return public_reset(*args, **kwargs)

        vars(twin).update({"step_env": record, "reset": afresh} | {self._reset: replay})


def _link(env: Any) -> str | None:
    attributes = getattr(env, "__dict__", {})
    return next((name for name in ("_env", "env") if hasattr(attributes.get(name), "step")), None)


def _copy(env: Any, changes: dict[str, Any]) -> Any:
    """`copy.copy` recurses without end on a wrapper that hands attributes on."""
    copied = object.__new__(type(env))
    vars(copied).update(vars(env) | changes)
    return copied
