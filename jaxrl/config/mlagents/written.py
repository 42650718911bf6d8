"""The `configuration.yaml` of a run: its trainer config, with the defaults and the flags filled in."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxrl.config.mlagents.schema import EngineSettings, Parameter
from jaxrl.config.schema import Config
from jaxrl.config.unity import EDITOR, UNITY

_OF_SAMPLERS = {
    "constant": {"value"},
    "uniform": {"min_value", "max_value"},
    "gaussian": {"mean", "st_dev"},
    "multirangeuniform": {"intervals"},
}


def as_followed(config: Config, behaviours: Iterable[str], folder: Path) -> dict[str, Any]:
    """Overrides of jaxrl's own keys are in `config.yaml` alone."""
    given, unity = config.mlagents, config.unity
    env = {"env_args": unity.args, "num_envs": config.env.num_envs, "num_areas": unity.num_areas, "seed": config.seed}
    env |= {"timeout_wait": int(unity.timeout), "max_lifetime_restarts": config.env.max_restarts}
    env |= {} if config.env.id.lower() == EDITOR else {"env_path": config.env.id.removeprefix(UNITY)}
    parameters = given.parameter_randomization | given.environment_parameters
    return {
        "behaviors": {name: _plain(given.trainer_of(name)) for name in [*given.behaviors, *behaviours]},
        "environment_parameters": {name: _parameter(parameter) for name, parameter in parameters.items()},
        "env_settings": env | ({"base_port": unity.base_port} if unity.base_port else {}),
        "engine_settings": unity.model_dump(include=set(EngineSettings.model_fields)),
        "checkpoint_settings": {"run_id": folder.name, "results_dir": str(folder.parent)},
    }


def _parameter(parameter: Parameter) -> dict[str, Any]:
    lessons: list[Any] = [
        {"name": f"Lesson{number}"} | _plain(lesson) for number, lesson in enumerate(parameter.curriculum)
    ]
    for sampler in (lesson["value"] for lesson in lessons):
        own = _OF_SAMPLERS[sampler["sampler_type"]]
        sampler["sampler_parameters"] = {
            key: value for key, value in sampler["sampler_parameters"].items() if key in own
        }
    return {"curriculum": lessons}


def _plain(section: Any) -> dict[str, Any]:
    return section.model_dump(mode="json", exclude_none=True)
