"""Opening a trained policy, and playing it outside the trainer for agents known by id."""

import os
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxrl.config import yaml_text
from jaxrl.errors import ConfigError, ContractError, suggest
from jaxrl.policy.model import MaskSettings, Model, Weights
from jaxrl.policy.network import MemoryState
from jaxrl.slots.plain import mask_in
from jaxrl.slots.single import check_parts, read_parts
from jaxrl.slots.spaces import shape_of, size_of, stored_dtype
from jaxrl.storage.policies import actor_weights, read_policies, read_safetensors, rebuild, stored_network, weights_from

AgentId = TypeVar("AgentId", bound=Hashable)
_LIST_LENGTHS = (16, 128, 1024)  # padded lengths of lists of entities. A longer list compiles on first use
_MAX_ROWS, _MAX_FLOATS = 32, 1 << 15  # per call, so that padding costs a single agent little


class AgentInputs(NamedTuple):
    """One agent's inputs, or several stacked."""

    obs: dict[str, np.ndarray]
    mask: np.ndarray
    memory: np.ndarray


class StepOutputs(NamedTuple):
    action: object
    memory: jax.Array
    probabilities: list[jax.Array]
    mean: jax.Array
    std: jax.Array
    value: jax.Array | None


class BatchedStep:
    """Precompiled steps for any number of agents. `with_critic` adds a value, and the critic's memory at the end."""

    def __init__(self, model: Model, weights: Weights, with_critic: bool) -> None:
        self._model, self._weights, self._with_critic = model, jax.device_put(weights), with_critic
        lengths = _LIST_LENGTHS if model.group.sequences else _LIST_LENGTHS[:1]
        self._programs = {length: _compile_step(model, with_critic, length) for length in lengths}
        self.memory_size = self._programs[lengths[0]][0].memory.shape[-1]

    def __reduce__(self) -> tuple[type, tuple[Model, Weights, bool]]:
        """Lets a policy be copied and pickled, although its compiled programs cannot be."""
        return BatchedStep, (self._model, self._weights, self._with_critic)

    def __call__(
        self, rows: Sequence[AgentInputs], key: jax.Array, deterministic: bool
    ) -> tuple[jax.Array, StepOutputs]:
        """The next key, and outputs that begin with those of `rows`."""
        longest = max((len(row.obs[name]) for row in rows for name in self._model.group.sequences), default=0)
        length = next((length for length in _LIST_LENGTHS if longest <= length), _power_of_two(longest))
        if length not in self._programs:
            self._programs[length] = _compile_step(self._model, self._with_critic, length)
        (types, program), results = self._programs[length], []
        for first in range(0, len(rows), size := len(types.mask)):
            batch = jax.tree.map(_stack, types, *rows[first : first + size])
            position = np.array([first, _power_of_two(len(rows)), deterministic], np.int32)
            next_key, outputs = program(self._weights, key, batch, position)
            results.append(outputs)
        return next_key, jax.tree.map(lambda *parts: np.concatenate(parts), *results)


