"""A stored policy: the description that rebuilds its `Model`, and its weights, in a checkpoint or an exported file."""

import json
import os
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import safetensors.numpy
from gymnasium import spaces
from pydantic import JsonValue, ValidationError
from safetensors import SafetensorError, safe_open

from jaxrl.config.references import relocate, without_folder
from jaxrl.config.schema import NOT_IN_WEIGHTS, NetworkConfig
from jaxrl.errors import ConfigError
from jaxrl.policy.inputs import ATTENTION
from jaxrl.policy.model import MaskSettings, Model, Weights
from jaxrl.policy.network import CRITIC_PARTS
from jaxrl.slots.spaces import Goal, PaddedEntities, parts_of, space_from_json, space_to_json
from jaxrl.slots.spec import GroupSpec, Spaces
from jaxrl.storage import migrate
from jaxrl.storage.checkpoints import Checkpoint, check_version, open_checkpoint, validate_meta
from jaxrl.storage.state_dict import StateDict, from_state_dict, to_state_dict, zeros_for

LATEST, BEST = "policy", "best"  # the checkpoint's items
_MAX_WEIGHT, _MAX_LOG_STD = 100, 20
EXPORT_VERSION = 1
METADATA_KEY = "jaxrl"
_LISTS = (spaces.Sequence, PaddedEntities)
_CRITIC_PREFIXES = ("params/critic/", "value_moments/")


class Description(TypedDict):
    """What is needed to rebuild a group's `Model`, as JSON."""

    observation_space: dict[str, JsonValue]
    action_space: dict[str, JsonValue]
    world_state_size: int
    teammate_widths: dict[str, int]
    network: dict[str, Any]


class ExportDescription(Description):
    format_version: int
    group: str
    memory_size: int
    on_empty_mask: NotRequired[str]
    mask: NotRequired[str | None]


def read_policies(run_dir: str | os.PathLike[str], best: bool) -> tuple[Checkpoint, StateDict]:
    """Open a checkpoint, or a run's newest, and read its weights at once, before a live run can prune it."""
    while True:
        checkpoint = validate_meta(open_checkpoint(Path(run_dir).expanduser()))
        try:
            arrays = checkpoint.read(BEST if best else LATEST)
            break
        except ConfigError:
            if checkpoint.path.exists():  # otherwise it was pruned while being read
                raise
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ConfigError(
            f"The policy in {checkpoint.path} has diverged: its weights are not finite. Name an earlier checkpoint, "
            "or take the best policy."
        )
    return checkpoint, arrays


def is_sound(arrays: StateDict) -> bool:
    """Whether training can go on from these weights. Diverging weights become huge long before they overflow."""
    for name, array in arrays.items():
        is_actor = "/params/" in name and "/critic" not in name  # a critic's weights may grow with the returns
        bound = _MAX_LOG_STD if name.endswith("/log_std") else _MAX_WEIGHT if is_actor else np.inf
        if not (np.abs(array) < bound).all():
            return False
    return True


def describe(model: Model) -> Description:
    return {
        "observation_space": space_to_json(model.group.observation_space),
        "action_space": space_to_json(model.group.action_space),
        "world_state_size": model.group.world_state_size,
        "teammate_widths": {name: width for name, (_, width) in model.teammates.items()},
        "network": model.config.model_dump(),
    }


def stored_network(description: Mapping[str, Any]) -> NetworkConfig:
    """Keys that were added after the policy was saved get the values that keep it acting the same."""
    try:
        return NetworkConfig.model_validate(migrate.network(description["network"]))
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"][:1]))
        raise ConfigError(f"This policy's network.{key} comes from a newer jaxrl. Upgrade jaxrl.") from None


def rebuild(name: str, description: Description, folders: Sequence[Path], masks: MaskSettings | None = None) -> Model:
    """The user's files that have moved are looked for in `folders`."""
    group = GroupSpec(name, 1, *_spaces(description), description["world_state_size"])
    network = stored_network(description).with_references(lambda reference: relocate(reference, folders))
    teammates = {other: (1, width) for other, width in description["teammate_widths"].items()}
    return Model(group, network.model_copy(update={"precision": "float32"}), teammates, masks or MaskSettings())


def weights_from(arrays: StateDict, models: Mapping[str, Model]) -> dict[str, Weights]:
    return from_state_dict({name: model.weight_types() for name, model in models.items()}, arrays)


def stored_spaces(checkpoint: Checkpoint) -> dict[str, Spaces]:
    return {name: _spaces(description) for name, description in checkpoint.meta["groups"].items()}


def check_fits(checkpoint: Checkpoint, models: Mapping[str, Model], unused: Collection[str] = ()) -> None:
    """Refuse `models` that the stored weights were not trained for, naming each difference."""
    stored = {name: description for name, description in checkpoint.meta["groups"].items() if name not in unused}
    differences = []
    if stored.keys() != models.keys():
        differences.append(f"groups: saved {list(stored)}, now {list(models)}")
    for name in stored.keys() & models.keys():
        where = f"group '{name}', " if len(models) > 1 else ""
        differences += [where + difference for difference in _differences(stored[name], describe(models[name]))]
    refuse_differences(f"The run in {checkpoint.run_dir}", differences)


