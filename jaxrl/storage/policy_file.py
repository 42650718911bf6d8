"""One policy as a safetensors file: the actor's named arrays, and its description as JSON in the metadata."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.errors import ConfigError
from jaxrl.policy.model import Model, Weights
from jaxrl.policy.network import CRITIC_PARTS
from jaxrl.storage.checkpoints import check_version
from jaxrl.storage.policies import describe, of_the_actor
from jaxrl.storage.state_dict import StateDict, from_state_dict, to_state_dict, zeros_for

FORMAT_VERSION = 1
METADATA_KEY = "jaxrl"
_CRITIC = ("params/critic/", "value_moments/")


def metadata(model: Model) -> str:
    """What every export says about itself. The actor is all that it holds, whichever critic trained it."""
    description, memory_size = of_the_actor(describe(model)), model.memory_sizes[0]
    return json.dumps(
        {"format_version": FORMAT_VERSION, "group": model.group.name, "memory_size": memory_size, **description}
    )


def without_critic(model: Model, weights: Weights) -> Weights:
    params = {name: part for name, part in weights.params.items() if name not in CRITIC_PARTS}
    moments = {name: part for name, part in weights.obs_moments.items() if name in model.group.actor_inputs}
    return weights.replace(params=params, obs_moments=moments, value_moments=None)


def to_bytes(model: Model, weights: Weights) -> bytes:
    from safetensors.numpy import save

    actor = without_critic(model, weights)
    arrays, text = {name: array.copy(order="C") for name, array in to_state_dict(actor).items()}, metadata(model)
    return save(arrays, {METADATA_KEY: text, "crc32": _checksum(text, arrays)})


def read_file(path: Path) -> tuple[dict[str, Any], StateDict]:
    """The description and the arrays."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            notes = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys() if METADATA_KEY in notes}  # noqa: SIM118
        description = json.loads(notes.get(METADATA_KEY, "{}"))
        version = description.get("format_version")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise ConfigError(f"{path} is damaged, cut off, or not a safetensors file ({error}).") from None
    if METADATA_KEY not in notes:
        raise ConfigError(f"{path} was not written by jaxrl export, or is damaged.")
    check_version(path, version, FORMAT_VERSION)
    if notes.get("crc32") != _checksum(notes[METADATA_KEY], arrays):
        raise ConfigError(f"{path} is damaged: its checksum does not match. Export it again.")
    return description, arrays


def actor_weights(model: Model, arrays: StateDict) -> Weights:
    """With a critic of zeros, which nothing reads."""
    types = model.weight_types()
    zeros = zeros_for(types)
    return from_state_dict(types, {name: array for name, array in zeros.items() if name.startswith(_CRITIC)} | arrays)


def _checksum(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    checksum = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes(), checksum)
    return str(checksum)