@lru_cache(32)  # a hook asks for a policy of the same model again and again
def _compile_step(model: Model, with_critic: bool, length: int) -> tuple[AgentInputs, jax.stages.Compiled]:
    """The types of a batch whose lists of entities have that length, and the program that takes it."""
    group = model.group
    floats = sum(16 * length if name in group.sequences else size_of(part) for name, part in group.actor_inputs.items())
    rows = int(np.clip(_MAX_FLOATS // floats, 1, _MAX_ROWS))

    def like(dtype: DTypeLike, *shape: int) -> Any:
        return jax.ShapeDtypeStruct((rows, *shape), dtype)

    obs = {name: like(stored_dtype(part), *shape_of(part)) for name, part in group.actor_inputs.items()}
    obs |= {name: like(np.float32, length, obs[name].shape[-1]) for name in group.sequences}
    memory_size = sum(model.memory_sizes) if with_critic else model.memory_sizes[0]
    types = AgentInputs(obs, like(bool, group.actions.mask_width), like(np.float32, memory_size))
    key, position = jax.eval_shape(jax.random.key, 0), jax.ShapeDtypeStruct((3,), np.int32)
    step = jax.jit(partial(_step, model, with_critic))
    return types, step.lower(model.weight_types(), key, types, position).compile()


def _step(
    model: Model, with_critic: bool, weights: Weights, key: jax.Array, batch: Any, position: jax.Array
) -> tuple[jax.Array, StepOutputs]:
    (key, draw), (first, rows, deterministic), layout = jax.random.split(key), position, model.group.actions
    if with_critic:
        memories = MemoryState(*jnp.split(batch.memory, model.memory_sizes[:1], axis=-1))
        distribution, values, memories = model.apply(weights, batch.obs, batch.mask, memories)
        memory, value = jnp.concatenate([memories.actor, memories.critic], axis=-1), values.sum(-1)
    else:
        (distribution, memory), value = model.apply_actor(weights, batch.obs, batch.mask, batch.memory), None
    action = jax.tree.map(
        partial(jnp.where, deterministic), distribution.mode(), distribution.sample_rows(draw, first, rows)
    )
    probabilities = [jnp.exp(branch) for branch in distribution.by_branch(layout)]
    return key, StepOutputs(layout.for_env(action), memory, probabilities, *distribution.gaussian(layout), value)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _stack(like: jax.ShapeDtypeStruct, *parts: np.ndarray) -> np.ndarray:
    """Padded with zeros, after the last agent and after each one's entities."""
    batch = np.zeros(like.shape, like.dtype)
    for row, part in enumerate(parts):
        batch[row, ...][tuple(map(slice, part.shape))] = part
    return batch


@dataclass(frozen=True, eq=False)
class Inspection:
    """What `Policy.inspect` returns for one agent: its action distribution and its value.

    Attributes:
        probabilities: An array for each branch of the discrete actions. A masked action has a probability of 0.
        mean: The means of the continuous actions, in the units of their space and before clipping to its bounds.
        std: The standard deviations of the continuous actions.
        value: The discounted return that the critic expects, including the team's. It is `None` for an exported file,
            which has no critic, and for a critic that reads more than the agent's observation.
    """

    probabilities: list[np.ndarray]
    mean: np.ndarray
    std: np.ndarray
    value: float | None


class Policy:
    """A trained policy, from `load_policy`. It keeps each agent's memory from its first `act` until `forget`.

    Attributes:
        observation_space: The Gymnasium space of one agent's observation.
        action_space: The Gymnasium space of one agent's action.
    """

    def __init__(self, model: Model, weights: Weights, seed: int, has_critic: bool = True) -> None:
        self._group = group = model.group
        self._on_empty_mask, path = model.masks
        self._mask_path = path if path and path.startswith("obs.") else None
        self.observation_space, self.action_space = group.observation_space, group.action_space
        self._step = BatchedStep(model, weights, has_critic and model.spaces.keys() == group.actor_inputs.keys())
        self._key = jax.random.key(seed)
        self._zero_memory = np.zeros(self._step.memory_size, np.float32)
        self._memories: dict[Hashable, np.ndarray] = {}

    def act(
        self, obs: Mapping[AgentId, object], masks: Mapping[AgentId, object] | None = None, deterministic: bool = False
    ) -> dict[AgentId, Any]:
        """Return an action for each agent in `obs`, by id, and advance its memory. Agents that are left out wait.

        Args:
            obs: The observation of each deciding agent, by id, as the environment gives it.
            masks: Action masks by id, in which true means allowed. The default is the observation's `action_mask`
                entry, or the entry that `env.mask` names.
            deterministic: Take the most likely action instead of sampling one.
        """
        if not (rows := self._read_all("act", obs, masks)):
            return {}
        self._key, outputs = self._step(rows, self._key, bool(deterministic))
        self._memories.update({agent: np.array(outputs.memory[row]) for row, agent in enumerate(obs)})
        return {agent: self._group.actions.pick(outputs.action, row) for row, agent in enumerate(obs)}

    def inspect(
        self, obs: Mapping[AgentId, object], masks: Mapping[AgentId, object] | None = None
    ) -> dict[AgentId, Inspection]:
        """Return an `Inspection` for each agent in `obs`, by id. It changes no memory and no later sampled action."""
        if not (rows := self._read_all("inspect", obs, masks)):
            return {}
        _, _, *arrays, values = self._step(rows, self._key, deterministic=True)[1]
        inspections = {}
        for row, agent in enumerate(obs):
            probabilities, mean, std = jax.tree.map(itemgetter(row), arrays)
            inspections[agent] = Inspection(probabilities, mean, std, None if values is None else float(values[row]))
        return inspections

    def forget(self, agent: Hashable) -> None:
        """Drop an agent's memory. Call it when the life ends, so that the id starts afresh if it is used again."""
        self._memories.pop(agent, None)

    def forget_all(self) -> None:
        """Drop the memories of all agents. Call it at the end of an episode."""
        self._memories.clear()

    def get_memories(self) -> dict[Any, np.ndarray]:
        """Return a copy of each agent's memory, as an array by id."""
        return {agent: memory.copy() for agent, memory in self._memories.items()}

    def set_memories(self, memories: Mapping[AgentId, ArrayLike]) -> None:
        """Restore memories from `get_memories`, as arrays or lists. Agents that are left out are forgotten."""
        if not isinstance(memories, Mapping):
            raise ContractError("set_memories takes a dict by agent id, as get_memories gives it.")
        self._memories = {agent: self._read_memory(agent, memory) for agent, memory in memories.items()}

    def _read_all(
        self, method: str, obs: Mapping[AgentId, object], masks: Mapping[AgentId, object] | None
    ) -> list[AgentInputs]:
        if not isinstance(obs, Mapping) or not isinstance(masks, Mapping | None):
            raise ContractError(
                f"{method} takes dicts by agent id, as in {method}({{'orc': obs}}, masks={{'orc': mask}})."
            )
        return [self._read(agent, obs[agent], (masks or {}).get(agent)) for agent in obs]

    def _read(self, agent: Hashable, obs: object, mask: object) -> AgentInputs:
        group = self._group
        try:
            parts = read_parts(group, obs)
            check_parts(group, parts)
            mask = group.actions.read_mask(mask_in(obs, path=self._mask_path) if mask is None else mask, (), np)
            if (blocked := group.actions.blocked_branches(mask, np)).any():
                if self._on_empty_mask != "allow":
                    raise ContractError(f"action_mask forbids every action of branch {blocked.argmax()}.")
                mask = group.actions.unblock(mask, blocked)
        except ContractError as error:
            raise ContractError(f"Agent {agent!r}: {error}") from None
        return AgentInputs(parts, mask, self._memories.get(agent, self._zero_memory))

    def _read_memory(self, agent: Hashable, memory: ArrayLike) -> np.ndarray:
        with suppress(TypeError, ValueError):
            if (array := np.array(memory, np.float32)).shape == self._zero_memory.shape and np.isfinite(array).all():
                return array
        raise ContractError(f"Agent {agent!r}: a memory of this policy is {len(self._zero_memory)} finite numbers.")


def load_policy(
    path: str | os.PathLike[str],
    *,
    group: str | None = None,
    best: bool = False,
    seed: int = 0,
    trust_code: bool = False,
) -> Policy:
    """Load a trained policy and return it as a `Policy`. The environment does not have to be installed.

    Args:
        path: A run folder, one of its checkpoints, or an exported safetensors file.
        group: The group whose policy to load. It is required if the run has several.
        best: Use the policy that scored best on `checkpoint.best_by`, instead of the latest.
        seed: The seed for sampling actions.
        trust_code: Allow importing the custom encoders or memory that the policy names as `FILE.py:Module`.
    """
    return Policy(*open_policy(path, group, best, trust_code), seed, has_critic=not Path(path).expanduser().is_file())


def is_export(path: Path) -> bool:
    return path.is_file() or (path.suffix == ".safetensors" and not path.is_dir())


def open_policy(path: str | os.PathLike[str], group: str | None, best: bool, trust_code: bool) -> tuple[Model, Weights]:
    path = Path(path).expanduser()
    is_file = is_export(path)
    if is_file and path.suffix in (".onnx", ".stablehlo"):
        raise ConfigError(f"{path} is for another runtime. jaxrl opens run folders and safetensors files.")
    if is_file and best:
        raise ConfigError(f"{path} holds one policy. Choose the best one when exporting, with --best.")
    if is_file:
        description, arrays = read_safetensors(path)
        groups, folder = {description["group"]: description}, path.parent
        masks = MaskSettings.among(description)
    else:
        checkpoint, arrays = read_policies(path, best)
        groups, folder = checkpoint.meta["groups"], checkpoint.run_dir
        env = yaml_text.parse(checkpoint.meta["env"], "The checkpoint's env")[0]
        masks = MaskSettings.among(env if isinstance(env, dict) else {})
    name = choose_group(group, groups)
    users_code = stored_network(groups[name]).users_code
    if users_code and not trust_code:
        raise ConfigError(
            f"This policy runs {', '.join(users_code)}. If you trust that code, pass trust_code=True or --trust-code."
        )
    model = rebuild(name, groups[name], [folder, Path.cwd()], masks)
    try:
        return model, actor_weights(model, arrays) if is_file else weights_from(arrays, {name: model})[name]
    except LookupError as error:
        advice = f" Has {', '.join(users_code)} changed since it was trained?" if users_code else ""
        raise ConfigError(f"The weights in {path} do not fit their network ({error}).{advice}") from None


def choose_group(group: str | None, groups: Mapping[str, object]) -> str:
    if group is None and len(groups) > 1:
        raise ConfigError(f"The run has several groups ({', '.join(groups)}). Choose one with group= or --group.")
    name = next(iter(groups)) if group is None else group
    if name not in groups:
        raise ConfigError(f"There is no group '{name}'. {suggest(name, groups)}")
    return name
