"""Pytrees as flat dicts of NumPy arrays. Only these are stored: no pickles, and no library's classes."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.tree_util import DictKey, GetAttrKey, KeyPath, keystr

from jaxrl.errors import ConfigError

# Each field's stored name. A field that is renamed gets an entry here, and one in neither table cannot be saved.
_RENAMED = {"draws": "luck", "opponent_state": "rival", "episode_stats": "tally", "signal_state": "state"}
_UNCHANGED = {
    "weights": "params obs_moments value_moments count mean variance",
    "network": "tower critic_tower actor critic log_std encoder cell hidden output project recur kernel bias",
    "memories": "writers readers",
    "encoders": "parts layers table mix embed score value module film pointers head",
    "optimizer": "optimizer steps mean square",
    "worlds": "play worlds env ticks previous_ticks views lessons obs mask unblocked",
    "agents": "presence alive acting born birth_reward team memories policy seen matchup side opponent",
    "open decisions": "carry open held trained decision memory choice action discrete continuous log_prob value",
    "returns": "groups life_return life_length own_return teams team_return stray_return match_return in_match lost",
    "credit": "earned exponent stopped team_estimate clocks elapsed gaps costs",
    "progress": "update wall_seconds totals learning_rates skipped_in_a_row",
    "best policy": "metric update score average scores_seen total_count",
    "lessons": "stale updates",
    "league": "ratings scores snapshots snapshot_at matches turn turn_at",
}
STORED = {name: name for names in _UNCHANGED.values() for name in names.split()} | _RENAMED
_FIELDS = {stored: name for name, stored in STORED.items()}
_PARAMETER_TREES = ("params", "mean", "square")  # below these, a dict's keys are the modules' attributes
_USER_TREES = ("env", "module", "signal_state")  # below these, the names are the user's
StateDict = dict[str, np.ndarray]
Tree = TypeVar("Tree")


def stored_path(path: KeyPath) -> str:
    """A leaf's name in a state dict. Fields get their stored names, while data such as group names stays as it is."""
    names, in_parameters = [], False
    for depth, key in enumerate(path):
        name = keystr((key,), simple=True)
        is_field = isinstance(key, GetAttrKey) or (in_parameters and isinstance(key, DictKey) and not name.isdecimal())
        names.append(STORED[name] if is_field else name)
        in_parameters |= is_field and name in _PARAMETER_TREES
        if is_field and name in _USER_TREES:
            return "/".join([*names, *(keystr((below,), simple=True) for below in path[depth + 1 :])])
    return "/".join(names)


def to_meta(instance: object, *skipped: str) -> dict[str, Any]:
    """An object's fields, for `meta.json`."""
    return {STORED[name]: value for name, value in vars(instance).items() if name not in skipped}


def from_meta(meta: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `to_meta`, as keyword arguments."""
    return {_FIELDS[stored]: value for stored, value in meta.items()}


def to_state_dict(tree: object) -> StateDict:
    """Copy the arrays, so that they survive the donation of the tree's buffers. Arrays of size 0 are left out.

    An array with shards in other processes is gathered, so every process must call this.
    """
    leaves: dict[str, jax.Array | np.ndarray] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if (name := stored_path(path)) in leaves:
            raise ConfigError(f"Two arrays would be saved as {name}. Rename a key that has a slash in it.")
        if leaf.size:
            array = jax.random.key_data(leaf) if _is_key(leaf) else leaf
            leaves[name] = process_allgather(array, tiled=True) if _has_remote_shards(array) else array
    return {name: np.array(array) for name, array in jax.device_get(leaves).items()}


def from_state_dict(types: Tree, arrays: Mapping[str, np.ndarray]) -> Tree:
    """A tree like `types`, filled from `arrays`. Raises LookupError if one is missing or has another shape."""

    def fill(path: KeyPath, like: jax.ShapeDtypeStruct) -> jax.Array | np.ndarray:
        if not like.size:
            return np.zeros(like.shape, like.dtype)
        stored = arrays[stored_path(path)]
        array = jax.random.wrap_key_data(jnp.asarray(stored)) if _is_key(like) else stored
        if array.shape != like.shape or array.dtype != like.dtype:
            raise LookupError(f"{stored_path(path)} is {array.dtype}{array.shape}, not {like.dtype}{like.shape}")
        return array

    return jax.tree.map_with_path(fill, types)


def zeros_for(types: object) -> StateDict:
    leaves = jax.tree.leaves_with_path(types)
    return {stored_path(path): np.zeros(like.shape, like.dtype) for path, like in leaves if not _is_key(like)}


def _has_remote_shards(array: object) -> bool:
    return isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated)


def _is_key(array: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
