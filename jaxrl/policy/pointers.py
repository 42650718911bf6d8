"""Branches of the action that choose a row of a list of entities (Vinyals et al., 2015, "Pointer networks")."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from gymnasium import spaces

from jaxrl.config.schema import NetworkConfig
from jaxrl.errors import ConfigError, suggest
from jaxrl.policy.inputs import ATTENTION, Input
from jaxrl.policy.layers import EmbeddingMatrix, ModuleList, dense
from jaxrl.slots.events import Obs
from jaxrl.slots.spaces import choices_of, shape_of
from jaxrl.slots.spec import GroupSpec

WIDTH = 64  # of an entity's key, and of a branch's query
SCALE = 1 / 3  # of their product
# The logit of an absent entity. It is never drawn beside another choice, and is above those that a mask forbids.
ABSENT = -1e4
_MAX_EXTRA = 8  # entries that a branch may have beyond a list's rows, and still fit it


@dataclass(frozen=True)
class Pointer:
    branch: str
    start: int  # among the logits
    size: int
    entities: str  # the part of the observation
    rows: int  # the branch's first entries, which stand for rows
    is_open: bool  # the list is a Sequence, so that the branch's last entry may be beyond it


def plan_pointers(group: GroupSpec, inputs: Mapping[str, Input], config: NetworkConfig) -> list[Pointer]:
    lists = {
        name: None if part.is_sequence else shape_of(part.space)[0]
        for name, part in inputs.items()
        if part.form == ATTENTION and name in group.actor_inputs
    }
    branches, pointers = list(_branches(group)), []
    if config.pointers:
        _check_names(group.name, config.pointers, [name for names, _, _ in branches for name in names], lists)
    for names, start, size in branches:
        if config.pointers is None:
            entities = _best_fit(size, lists)
        else:
            entities = next((config.pointers[name] for name in names if name in config.pointers), None)
        if entities is not None:
            length = lists[entities]
            pointers.append(Pointer(names[0], start, size, entities, min(length or size, size), length is None))
    return pointers


def _branches(group: GroupSpec) -> Iterator[tuple[list[str], int, int]]:
    """Each branch's names, of which the most exact is first, its first logit and its size."""
    start = 0
    for name, part in group.actions.parts.items():
        for index, size in enumerate(() if isinstance(part, spaces.Box) else choices_of(part)[0].tolist()):
            if not isinstance(part, spaces.MultiBinary):
                yield [name] if isinstance(part, spaces.Discrete) else [f"{name}[{index}]", name], start, size
            start += size


def _best_fit(size: int, lists: Mapping[str, int | None]) -> str | None:
    """The longest list of a fixed length that fits, or else the first Sequence."""
    fitting = {name: rows for name, rows in lists.items() if rows and 1 < rows <= size <= rows + min(rows, _MAX_EXTRA)}
    sequences = (name for name, rows in lists.items() if rows is None and size > 1)
    return max(fitting, key=fitting.__getitem__) if fitting else next(sequences, None)


def _check_names(group: str, given: Mapping[str, str], branches: list[str], lists: Mapping[str, object]) -> None:
    for branch, entities in given.items():
        if branch not in branches:
            advice = suggest(branch, branches) if branches else "It has none."
            raise ConfigError(f"network.pointers: group '{group}' has no discrete branch '{branch}'. {advice}")
        if entities not in lists:
            advice = suggest(entities, lists) if lists else "It has none."
            raise ConfigError(
                f"network.pointers: group '{group}' has no list '{entities}'. A list is a Sequence, or a Box of "
                f"[entity, feature] whose network.encoders entry is attention. {advice}"
            )


class Pointers(nnx.Module):
    """An entity's logit is the product of its key with a query from the actor's features.

    A branch that only fits a list may mean something else, so it `is_guessed`, and loses nothing that an ordinary one
    can do. An absent entity's entry keeps its ordinary logit, and a present one's also gets a logit for its position.
    Those are centred, so that rows which were always empty in training are at no disadvantage later.
    """

    def __init__(
        self, plan: list[Pointer], inputs: Mapping[str, Input], features: int, config: NetworkConfig, rngs: nnx.Rngs
    ) -> None:
        self.plan, self.is_guessed = tuple(plan), config.pointers is None
        self.lists = tuple(dict.fromkeys(pointer.entities for pointer in plan))
        self.embed = ModuleList([dense(inputs[name].prepared_shape[-1], WIDTH, rngs) for name in self.lists])
        self.hidden = dense(features, config.hidden, rngs)
        widths = [WIDTH + self.is_guessed * pointer.rows for pointer in plan]
        self.output = ModuleList([dense(config.hidden, width, rngs, 0.01, role=EmbeddingMatrix) for width in widths])

    def __call__(self, obs: Obs, features: jax.Array, outputs: jax.Array) -> jax.Array:
        """The actor's `outputs`, with the logits of the rows replaced."""
        keys = {name: jax.nn.relu(embed(obs[name])) for name, embed in zip(self.lists, self.embed, strict=True)}
        hidden, pieces, done = jax.nn.relu(self.hidden(features)), [], 0
        for pointer, layer in zip(self.plan, self.output, strict=True):
            query, by_position = jnp.split(layer(hidden), [WIDTH], axis=-1)
            scores = (keys[pointer.entities] * query[..., None, :]).sum(-1) * SCALE
            present = obs[pointer.entities][..., -1]
            if self.is_guessed and pointer.is_open:  # a Sequence fits only while it is no longer than the branch
                present *= present.sum(-1, keepdims=True) <= pointer.size
            scores, present = _first(scores, pointer.rows), _first(present, pointer.rows)
            ordinary = outputs[..., pointer.start : pointer.start + pointer.rows]
            if self.is_guessed:
                count = jnp.maximum(present.sum(-1, keepdims=True), 1)
                scores += by_position - (by_position * present).sum(-1, keepdims=True) / count
            else:
                ordinary = jnp.where(self.may_be_ordinary(pointer), ordinary, ABSENT)
            pieces += [outputs[..., done : pointer.start], jnp.where(present > 0, scores, ordinary)]
            done = pointer.start + pointer.rows
        return jnp.concatenate([*pieces, outputs[..., done:]], axis=-1)

    @staticmethod
    def may_be_ordinary(pointer: Pointer) -> np.ndarray:
        return (np.arange(pointer.rows) == pointer.size - 1) & pointer.is_open


def _first(values: jax.Array, count: int) -> jax.Array:
    """Padded with zeros, for a Sequence that is shorter. In an export its length is symbolic."""
    return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, count)])[..., :count]
