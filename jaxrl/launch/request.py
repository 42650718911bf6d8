"""What the user has asked for: a config and a run folder, before any world is opened."""

import os
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from jaxrl.config.load import ConfigSource
from jaxrl.config.origins import revised
from jaxrl.config.schema import NOT_IN_WEIGHTS, Config, NetworkConfig
from jaxrl.envs.registry import config_and_env
from jaxrl.errors import ConfigError
from jaxrl.runtime import cluster
from jaxrl.signals.signal import Signal
from jaxrl.storage import migrate, run_folder
from jaxrl.storage.checkpoints import is_checkpoint, list_checkpoints, open_checkpoint, run_of, without_checkpoints
from jaxrl.storage.files import CONFIG_FILE
from jaxrl.storage.run_config import config_source, stored_config
from jaxrl.training.hooks.base import Hook
from jaxrl.training.warm_start import source_network

DRAWN = "Drawn at random, as in ML-Agents"
_INHERITED = ("env.num_envs", "unity.float_images", "self_play.both_sides")


@dataclass(frozen=True)
class Request:
    config: Config  # the keys that follow the world and the device are still unset
    env: object  # if it was given as an object
    name: Path  # the run folder as it was given, for messages
    folder: Path  # the same but absolute, since an environment may change the working directory
    resume: bool
    is_numbered: bool  # a new default folder, which takes the next number if another run gets there first
    start: Path | None  # the checkpoint to resume from, if one was named
    hooks: Sequence[Hook] | None = None  # None if they were left out, which differs from `[]` when a run resumes
    signals: Sequence[Signal] | None = None  # likewise


def read_request(
    source: ConfigSource,
    env: object,
    overrides: Mapping[str, object],
    run_dir: str | os.PathLike[str] | None,
    resume: bool,
    suffix: str = "",
) -> Request:
    """Nothing is written. `suffix` ends the name of a default folder."""
    with cluster.propagate_errors():
        # A resume that names its folder and gives no config takes the run's, on which the overrides may depend.
        given = None if resume and source is None and run_dir is not None else config_and_env(source, env, overrides)
        if run_dir is None:
            assert given
            name = run_folder.default_run_dir(given[0], resume, suffix)
        else:
            name = run_folder.run_dir_path(run_dir)
        start, is_default = None, run_dir is None and not resume
        with run_folder.explaining_disk_errors(name):
            if resume and is_checkpoint(name):
                start = open_checkpoint(name).path
            elif resume:
                name = without_checkpoints(name)
            if resume and source is None:
                source = _config_in(start or name, is_bare=run_dir is not None and env is None and not overrides)
                given = config_and_env(source, env, overrides)
            assert given
            config = complete(given[0], (start or name) if resume else None)
            if start and run_of(start) == start:  # the checkpoint has been copied out of its run
                name, resume, is_default = run_folder.default_run_dir(config, False, suffix), False, True
            elif start:
                name = run_of(start)
    return Request(config, given[1], name, name.absolute(), resume, is_default and not config.mlagents, start)


def complete(config: Config, resumed: Path | None = None) -> Config:
    """Add what the run in `resumed` decides, or else the run in `init_from`, and a seed if one is to be drawn."""
    with suppress(ConfigError):  # giving a config is the way past a damaged one; `init_from` is checked later
        if resumed and (is_checkpoint(resumed) or run_folder.holds_run(resumed)):
            config = revised(config, as_trained(config, stored_config(resumed)), f"The run in {resumed}")
        elif config.init_from:
            config = revised(config, with_network_of(config, source_network(config.init_from)), "Follows init_from")
    if config.mlagents and cluster.process_count() == 1:
        config = revised(config, config.with_defaults({"seed": random.SystemRandom().randrange(10_000)}), DRAWN)
    if config.is_unity or config.mlagents:
        config = revised(config, config.with_defaults({"network.pointers": {}}), "As in ML-Agents")
    if config.is_unity:
        config = revised(config, config.with_defaults({"network.channels": "last"}), "Unity's layout for pictures")
    return config


def _config_in(folder: Path, is_bare: bool) -> ConfigSource:
    """For a resume that gives none. `is_bare` says that it gives nothing but the folder."""
    has_config = (folder / CONFIG_FILE).is_file()
    if is_checkpoint(folder) or list_checkpoints(folder) or (run_folder.holds_run(folder) and (has_config or is_bare)):
        return config_source(folder.absolute())
    if has_config:
        return folder.absolute() / CONFIG_FILE
    if is_bare:
        run_folder.check_run_dir_typo(folder)
    return None


def as_trained(config: Config, run: Config) -> Config:
    """Whatever `config` does not say about learning and sizes stays as `run` had it, even if the defaults change."""
    names = [f"{section}.{key}" for section in ("network", "ppo", "signals") for key, _ in getattr(run, section)]
    keys = {name: attrgetter(name)(run) for name in [*names, *_INHERITED] if run.is_set(name)}
    keys["total_steps"] = max(run.total_steps, config.total_steps)
    if config.mlagents:  # or a new seed would be drawn
        keys["seed"] = run.seed
    return migrate.trainer_config(config.with_defaults(keys), run.network)


def with_network_of(config: Config, network: NetworkConfig) -> Config:
    """For `init_from`. Code that `network` names is left out: it is imported only if `config` names it too."""
    left_out = {*NOT_IN_WEIGHTS, *(("encoders", "memory") if network.users_code else ())}
    shape = {f"network.{key}": getattr(network, key) for key in network.model_fields_set - left_out}
    return migrate.trainer_config(config, network).with_defaults(shape)
