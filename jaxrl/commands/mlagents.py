"""`jaxrl train`, with the ways that `mlagents-learn` has of naming, resuming, replacing and only playing a run."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxrl.commands.evaluate import rounds
from jaxrl.commands.train import train
from jaxrl.config.load import load_config, to_data
from jaxrl.config.mlagents.schema import CheckpointSettings
from jaxrl.errors import ConfigError
from jaxrl.reporting.display import say
from jaxrl.reporting.table import evaluation_table
from jaxrl.runtime import cluster
from jaxrl.storage import run_folder


def launch(config: str | None, overrides: Mapping[str, Any], run_dir: Path | None, flags: Mapping[str, Any]) -> None:
    """`flags` are the `checkpoint_settings` that the command line gives, which win over a trainer config's."""
    mlagents = load_config(config, overrides).mlagents if config else None
    given = (mlagents.checkpoint_settings if mlagents else CheckpointSettings()).model_copy(update=flags)
    if flags.keys() & {"run_id", "results_dir"} and run_dir:
        raise ConfigError("Give either --run-dir, or --run-id and --results-dir.")
    if flags.keys() >= {"resume", "force"}:
        raise ConfigError("--resume goes on with a run, and --force starts it anew. Give only one.")
    if run_dir is None and (mlagents or flags.keys() & {"run_id", "results_dir"}):
        run_dir = given.folder(given.run_id)
    if given.initialize_from and "init_from" not in overrides:
        overrides = {**overrides, "init_from": str(given.folder(given.initialize_from))}
    resume = given.resume and "force" not in flags
    if given.inference:
        _only_play(run_dir if resume else overrides.get("init_from", run_dir), config, overrides)
        return
    with cluster.together():
        replaces = given.force and not resume and cluster.is_leader()
        if replaces and run_dir:
            _make_way(run_dir.expanduser(), config, overrides)
    train(config, run_dir=run_dir, resume=resume, **overrides)


def _make_way(run_dir: Path, config: str | None, overrides: Mapping[str, Any]) -> None:
    """Only for a config that is valid, and needs nothing from the folder."""
    for needed in (config, load_config(config, overrides).init_from):
        if needed and (path := Path(needed).expanduser()).exists() and path.resolve().is_relative_to(run_dir.resolve()):
            raise ConfigError(f"--force would move {needed}, which this run reads. Choose another folder for the run.")
    if moved := run_folder.set_aside(run_dir):
        say(f"The run that was in {run_dir} is now in {moved}.")


def _only_play(run_dir: Path | str | None, config: str | None, overrides: Mapping[str, Any]) -> None:
    """The network is the run's own, and the scene is the one that this command names."""
    if run_dir is None:
        raise ConfigError("--inference plays a trained run. Name it with --run-id or --run-dir.")
    if config:
        keys = to_data(load_config(config, overrides))
        overrides = {key: keys[key] for key in ("seed", "env", "unity")}
    say(f"Playing the policy in {run_dir}, without learning. Ctrl-C stops it.")
    with suppress(KeyboardInterrupt):
        for result in rounds(run_dir, overrides):
            say(evaluation_table(result))
