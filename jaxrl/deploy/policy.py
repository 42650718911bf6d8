"""A trained policy that plays outside the trainer, for agents known by id."""

import os
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.deploy.stored import open_policy
from jaxrl.errors import ContractError
from jaxrl.policy.model import Model, Weights
from jaxrl.slots.events import Obs
from jaxrl.slots.single import check_parts, mask_in, read_parts


class Policy:
    """Get one from `load_policy`. It keeps each agent's memory from its first `act` until `forget`.

    Attributes:
        observation_space: What one agent sees.
        action_space: What one agent does.
    """

    def __init__(self, model: Model, weights: Weights, seed: int) -> None:
        self.observation_space = model.group.observation_space
        self.action_space = model.group.action_space
        self._model, self._weights = model, jax.device_put(weights)
        self._key = jax.random.key(seed)
        self._blank = np.asarray(model.blank_memory(()).actor)
        self._memories: dict[Hashable, np.ndarray] = {}
        self._step = jax.jit(self._decide, static_argnames="deterministic")

    def act(
        self, obs: Mapping[Any, Any], masks: Mapping[Any, Any] | None = None, deterministic: bool = False
    ) -> dict[Any, Any]:
        """One decision for each agent in `obs`, as its environment takes it. Others keep their memory.

        Args:
            obs: Each deciding agent's observation, by id, as the environment gives it.
            masks: Action masks by id; True = allowed. An observation's own `action_mask` entry is the default.
            deterministic: Take the most likely action instead of drawing one.
        """
        if not isinstance(obs, Mapping) or not isinstance(masks, Mapping | None):
            raise ContractError("act takes dicts by agent id, as in act({'orc': obs}, masks={'orc': mask}).")
        if not obs:
            return {}
        rows = [self._read(agent, obs[agent], (masks or {}).get(agent)) for agent in obs]
        batch = jax.tree.map(_stack, *rows, *rows[:1] * (_power_of_two(len(rows)) - len(rows)))
        self._key, outputs = self._step(self._weights, self._key, *batch, deterministic=deterministic)
        actions, memory = jax.device_get(outputs)
        self._memories.update({agent: memory[row].copy() for row, agent in enumerate(obs)})
        return {agent: self._model.group.actions.pick(actions, row) for row, agent in enumerate(obs)}

    def forget(self, agent: Hashable) -> None:
        """The agent's life is over. If its id comes back, it starts with a fresh memory."""
        self._memories.pop(agent, None)

    def _read(self, agent: Hashable, obs: Any, mask: Any) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
        group = self._model.group
        try:
            parts = read_parts(group, obs)
            check_parts(group, parts)
            mask = group.actions.read_mask(mask_in(obs) if mask is None else mask, (), np)
            if (blocked := group.actions.blocked_branches(mask, np)).any():
                raise ContractError(f"action_mask forbids every action of branch {blocked.argmax()}.")
        except ContractError as error:
            raise ContractError(f"Agent {agent!r}: {error}") from None
        for name in group.sequences:
            parts[name] = _pad(parts[name], _power_of_two(max(len(parts[name]), group.max_entities)))
        return parts, mask, self._memories.get(agent, self._blank)

    def _decide(
        self, weights: Weights, key: jax.Array, obs: Obs, mask: jax.Array, memory: jax.Array, deterministic: bool
    ) -> tuple[jax.Array, Any]:
        key, draw = jax.random.split(key)
        distribution, memory = self._model.apply_actor(weights, obs, mask, memory)
        action = distribution.mode() if deterministic else distribution.sample(draw)
        return key, (self._model.group.actions.for_env(action), memory)


def _power_of_two(size: int) -> int:
    """Sizes are padded to these, so that a changing population compiles only a few times."""
    return 1 << (size - 1).bit_length()


def _pad(rows: np.ndarray, length: int) -> np.ndarray:
    return np.pad(rows, [(0, length - len(rows))] + [(0, 0)] * (rows.ndim - 1))


def _stack(*parts: np.ndarray) -> np.ndarray:
    """Only lists of entities can differ in length."""
    if len({part.shape for part in parts}) > 1:
        return np.stack([_pad(part, max(map(len, parts))) for part in parts])
    return np.stack(parts)


def load_policy(
    path: str | os.PathLike[str],
    *,
    group: str | None = None,
    best: bool = False,
    seed: int = 0,
    trust_code: bool = False,
) -> Policy:
    """Open a trained policy. The environment need not be installed.

    Args:
        path: A run folder, one of its checkpoints, or an exported safetensors file.
        group: Whose policy, if the run has several groups.
        best: Take the best policy by `checkpoint.best_by`, instead of the latest.
        seed: Seeds the draws of actions.
        trust_code: Allow importing the encoder modules that it names in `network.encoders`.
    """
    return Policy(*open_policy(path, group, best, trust_code), seed)
