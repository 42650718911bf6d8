"""The flags of `mlagents-learn`, as config keys."""

from collections.abc import Mapping
from typing import Any

from jaxrl.config.mlagents.translate import NO_LIMIT
from jaxrl.config.unity import UNITY

Options = Mapping[str, Any]
_SAME_NAME = (
    "no_graphics time_scale base_port num_areas width height quality_level target_frame_rate capture_frame_rate"
)
_OF_UNITY = {name: f"unity.{name}" for name in _SAME_NAME.split()}
_OF_UNITY |= {"env": "env.id", "env_args": "unity.args", "timeout_wait": "unity.timeout"}
_KEYS = _OF_UNITY | {"seed": "seed", "num_envs": "env.num_envs", "max_lifetime_restarts": "env.max_restarts"}
_IDLE = "no_graphics_monitor restarts_rate_limit_n restarts_rate_limit_period_s debug train torch tensorflow"


def given_options(options: Options) -> dict[str, Any]:
    """`--load` is an old name of `--resume`, and a seed of -1 is none."""
    options = {
        **options,
        "resume": options["resume"] or options["load"],
        "seed": options["seed"] != -1 and options["seed"],
    }
    return {name: value for name, value in options.items() if value is not False and value not in (None, (), [])}


def keys_of(options: Options) -> dict[str, Any]:
    keys = {key: options[name] for name, key in _KEYS.items() if name in options}
    if "env" in options:
        keys["env.id"] = UNITY + options["env"]
    if "env_args" in options:
        keys["unity.args"] = list(options["env_args"])
    if options.get("max_lifetime_restarts", 0) < 0:
        keys["env.max_restarts"] = NO_LIMIT
    return keys | ({"platform": "cpu"} if options.get("torch_device") == "cpu" else {})


def without_effect(options: Options) -> list[str]:
    idle = _IDLE.split() + ["deterministic"] * ("inference" not in options)
    idle += ["torch_device"] * (options.get("torch_device") != "cpu")
    return [f"--{name.replace('_', '-')}" for name in idle if name in options]


def means_unity(options: Options, overrides: Mapping[str, Any]) -> bool:
    """For a command with no config: it names a build, or reads as one of `mlagents-learn` and names no other world."""
    if "env" in options:
        return True
    if overrides.keys() & {"env", "env.id"}:
        return False
    return bool(options.keys() & _OF_UNITY.keys()) or ("run_id" in options and not overrides)