def actor_differences(description: Description, model: Model) -> list[str]:
    return _differences(_actor_description(description), _actor_description(describe(model)))


def has_same_critic(description: Description, model: Model) -> bool:
    return not _differences(description, describe(model))


def _actor_description(description: Description) -> Description:
    """Without what only the critic depends on."""
    network = description["network"]
    encoders = {part: name for part, name in network.get("encoders", {}).items() if part.partition(".")[0] == "obs"}
    network = network | {"critic": "shared", "encoders": encoders}
    return {**description, "world_state_size": 0, "teammate_widths": {}, "network": network}


def match_groups(checkpoint: Checkpoint, groups: Mapping[str, GroupSpec]) -> dict[str, str]:
    """Map each of `groups` to the stored group that can play it, if there is one.

    Groups are matched by name. If no name matches, a run's only group plays all groups that have its spaces.
    """
    stored, found = stored_spaces(checkpoint), {}
    for name, group in groups.items():
        source = name if stored.keys() & groups.keys() or len(stored) > 1 else next(iter(stored))
        now = (group.observation_space, group.action_space)
        if stored.get(source) == now:
            found[name] = source
        elif name in stored:
            difference = f"group '{name}', spaces: saved {stored[name]}, now {now}"
            refuse_differences(f"The run in {checkpoint.run_dir}", [difference])
    if not found:
        raise ConfigError(
            f"The run in {checkpoint.run_dir} has no policy for this world: none of its groups ({', '.join(stored)}) "
            f"has the name and spaces of one here ({', '.join(groups)})."
        )
    return found


def _differences(description: Description, other: Description) -> list[str]:
    saved, now = _comparable(description), _comparable(other)
    return [f"{key}: saved {saved[key]}, now {now[key]}" for key in now if saved[key] != now[key]]


def refuse_differences(source: str, differences: list[str]) -> None:
    if differences:
        raise ConfigError("\n  ".join([f"{source} has another network or other spaces:", *sorted(differences)]))


def _spaces(description: Description) -> Spaces:
    return space_from_json(description["observation_space"]), space_from_json(description["action_space"])


def _comparable(description: Description) -> dict[str, object]:
    network = stored_network(description).with_references(without_folder)
    parts = parts_of(_spaces(description)[0], "obs").values()
    has_goal = any(isinstance(part, Goal) for part in parts)
    has_list = ATTENTION in network.encoders.values() or any(isinstance(part, _LISTS) for part in parts)
    network = network.model_copy(
        update={"goals": network.goals and has_goal, "pointers": network.pointers if has_list else None}
    )
    return {
        **dict(zip(("observation_space", "action_space"), _spaces(description), strict=True)),
        "world_state size": description["world_state_size"],
        "team-mates' observation sizes": description["teammate_widths"],
        **{f"network.{key}": value for key, value in network if key not in NOT_IN_WEIGHTS},
    }


def metadata(model: Model) -> str:
    """The JSON metadata of every export. An export holds only the actor, whichever critic trained it."""
    description, memory_size = _actor_description(describe(model)), model.memory_sizes[0]
    header = {"format_version": EXPORT_VERSION, "group": model.group.name, "memory_size": memory_size}
    return json.dumps({**header, **description, **model.masks._asdict()})


def without_critic(model: Model, weights: Weights) -> Weights:
    params = {name: part for name, part in weights.params.items() if name not in CRITIC_PARTS}
    moments = {name: part for name, part in weights.obs_moments.items() if name in model.group.actor_inputs}
    return weights.replace(params=params, obs_moments=moments, value_moments=None)


def to_safetensors(model: Model, weights: Weights) -> bytes:
    """A safetensors file: the actor's named arrays, and its description as JSON in the metadata."""
    actor = without_critic(model, weights)
    arrays, text = {name: array.copy(order="C") for name, array in to_state_dict(actor).items()}, metadata(model)
    return safetensors.numpy.save(arrays, {METADATA_KEY: text, "crc32": _checksum(text, arrays)})


def read_safetensors(path: Path) -> tuple[ExportDescription, StateDict]:
    """The description and the arrays."""
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys() if METADATA_KEY in header}  # noqa: SIM118
        description = json.loads(header.get(METADATA_KEY, "{}"))
        version = description.get("format_version")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise ConfigError(f"{path} is damaged, cut off, or not a safetensors file ({error}).") from None
    if METADATA_KEY not in header:
        raise ConfigError(f"{path} was not written by jaxrl export, or is damaged.")
    check_version(path, version, EXPORT_VERSION)
    if header.get("crc32") != _checksum(header[METADATA_KEY], arrays):
        raise ConfigError(f"{path} is damaged: its checksum does not match. Export it again.")
    return description, arrays


def actor_weights(model: Model, arrays: StateDict) -> Weights:
    """An export's weights, completed with a critic of zeros that nothing reads."""
    types = model.weight_types()
    critic = {name: array for name, array in zeros_for(types).items() if name.startswith(_CRITIC_PREFIXES)}
    return from_state_dict(types, critic | arrays)


def _checksum(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    checksum = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes(), checksum)
    return str(checksum)
