"""A trained policy that plays outside the trainer, for agents known by id."""

import os
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.deploy.batched import BatchedStep, Row
from jaxrl.deploy.stored import open_policy
from jaxrl.errors import ContractError, warn
from jaxrl.policy.model import Model, Weights
from jaxrl.slots.single import check_parts, mask_in, read_parts


@dataclass(frozen=True, eq=False)
class Inspection:
    """What a policy makes of one agent's observation.

    Attributes:
        probabilities: An array for each branch of the discrete actions, which is 0 where the mask forbids one.
        mean: Of the continuous actions, end to end, in the units of their space and before clipping to its bounds.
        std: Their standard deviations.
        value: The discounted return that the critic expects, the team's included. It is None for an exported file,
            which has no critic, and for a critic that reads more than the agent's observation.
    """

    probabilities: list[np.ndarray]
    mean: np.ndarray
    std: np.ndarray
    value: float | None


_WARNED: set[str] = set()


class Policy:
    """Get one from `load_policy`. It keeps each agent's memory from its first `act` until `forget`.

    Attributes:
        observation_space: What one agent sees.
        action_space: What one agent does.
    """

    def __init__(self, model: Model, weights: Weights, seed: int, has_critic: bool = True) -> None:
        self._group = group = model.group
        self.observation_space, self.action_space = group.observation_space, group.action_space
        self._step = BatchedStep(model, weights, has_critic and model.spaces.keys() == group.actor_inputs.keys())
        self._key = jax.random.key(seed)
        self._blank = np.zeros(self._step.memory_size, np.float32)
        self._memories: dict[Hashable, np.ndarray] = {}

    def act(
        self, obs: Mapping[Any, Any], masks: Mapping[Any, Any] | None = None, deterministic: bool = False
    ) -> dict[Any, Any]:
        """One decision for each agent in `obs`, as its environment takes it. Others keep their memory.

        Args:
            obs: Each deciding agent's observation, by id, as the environment gives it.
            masks: Action masks by id; True = allowed. An observation's own `action_mask` entry is the default.
            deterministic: Take the most likely action instead of drawing one.
        """
        if not (rows := self._rows("act", obs, masks)):
            return {}
        self._key, outputs = self._step(rows, self._key, bool(deterministic))
        self._memories.update({agent: np.array(outputs.memory[row]) for row, agent in enumerate(obs)})
        return {agent: self._group.actions.pick(outputs.action, row) for row, agent in enumerate(obs)}

    def inspect(self, obs: Mapping[Any, Any], masks: Mapping[Any, Any] | None = None) -> dict[Any, Inspection]:
        """What `act` would draw each agent's action from, and its value. No memory and no later draw changes."""
        if not (rows := self._rows("inspect", obs, masks)):
            return {}
        _, _, *arrays, values = self._step(rows, self._key, deterministic=True)[1]
        seen = {}
        for row, agent in enumerate(obs):
            probabilities, mean, std = jax.tree.map(itemgetter(row), arrays)
            seen[agent] = Inspection(probabilities, mean, std, None if values is None else float(values[row]))
        return seen

    def forget(self, agent: Hashable) -> None:
        """The agent's life is over. If its id comes back, it starts with a fresh memory."""
        self._memories.pop(agent, None)

    def forget_all(self) -> None:
        """Everyone's life is over, as at the end of an episode."""
        self._memories.clear()

    def get_memories(self) -> dict[Any, np.ndarray]:
        """A copy of each remembered agent's memory, by id."""
        return {agent: memory.copy() for agent, memory in self._memories.items()}

    def set_memories(self, memories: Mapping[Any, Any]) -> None:
        """Go back to what `get_memories` gave. Lists do as well as arrays. Agents that are left out are forgotten."""
        if not isinstance(memories, Mapping):
            raise ContractError("set_memories takes a dict by agent id, as get_memories gives it.")
        self._memories = {agent: self._read_memory(agent, memory) for agent, memory in memories.items()}

    def _rows(self, method: str, obs: Mapping[Any, Any], masks: Mapping[Any, Any] | None) -> list[Row]:
        if not isinstance(obs, Mapping) or not isinstance(masks, Mapping | None):
            raise ContractError(
                f"{method} takes dicts by agent id, as in {method}({{'orc': obs}}, masks={{'orc': mask}})."
            )
        return [self._read(agent, obs[agent], (masks or {}).get(agent)) for agent in obs]

    def _read(self, agent: Hashable, obs: Any, mask: Any) -> Row:
        group = self._group
        try:
            parts = read_parts(group, obs, lambda message: warn(message, _WARNED))
            check_parts(group, parts)
            mask = group.actions.read_mask(mask_in(obs) if mask is None else mask, (), np)
            if (blocked := group.actions.blocked_branches(mask, np)).any():
                raise ContractError(f"action_mask forbids every action of branch {blocked.argmax()}.")
        except ContractError as error:
            raise ContractError(f"Agent {agent!r}: {error}") from None
        return Row(parts, mask, self._memories.get(agent, self._blank))

    def _read_memory(self, agent: Hashable, memory: Any) -> np.ndarray:
        with suppress(TypeError, ValueError):
            if (array := np.array(memory, np.float32)).shape == self._blank.shape and np.isfinite(array).all():
                return array
        raise ContractError(f"Agent {agent!r}: a memory of this policy is {len(self._blank)} finite numbers.")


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
        trust_code: Allow importing the encoders and the memory that it names as `FILE.py:Module`.
    """
    return Policy(*open_policy(path, group, best, trust_code), seed, has_critic=not Path(path).expanduser().is_file())
