"""What a Unity run leaves in its folder, as `mlagents-learn` does: its models, and the trainer config."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import jax

from jaxrl.config import yaml_text
from jaxrl.config.mlagents.schema import EngineSettings, MLAgentsConfig, Parameter
from jaxrl.config.schema import Config
from jaxrl.config.unity import EDITOR, UNITY
from jaxrl.config.values import Section
from jaxrl.errors import ConfigError, Interrupted, JaxrlError, PlayStopped, warn
from jaxrl.exports.export import export, unity_model, write_checked
from jaxrl.metrics.display import say
from jaxrl.rollout.summary import Metrics
from jaxrl.runtime import cluster
from jaxrl.slots.spec import SOLE_GROUP
from jaxrl.storage.checkpoints import list_checkpoints, open_latest
from jaxrl.storage.files import write_atomically
from jaxrl.storage.policies import describe, rebuild
from jaxrl.storage.run_config import stored_config
from jaxrl.training.hooks.base import Hook
from jaxrl.training.run import ActiveRun


@contextmanager
def writing_models(config: Config, folder: Path) -> Iterator[None]:
    """`BEHAVIOUR.onnx` for each behaviour. A run that fails before it has learnt anything new leaves them alone."""
    is_unity, before = config.is_unity, list_checkpoints(folder)
    if is_unity and cluster.process_count() > 1:
        raise ConfigError("A Unity run has one process. For more scenes, raise env.num_envs.")
    try:
        yield
    except (Exception, Interrupted) as stop:
        if isinstance(stop, PlayStopped):
            say(str(stop) if list_checkpoints(folder) else f"{stop} There had been no update yet, so nothing is saved.")
        if is_unity and list_checkpoints(folder) != before:
            with nullcontext() if isinstance(stop, PlayStopped) else _only_warning():  # a failure keeps its own error
                _write_models(folder)
            if not isinstance(stop, Interrupted):
                say(f"What was learnt is saved in {folder}, and --resume goes on from there.")
        if not isinstance(stop, PlayStopped):
            raise
    else:
        if is_unity:
            _write_models(folder)


def unity_hooks(run: ActiveRun) -> list[Hook]:
    """Also writes `configuration.yaml`."""
    config = run.config
    if config.mlagents and config.is_unity:
        text = yaml_text.dump(_trainer_config(config, config.mlagents, run.trainer.setup.learning, run.dir))
        write_atomically(run.dir / "configuration.yaml", text.encode())
    return [_NumberedModels()] if config.unity.model_every and config.is_unity else []


class _NumberedModels(Hook):
    def on_update(self, run: ActiveRun, metrics: Metrics) -> None:
        setup, totals = run.trainer.setup, run.progress.totals
        every = setup.config.unity.model_every or 1
        build = partial(unity_model, package_version=setup.config.unity.package_version)
        for name, weights in run.state.weights.items():
            if _decisions(totals, name) // every > _decisions(run.totals_before, name) // every:
                path, model = _numbered(run.dir, name, totals), setup.models[name]
                as_stored = rebuild(name, describe(model), [], model.masks)
                with _only_warning():
                    write_checked(path, build, as_stored, jax.device_get(weights))
                    _prune(path, setup.config.checkpoint.keep)


def _write_models(folder: Path) -> None:
    """One behaviour's failure does not keep the others' models from being written."""
    config, meta, failures = stored_config(folder), open_latest(folder).meta, []
    for name in meta["groups"]:
        path = folder / f"{_file_name(name)}.onnx"
        try:
            export(folder, path, format="unity", group=name, trust_code=True)
        except JaxrlError as error:
            failures.append(f"{path} {'is still an older model' if path.is_file() else 'was not written'}: {error}")
            continue
        if config.unity.model_every:
            write_atomically(copy := _numbered(folder, name, meta["progress"]["totals"]), path.read_bytes())
            _prune(copy, config.checkpoint.keep)
    if failures:
        raise JaxrlError("\n  ".join([f"The run is saved in {folder}, but its export for Unity failed.", *failures]))


def _file_name(behaviour: str) -> str:
    return re.sub(r'[\\/:*?"<>|\0]|^\.*$', "_", behaviour)


def _decisions(totals: Metrics, behaviour: str) -> int:
    return totals.get(f"{behaviour}/decisions", totals.get("decisions", 0) * (behaviour == SOLE_GROUP))


def _numbered(folder: Path, behaviour: str, totals: Metrics) -> Path:
    name = _file_name(behaviour)
    return folder / name / f"{name}-{_decisions(totals, behaviour)}.onnx"


def _prune(newest: Path, keep: int) -> None:
    numbers = {path: path.stem.removeprefix(f"{newest.parent.name}-") for path in newest.parent.glob("*.onnx")}
    models = sorted((path for path in numbers if numbers[path].isdecimal()), key=lambda path: int(numbers[path]))
    for path in models[:-keep]:
        if path != newest:
            path.unlink()


@contextmanager
def _only_warning() -> Iterator[None]:
    try:
        yield
    except JaxrlError as error:
        warn(str(error))


def _trainer_config(config: Config, given: MLAgentsConfig, behaviours: Iterable[str], folder: Path) -> dict[str, Any]:
    """The ML-Agents config that the run follows. Overrides of jaxrl's own keys are only in `config.yaml`."""
    unity = config.unity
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
    lessons = [
        {"name": f"Lesson{number}", **_plain(lesson), "value": lesson.value.model_dump(mode="json", exclude_unset=True)}
        for number, lesson in enumerate(parameter.curriculum)
    ]
    return {"curriculum": lessons}


def _plain(section: Section) -> dict[str, Any]:
    return section.model_dump(mode="json", exclude_none=True)
