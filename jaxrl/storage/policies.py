"""A stored policy: the description that rebuilds its `Model`, and its weights."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl.config.references import relocate, without_folder
from jaxrl.config.schema import NetworkConfig
from jaxrl.envs.naming import Spaces
from jaxrl.errors import ConfigError
from jaxrl.policy.model import Model, Weights
from jaxrl.slots.spaces import space_from_json, space_to_json
from jaxrl.slots.spec import GroupSpec
from jaxrl.storage.checkpoints import Checkpoint, open_latest
from jaxrl.storage.named import Arrays, from_named

LATEST, BEST = "policy", "best"  # the checkpoint's items


def read_policies(run_dir: str | os.PathLike[str], best: bool) -> tuple[Checkpoint, Arrays]:
    """The newest whole checkpoint with its weights, read at once: a run that is still going will prune it."""
    while True:
        checkpoint = open_latest(Path(run_dir).expanduser())
        try:
            return checkpoint, checkpoint.read(BEST if best else LATEST)
        except (OSError, ValueError):
            if checkpoint.path.exists():
                raise


def describe(model: Model) -> dict[str, Any]:
    return {
        "observation_space": space_to_json(model.group.observation_space),
        "action_space": space_to_json(model.group.action_space),
        "world_state_size": model.group.world_state_size,
        "network": model.config.model_dump(),
    }


def rebuild(name: str, description: Mapping[str, Any], folders: Sequence[Path]) -> Model:
    """Encoder files that have moved are looked for in `folders`."""
    group = GroupSpec(name, 1, *_spaces(description), description["world_state_size"])
    network = NetworkConfig(**description["network"])
    encoders = {part: relocate(encoder, folders) for part, encoder in network.encoders.items()}
    return Model(group, network.model_copy(update={"encoders": encoders}))


def weights_from(arrays: Arrays, models: Mapping[str, Model]) -> dict[str, Weights]:
    return from_named({name: model.weight_types() for name, model in models.items()}, arrays)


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
        raise ConfigError(f"The run in {checkpoint.run_dir} has another network or other spaces:{lines}")


def _spaces(description: Mapping[str, Any]) -> Spaces:
    return space_from_json(description["observation_space"]), space_from_json(description["action_space"])


def _comparable(description: Mapping[str, Any]) -> dict[str, Any]:
    network = NetworkConfig(**description["network"])  # keys added since it was saved take their defaults
    return {
        **dict(zip(("observation_space", "action_space"), _spaces(description), strict=True)),
        "world_state size": description["world_state_size"],
        **{f"network.{key}": value for key, value in network},
        "network.encoders": {part: without_folder(encoder) for part, encoder in network.encoders.items()},
    }
