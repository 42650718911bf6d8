"""A stored policy: the description that rebuilds its `Model`, and its weights."""

from collections.abc import Collection, Mapping
from typing import Any

from jaxrl.config.schema import NetworkConfig
from jaxrl.envs.naming import Spaces
from jaxrl.errors import ConfigError
from jaxrl.policy.model import Model, Weights
from jaxrl.slots.spaces import space_from_json, space_to_json
from jaxrl.slots.spec import GroupSpec
from jaxrl.storage.checkpoints import Checkpoint
from jaxrl.storage.named import from_named

LATEST, BEST = "policy", "best"  # the checkpoint's items


def describe(model: Model) -> dict[str, Any]:
    return {
        "observation_space": space_to_json(model.group.observation_space),
        "action_space": space_to_json(model.group.action_space),
        "world_state_size": model.group.world_state_size,
        "network": model.config.model_dump(),
    }


def rebuild(name: str, description: Mapping[str, Any]) -> Model:
    group = GroupSpec(name, 1, *_spaces(description), description["world_state_size"])
    return Model(group, NetworkConfig(**description["network"]))


def read_weights(checkpoint: Checkpoint, models: Mapping[str, Model], item: str) -> dict[str, Weights]:
    return from_named({name: model.weight_types() for name, model in models.items()}, checkpoint.read(item))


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
        saved, now = _comparable(stored[name]), _comparable(describe(models[name]))
        differences += [f"{where}{key}: saved {saved[key]}, now {now[key]}" for key in now if saved[key] != now[key]]
    if differences:
        lines = "".join(f"\n  {difference}" for difference in sorted(differences))
        raise ConfigError(f"The run in {checkpoint.path.parents[1]} has another network or other spaces:{lines}")


def _spaces(description: Mapping[str, Any]) -> Spaces:
    return space_from_json(description["observation_space"]), space_from_json(description["action_space"])


def _comparable(description: Mapping[str, Any]) -> dict[str, Any]:
    network = NetworkConfig(**description["network"])  # keys added since it was saved take their defaults
    return {
        **dict(zip(("observation_space", "action_space"), _spaces(description), strict=True)),
        "world_state size": description["world_state_size"],
        **{f"network.{key}": value for key, value in network},
    }
