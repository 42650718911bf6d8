"""All that is known about older checkpoint formats. Each function returns what the current format would hold.

Format 1 has an Orbax folder for each item, with flat, percent-encoded names, which the current reader opens as it is.
Format 2 has all items in one safetensors file.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from pydantic import JsonValue

from jaxrl.config.schema import Config, NetworkConfig
from jaxrl.config.values import flatten
from jaxrl.storage import orbax_arrays
from jaxrl.storage.state_dict import StateDict, zeros_for

# These keys are newer than some stored runs, and decide how a policy acts. The values are how those policies acted.
_EARLIER_VALUES: dict[str, dict[str, JsonValue]] = {
    "network": {"channels": "square", "least_spread": 1e-4, "goals": False, "layer_norm": False, "pointers": {}},
    "unity": {"float_images": "declared"},
}
_NEWER_IN_EPISODES = re.compile(r"/(previous_ticks|exponent)$|/(tally/lost|carry/clocks)/")


def config(data: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
    """Complete the data of a run's own `config.yaml`, which lists every key of its time.

    Keys that only affect learning are left to today's defaults. A malformed section is left for validation to refuse.
    """
    migrated = dict(data)
    for name, old_values in _EARLIER_VALUES.items():
        section = data.get(name) or {}
        if isinstance(section, dict):
            migrated[name] = old_values | section
    return migrated


def network(data: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
    """Complete the `network` in a stored policy's description."""
    return {**_EARLIER_VALUES["network"], **data}


def meta(data: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
    migrated, best = dict(data), data.get("best")
    # Without a `total_count`, each score in the best policy's average was counted once, and decayed by 0.9.
    if isinstance(best, dict) and isinstance(seen := best.get("scores_seen"), int) and seen >= 0:
        migrated["best"] = {"total_count": 1 - 0.9 ** min(seen, 1000), **best}
    return migrated


def read_item(checkpoint: Path, meta: Mapping[str, JsonValue], item: str) -> StateDict:
    """Format 2 names an array `ITEM/NAME`, or holds its bytes under `TYPE:ITEM/NAME` if its type is not NumPy's own."""
    if meta.get("format_version") != 2:
        return orbax_arrays.read(checkpoint / item)
    arrays = {}
    for key, array in safetensors.numpy.load((checkpoint / "arrays.safetensors").read_bytes()).items():
        head, _, name = key.partition("/")
        dtype, _, stored_item = head.rpartition(":")
        if stored_item == item:
            arrays[name] = array.view(jnp.dtype(dtype))[..., 0] if dtype else array
    return arrays


def episodes(arrays: StateDict, types: object) -> StateDict:
    """Complete the episodes in progress, a tree like `types`. What older formats lack can safely start from zero."""
    completed = {name: zeros for name, zeros in zeros_for(types).items() if _NEWER_IN_EPISODES.search(name)}
    for name, rounds in arrays.items():
        if name.endswith("/rounds"):  # the team's exponent. The agent's own rewards were not discounted in a wait
            completed[name.removesuffix("rounds") + "exponent"] = np.stack([0 * rounds, rounds], axis=-1)
    return completed | arrays


def trainer_config(config: Config, earlier: NetworkConfig) -> Config:
    """For a config that goes on from the network `earlier`. In format 1, ML-Agents' keys for these had no effect."""
    if not config.mlagents or "cnn" in earlier.model_fields_set:
        return config
    network = {"cnn": "small", "goals": False}
    groups = {
        name: group.model_copy(update={"network": group.network | network}) for name, group in config.groups.items()
    }
    return config.with_keys(flatten({"network": network}) | {"groups": groups})
