"""Validation against the schema, with each mistake worded in one line that says where it is."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError

from jaxrl.config.lessons import Lesson
from jaxrl.config.schema import CloningConfig, Config, GailConfig, GroupConfig, IntrinsicConfig
from jaxrl.config.values import Section
from jaxrl.config.yaml_text import KeyPath
from jaxrl.errors import ConfigError, suggest

_MOST_SHOWN = 5
# What other trainers call our keys, where the spelling is too far off to be guessed from.
_OTHER_TRAINERS = {
    "lr": "ppo.learning_rate",
    "n_steps": "ppo.rollout_length",
    "num_steps": "ppo.rollout_length",
    "vf_coef": "ppo.value_coef",
}
# Keys of `ppo` that earlier releases had. A stored config drops them, and any other is refused.
REMOVED = ("usage_floor", "floor_steps", "robust_moments", "bound_actions")


def validate(data: Mapping[str, Any], origins: Mapping[KeyPath, str]) -> Config:
    """`origins` says where keys were written, such as `my.yaml, line 3`."""
    prefix: KeyPath = ()
    try:
        config = Config.model_validate(data)
        for name, group in config.groups.items():
            prefix = ("groups", name)
            config.for_group(name)
            for key in group.ppo.keys() & {"rollout_length", "stagger", "overlap"}:
                origin = where((*prefix, "ppo", key), origins)
                raise ConfigError(f"{origin}all groups share one rollout, so set ppo.{key} at the top.")
    except ValidationError as error:
        raise as_config_error(error, prefix, origins, _suggest_key) from None
    config._lines = dict(origins)
    return config


def as_config_error(
    error: ValidationError, prefix: KeyPath, origins: Mapping[KeyPath, str], suggest_key: Callable[[KeyPath], str]
) -> ConfigError:
    return ConfigError(
        "\n".join(_describe(mistake, prefix, origins, suggest_key) for mistake in error.errors()[:_MOST_SHOWN])
    )


def error_at(config: Config, path: KeyPath, message: str) -> ConfigError:
    """An error about a key whose mistake only shows later, such as a group that the world does not have."""
    return ConfigError(where(path, config._lines) + message)


def where(path: KeyPath, origins: Mapping[KeyPath, str]) -> str:
    origin = origins.get(path) or origins.get((".".join(path),))
    if path[:2] == ("env", "params"):  # inside a list, only the name has a line
        origin = origin or origins.get(path[:3])
    if path[:1] in (("environment_parameters",), ("parameter_randomization",)):  # short forms have fewer levels
        origin = origin or origins.get(path[:2])
    return f"{origin}: " if origin else ""


def _describe(
    mistake: Mapping[str, Any], prefix: KeyPath, origins: Mapping[KeyPath, str], suggest_key: Callable[[KeyPath], str]
) -> str:
    local = tuple(str(part) for part in mistake["loc"])
    path = prefix + local
    key, value = ".".join(path), repr(mistake["input"])[:60]
    match mistake["type"]:
        case "extra_forbidden" | "invalid_key":
            problem = f"unknown key '{key}'. {suggest_key(local)}"
        case "missing":
            problem = f"{key} is missing."
        case "literal_error":
            custom = ["FILE.py:Module"] if key.endswith("network.memory") else []
            options = re.findall(r"'(\w+)'", mistake["ctx"]["expected"]) + custom
            problem = f"{key} cannot be {value}. {suggest(mistake['input'], options)}"
        case "model_type" | "dict_type":
            problem = f"{key} is a section of keys, but it is set to {value}."
        case _:
            rule = re.sub(r"^(Input |Value error, )", "", mistake["msg"]).split(",")[0]
            problem = f"{key} {rule}, but it is {value}."
    return where(path, origins) + problem


def _suggest_key(path: KeyPath) -> str:
    """The nearest key in the same section, unless exactly this key belongs in another."""
    if path[:2] == ("env", "params"):
        return suggest(path[-1], Lesson.model_fields)
    if path[0] == "signals" and len(path) > 2:
        kinds: dict[str, type[Section]] = {"gail": GailConfig, "cloning": CloningConfig}
        return suggest(path[-1], kinds.get(path[1], IntrinsicConfig).model_fields)
    if path[-1] in REMOVED:
        return "It has been removed: delete it, and see CHANGELOG.md."
    if path[-1] in _OTHER_TRAINERS:
        return f"Did you mean '{_OTHER_TRAINERS[path[-1]]}'?"
    sections = {name: type(value) for name, value in Config() if isinstance(value, Section)}
    for name, section in sections.items():
        if path[-1] in section.model_fields:
            return f"Did you mean '{name}.{path[-1]}'?"
    if path[-1] in Config.model_fields:
        return f"'{path[-1]}' belongs at the top level."
    home = Config if len(path) == 1 else sections.get(path[0], GroupConfig)
    return suggest(path[-1], home.model_fields)
