"""The public `jaxrl.Signal`, and the adapter that checks one against its contract and fits it to the protocol."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
from gymnasium import spaces

from jaxrl.errors import ConfigError, suggest, users_code, warn
from jaxrl.signals.protocol import PARAMS, Context, LearningSignal, Minibatch, PolicyOutputs, trained_part
from jaxrl.signals.transitions import Experience, Transitions
from jaxrl.slots.spec import GroupSpec


class Signal:
    """The base class of an extra reward or loss. Pass instances to `train`, as in `signals=[MyBonus()]`.

    Define `reward`, `loss` or both. The methods are compiled by JAX, so keep everything that changes in the state. Each
    group has its own state, which is saved in checkpoints.

    Attributes:
        name: The signal's name in metrics and checkpoints. The default is the name of the class.
        groups: The names of the groups that get this signal. The default is all groups that learn.
        learning_rate: The learning rate of the state's `"params"`. The default is the policy's.
    """

    name: str | None = None
    groups: Collection[str] | None = None
    learning_rate: float | None = None

    def init(self, key: jax.Array, observation_space: spaces.Space, action_space: spaces.Space) -> Any:
        """Return the first state, a pytree of arrays. If it is a dict, `loss` trains its entry `"params"`."""
        return {}

    def update(self, state: Any, batch: Transitions) -> Any:
        """Return the state after seeing the `valid` decisions. It sees a whole rollout before `reward` does."""
        return state

    def reward(self, state: Any, batch: Transitions) -> jax.Array:
        """Return a bonus for each decision. It is added to the agent's reward for learning, but not in metrics."""
        raise NotImplementedError

    def loss(self, state: Any, batch: Transitions, policy: PolicyOutputs) -> jax.Array:
        """Return a loss for each decision. Its mean over the `valid` ones is added to PPO's loss."""
        raise NotImplementedError


class UserSignal(LearningSignal[chex.ArrayTree]):
    """A `Signal` for one group. It is called only on real decisions, and whatever it returns is checked."""

    def __init__(self, signal: Signal, group: GroupSpec) -> None:
        self._signal, self._group = signal, group
        self._name, self.learning_rate = _name_of(signal), signal.learning_rate

    def defines(self, method: str) -> bool:
        return hasattr(Signal, method) and _overrides(self._signal, method)

    def init(self, key: jax.Array) -> chex.ArrayTree:
        state = self._call_for_state("init", key, self._group.observation_space, self._group.action_space)
        if not all(jnp.issubdtype(array.dtype, jnp.floating) for array in trained_part(state)):
            raise ConfigError(f'{self._name}.init: "{PARAMS}" is trained by gradient, so it can hold only floats.')
        if any(PARAMS in path for path in _layout(state)) and not (trained_part(state) and self.defines("loss")):
            warn(f'{self._name} trains nothing of its state. That takes a loss, and a dict with "{PARAMS}" at its top.')
        return state

    def update(self, state: chex.ArrayTree, experience: Experience, context: Context) -> chex.ArrayTree:
        return experience.fold(self._update_on, state) if self.defines("update") else state

    def reward(self, state: chex.ArrayTree, experience: Experience, context: Context) -> jax.Array:
        return experience.map(partial(self._call_per_decision, "reward", state))

    def loss(self, state: chex.ArrayTree, batch: Minibatch, context: Context) -> tuple[jax.Array, chex.ArrayTree]:
        return self._call_per_decision("loss", state, batch.transitions, batch.policy), state

    def _update_on(self, state: chex.ArrayTree, batch: Transitions) -> chex.ArrayTree:
        updated = self._call_for_state("update", state, batch)
        old, new = _layout(state), _layout(updated)
        for path in (path for path in old | new if old.get(path) != new.get(path)):
            raise ConfigError(
                f"{self._name}.update must return a state like the one it was given, but state{path} was "
                f"{old.get(path, 'absent')} and is {new.get(path, 'absent')}."
            )
        return updated

    def _call_per_decision(self, method: str, state: chex.ArrayTree, batch: Transitions, *rest: object) -> jax.Array:
        with users_code():
            result = getattr(self._signal, method)(state, batch, *rest)
        shape = getattr(result, "shape", type(result).__name__)
        if shape != batch.valid.shape and not isinstance(result, int | float):  # a sum or mean would count the padding
            raise ConfigError(
                f"{self._name}.{method} must return one number for each decision, {batch.valid.shape}, not {shape}."
            )
        return jnp.broadcast_to(jnp.asarray(result, jnp.float32), batch.valid.shape)

    def _call_for_state(self, method: str, *arguments: object) -> chex.ArrayTree:
        """Weak types are removed, since their change after the first update would compile the step again."""

        def to_array(leaf: object) -> jax.Array:
            if not (hasattr(leaf, "dtype") or isinstance(leaf, int | float)):
                raise ConfigError(f"{self._name}.{method} returned a {type(leaf).__name__}. A state holds only arrays.")
            array = jnp.asarray(leaf)
            return jax.lax.convert_element_type(array, array.dtype) if getattr(array, "weak_type", False) else array

        with users_code():
            state = getattr(self._signal, method)(*arguments)
        return jax.tree.map(to_array, state)


def check_signals(signals: Sequence[Signal], groups: Collection[str], built_in: Collection[str]) -> None:
    """`groups` are those that learn, or may once they appear. `built_in` names the config's signals."""
    for name, count in Counter([*map(_name_of, signals), *built_in]).items():
        if count > 1:
            raise ConfigError(f"{count} signals are called {name}. Give each a `name` of its own.")
    for signal in signals:
        if not (_overrides(signal, "reward") or _overrides(signal, "loss")):
            raise ConfigError(f"The signal {_name_of(signal)} defines neither reward nor loss.")
        if signal.groups is not None and not _groups_of(signal):
            raise ConfigError(f"{_name_of(signal)}.groups is empty. For all groups, leave it None.")
        for group in _groups_of(signal) - set(groups):
            raise ConfigError(
                f"{_name_of(signal)}.groups: no group '{group}' learns. {suggest(group, groups)} A group that appears "
                "later has to be named in the config's `groups`."
            )


def user_signals(signals: Sequence[Signal], group: GroupSpec) -> dict[str, UserSignal]:
    """Those of `signals` that apply to this group, by name."""
    chosen = (signal for signal in signals if signal.groups is None or group.name in _groups_of(signal))
    return {_name_of(signal): UserSignal(signal, group) for signal in chosen}


def _name_of(signal: Signal) -> str:
    return signal.name or type(signal).__name__


def _overrides(signal: Signal, method: str) -> bool:
    return getattr(getattr(signal, method), "__func__", None) is not getattr(Signal, method)


def _groups_of(signal: Signal) -> set[str]:
    return {signal.groups} if isinstance(signal.groups, str) else set(signal.groups or ())


def _layout(state: chex.ArrayTree) -> dict[str, str]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path): f"{array.dtype}{list(array.shape)}" for path, array in leaves}
