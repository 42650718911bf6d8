"""A run, as a checkpoint."""

import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from jaxrl.config import yaml_text
from jaxrl.config.load import load_config, to_data, to_yaml
from jaxrl.errors import ConfigError, first_line, warn
from jaxrl.reporting.display import say
from jaxrl.reporting.metrics_file import strict
from jaxrl.runtime import cluster
from jaxrl.storage.checkpoint_writer import CheckpointWriter, Contents, newest_sound, set_aside_after
from jaxrl.storage.checkpoints import Checkpoint
from jaxrl.storage.file_names import CONFIG_FILE
from jaxrl.storage.meta import checked
from jaxrl.storage.policies import BEST, LATEST, describe, is_sound, stored_spaces
from jaxrl.storage.state_dict import to_state_dict
from jaxrl.storage.stored_names import to_meta
from jaxrl.training.run import ActiveRun
from jaxrl.training.setup import Setup
from jaxrl.versions import installed

TRAINING = "training"  # the checkpoint's item that only resuming reads


class Saver:
    """Of several processes, all gather the arrays and the first writes them."""

    def __init__(self, run: ActiveRun, folder: Path) -> None:
        self._run, self._folder, self._settings = run, folder, run.trainer.setup.config.checkpoint
        self._saved_update, self._saved_at = run.progress.update, time.monotonic()
        self._on_disk = run.progress.update
        self._writer = CheckpointWriter(folder, self._settings.keep)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._settings.every_seconds

    @property
    def has_unsaved(self) -> bool:
        return self._on_disk != self._run.progress.update

    def rehearse(self) -> None:
        """A run that cannot be saved and opened again finds that out before it trains."""
        contents = _contents(self._run)
        with cluster.together():
            if cluster.is_leader():
                self._writer.rehearse(contents, partial(_check_opens, self._run.trainer.setup, contents))

    def save(self) -> None:
        """In the background, unless there is nothing new."""
        update = self._run.progress.update
        # A step that failed on the device has consumed its donated state, and left nothing to save.
        if update == self._saved_update or self._run.state.key.is_deleted():
            return
        contents = _contents(self._run)
        if cluster.is_leader():
            self._writer.save(update, contents)
        self._saved_update, self._saved_at = update, time.monotonic()

    def wait(self) -> None:
        try:
            self._writer.wait()
        except Exception:
            self._saved_update = self._on_disk  # so that it is tried again
            raise
        self._on_disk = self._saved_update

    def fall_back(self) -> None:
        """After a divergence, so that the run goes on from weights that can."""
        if cluster.is_leader() and (sound := newest_sound(self._folder)):
            for path in set_aside_after(self._folder, int(sound.name)):
                say(f"The weights had diverged in {path.stem}, which is now {path}. The run goes on from {sound.name}.")

    def close(self) -> None:
        with closing(self._writer):
            self.wait()


def env_text(setup: Setup) -> str:
    keys = to_data(setup.config)["env"]
    if not keys["wrappers"]:  # as runs from before that key have it
        del keys["wrappers"]
    return yaml_text.dump(keys)


def _contents(run: ActiveRun) -> Contents:
    setup, state, league = run.trainer.setup, run.state, run.league
    meta = {
        "versions": installed(),
        "groups": {name: describe(setup.models[name]) for name in state.learners},
        "env": env_text(setup),
        "progress": to_meta(run.progress),
        "best": to_meta(run.best, "weights"),
        "curriculum": run.curriculum.meta(),
        "league": league
        and {key: np.asarray(value).tolist() for key, value in to_meta(league, "config", "pool").items()},
        "signals": {name: list(learner.signals) for name, learner in state.learners.items() if learner.signals},
        "built_in_signals": setup.config.signals.names,
        "metrics": run.line and strict(run.line),
    }
    training = {
        "key": state.key,
        "optimizer": {name: learner.optimizer for name, learner in state.learners.items()},
        "signals": {name: learner.signals for name, learner in state.learners.items()},
        "ongoing": state.episodes if run.trainer.collector.is_compiled else None,
        "pool": league and league.pool,
    }
    trees = {LATEST: state.weights, BEST: state.weights | (run.best.weights or {}), TRAINING: training}
    items = {item: to_state_dict(tree) for item, tree in trees.items()}
    return Contents(meta, to_yaml(setup.config), items, is_sound(items[LATEST]))


def _check_opens(setup: Setup, contents: Contents, checkpoint: Checkpoint) -> None:
    for item, arrays in contents.items.items():
        read = checkpoint.read(item)
        for name, array in arrays.items():
            if name not in read or (read[name].dtype, read[name].tobytes()) != (array.dtype, array.tobytes()):
                raise ConfigError(f"This run cannot be saved: {name} comes back changed from a checkpoint.")
    for name, spaces in stored_spaces(checked(checkpoint)).items():
        group = setup.models[name].group
        if spaces != (group.observation_space, group.action_space):
            raise ConfigError(f"This run cannot be saved: the spaces of '{name}' come back as {spaces}.")
    try:
        load_config(checkpoint.path / CONFIG_FILE)
    except ConfigError as error:
        warn(f"This run's config cannot be read back, so give it again to go on. {first_line(error)}", set())
