"""Recognising a trainer config, and refusing by name what it asks for and jaxrl does not have."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from jaxrl.config.mlagents import schema
from jaxrl.config.mlagents.schema import MLAgentsConfig
from jaxrl.config.schema import Config
from jaxrl.config.validate import explained, where
from jaxrl.config.values import merged
from jaxrl.config.yaml_text import KeyPath
from jaxrl.errors import ConfigError, suggest

Origins = Mapping[KeyPath, str]
_FLAT_KEYS = {"trainer", "batch_size", "buffer_size", "max_steps", "hidden_units", "use_recurrent"}
_WITHOUT = "Remove it to train without."
_UNSUPPORTED = {
    ("reward_signals", "curiosity"): f"curiosity is not supported. {_WITHOUT}",
    ("reward_signals", "gail"): f"GAIL is not supported. {_WITHOUT}",
    ("reward_signals", "rnd"): f"RND is not supported. {_WITHOUT}",
    ("behavioral_cloning",): f"behavioural cloning is not supported. {_WITHOUT}",
    ("init_path",): "PyTorch checkpoints are not supported. --initialize-from takes a run of jaxrl.",
}
_HOMES: dict[str, type[BaseModel]] = {
    "under a behaviour": schema.Behavior,
    "under hyperparameters": schema.Hyperparameters,
    "under network_settings": schema.Network,
    "under network_settings.memory": schema.Memory,
    "under reward_signals": schema.RewardSignals,
    "under reward_signals.extrinsic": schema.Extrinsic,
    "under self_play": schema.SelfPlay,
    "under env_settings": schema.EnvSettings,
    "under engine_settings": schema.EngineSettings,
    "under checkpoint_settings": schema.CheckpointSettings,
    "under a lesson": schema.Lesson,
    "under completion_criteria": schema.Criteria,
    "under a sampler": schema.Sampler,
    "under sampler_parameters": schema.SamplerParameters,
    "at the top level": MLAgentsConfig,
}


def read_mlagents(data: Mapping[str, Any], origins: Origins) -> MLAgentsConfig | None:
    """None if `data` is a config of jaxrl's own."""
    if not data.keys() & MLAgentsConfig.model_fields.keys() - {"debug"}:
        _refuse_flat_format(data, origins)
        return None
    defaults, behaviours = data.get("default_settings"), data.get("behaviors")
    trainers: dict[KeyPath, Any] = {("default_settings",): defaults}
    if isinstance(behaviours, Mapping):
        trainers |= {("behaviors", str(name)): behaviour for name, behaviour in behaviours.items()}
    if refusals := [line for path, behaviour in trainers.items() for line in _refusals(behaviour, path, origins)]:
        raise ConfigError("\n".join(refusals))
    try:
        read = MLAgentsConfig.model_validate(data)  # first as it is written, so that each mistake has its own line
        if defaults and behaviours:
            filled = {name: merged(defaults, behaviour or {}) for name, behaviour in behaviours.items()}
            read = MLAgentsConfig.model_validate({**data, "behaviors": filled})
    except ValidationError as error:
        raise explained(error, (), origins, _suggest_key) from None
    return read


def _refuse_flat_format(data: Mapping[str, Any], origins: Origins) -> None:
    for name, section in data.items():
        if isinstance(section, Mapping) and name not in Config.model_fields and section.keys() & _FLAT_KEYS:
            raise ConfigError(
                f"{where((str(name),), origins)}this is the old flat format of ML-Agents, from before `behaviors:`. "
                "Convert it with: python -m mlagents.trainers.upgrade_config OLD.yaml NEW.yaml"
            )


def _refusals(trainer: Any, path: KeyPath, origins: Origins) -> Iterator[str]:
    found = {keys: reason for keys, reason in _UNSUPPORTED.items() if _is_given(trainer, keys)}
    if _is_given(trainer, ("trainer_type",)) and str(trainer["trainer_type"]).lower() == "sac":
        found = {("trainer_type",): "SAC is not supported. jaxrl trains ppo and poca."} | found
    for keys, reason in found.items():
        yield f"{where((*path, *keys), origins)}{'.'.join((*path, *keys))}: {reason}"


def _is_given(data: Any, keys: KeyPath) -> bool:
    """A reward signal's bare key asks for it with its defaults."""
    for key in keys:
        if not isinstance(data, Mapping) or key not in data:
            return False
        data = data[key]
    return data is not None or keys[0] == "reward_signals"


def _suggest_key(path: KeyPath) -> str:
    for home, section in _HOMES.items():
        if path[-1] in section.model_fields:
            return f"It belongs {home}."
    advice = suggest(path[-1], [key for section in _HOMES.values() for key in section.model_fields])
    return advice if advice.endswith("?") else "Keys of jaxrl's own go on the command line, as key=value."
