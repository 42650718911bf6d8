"""Saving a run as a checkpoint, and restoring it from one."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxrl.config import yaml_text
from jaxrl.config.load import load_config, to_data, to_yaml
from jaxrl.config.schema import Config
from jaxrl.config.values import merged
from jaxrl.errors import ConfigError, first_line, warn
from jaxrl.metrics.display import say
from jaxrl.metrics.loggers import strict
from jaxrl.metrics.names import Progress
from jaxrl.policy.model import Model, Weights
from jaxrl.ppo.learner import Learner, SignalState
from jaxrl.ppo.optimizer import init_optimizer
from jaxrl.rollout.collector import Conditions
from jaxrl.runtime import cluster
from jaxrl.selfplay.league import League, tile_weights
from jaxrl.storage import migrate
from jaxrl.storage.checkpoint_writer import CheckpointWriter, Contents, newest_sound, set_aside_after
from jaxrl.storage.checkpoints import Checkpoint, validate_meta
from jaxrl.storage.files import CONFIG_FILE
from jaxrl.storage.policies import BEST, LATEST, check_fits, describe, is_sound, stored_spaces, weights_from
from jaxrl.storage.state_dict import StateDict, from_meta, from_state_dict, to_meta, to_state_dict
from jaxrl.training.best import Best, scoring_keys
from jaxrl.training.cloning import ready_for_ppo
from jaxrl.training.curriculum import Curriculum, same_lessons
from jaxrl.training.run import ActiveRun, conditions_of
from jaxrl.training.setup import Setup
from jaxrl.training.state import Episodes, TrainState
from jaxrl.training.trainer import Trainer
from jaxrl.versions import installed

TRAINING = "training"  # the checkpoint's item that only resuming reads
T = TypeVar("T")


class Saver:
    """With several processes, all gather the arrays and the first writes them."""

    def __init__(self, run: ActiveRun) -> None:
        self._run = run
        self._saved_update, self._saved_at = run.progress.update, time.monotonic()
        self._on_disk = run.progress.update
        self._writer = CheckpointWriter(run.dir, run.config.checkpoint.keep)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._run.config.checkpoint.every_seconds

    @property
    def has_unsaved(self) -> bool:
        return self._on_disk != self._run.progress.update

    def dry_run_save(self) -> None:
        """Check, before training, that the run can be saved and opened again."""
        contents = _contents(self._run)
        with cluster.propagate_errors():
            if cluster.is_leader():
                self._writer.dry_run_save(contents, partial(_check_opens, self._run.trainer.setup, contents))

    def save(self) -> None:
        """Start a save in the background, unless this update is saved already."""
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
        """After a divergence, set the diverged checkpoints aside, so that a resume starts from usable weights."""
        if cluster.is_leader() and (sound := newest_sound(self._run.dir)):
            for path in set_aside_after(self._run.dir, int(sound.name)):
                say(f"The weights had diverged in {path.stem}, which is now {path}. The run goes on from {sound.name}.")

    def close(self) -> None:
        with closing(self._writer):
            self.wait()


def save_untrained(
    folder: Path, config: Config, models: Mapping[str, Model], weights: dict[str, Weights], progress: Progress
) -> None:
    """Save a run that has these weights, and that PPO has not trained yet."""
    progress.learning_rates = {name: config.for_group(name).ppo.learning_rate for name in models}
    meta = _meta(config, models, progress, Best(config.best_by)) | {"curriculum": {}, "league": None}
    optimizers = {name: init_optimizer(weights[name].params) for name in weights}
    trees = {LATEST: weights, BEST: weights, TRAINING: {"key": jax.random.key(config.seed), "optimizer": optimizers}}
    with closing(CheckpointWriter(folder, config.checkpoint.keep)) as writer:
        writer.save(progress.update, _contents_of_trees(meta, config, trees))


def _contents(run: ActiveRun) -> Contents:
    setup, state, league = run.trainer.setup, run.state, run.league
    meta = _meta(setup.config, {name: setup.models[name] for name in state.learners}, run.progress, run.best) | {
        "curriculum": run.curriculum.meta(),
        "league": league
        and {key: np.asarray(value).tolist() for key, value in to_meta(league, "config", "pool").items()},
        "signals": {name: list(learner.signals) for name, learner in state.learners.items() if learner.signals},
        "built_in_signals": setup.built_in_signal_names,
        "hooks": run.hook_names,
        "opponents": setup.roles.checksums,
        "exploration_steps": setup.exploration_steps,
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
    return _contents_of_trees(meta, setup.config, trees)


def _meta(config: Config, models: Mapping[str, Model], progress: Progress, best: Best) -> dict[str, object]:
    return {
        "versions": installed(),
        "groups": {name: describe(model) for name, model in models.items()},
        "env": yaml_text.dump(to_data(config)["env"]),
        "progress": to_meta(progress),
        "best": to_meta(best, "weights", *["costs"] * (not best.costs)),
    }


def _contents_of_trees(meta: Mapping[str, object], config: Config, trees: Mapping[str, object]) -> Contents:
    items = {item: to_state_dict(tree) for item, tree in trees.items()}
    return Contents(meta, to_yaml(config), items, is_sound(items[LATEST]))


def _check_opens(setup: Setup, contents: Contents, checkpoint: Checkpoint) -> None:
    for item, arrays in contents.items.items():
        read = checkpoint.read(item)
        for name, array in arrays.items():
            if name not in read or (read[name].dtype, read[name].tobytes()) != (array.dtype, array.tobytes()):
                raise ConfigError(f"This run cannot be saved: {name} comes back changed from a checkpoint.")
    for name, spaces in stored_spaces(validate_meta(checkpoint)).items():
        group = setup.models[name].group
        if spaces != (group.observation_space, group.action_space):
            raise ConfigError(f"This run cannot be saved: the spaces of '{name}' come back as {spaces}.")
    try:
        load_config(checkpoint.path / CONFIG_FILE)
    except ConfigError as error:
        warn(f"This run's config cannot be read back, so give it again to go on. {first_line(error)}")


def restore(trainer: Trainer, checkpoint: Checkpoint, say: Callable[[str], None]) -> ActiveRun:
    """Python worlds restart, as do JAX ones whose config or state's shape has changed. All else is exact."""
    if (steps := checkpoint.meta.get("exploration_steps")) and trainer.setup.may_explore:
        trainer = trainer.with_exploration(steps)
    setup, meta = trainer.setup, checkpoint.meta
    check_fits(checkpoint, setup.learning)
    arrays, weights = checkpoint.read(TRAINING), weights_from(checkpoint.read(LATEST), setup.learning)
    progress = Progress(**from_meta(meta["progress"]))
    if not progress.decisions:  # a clone
        weights = {name: ready_for_ppo(setup.models[name], weights[name]) for name in weights}
    types = {name: jax.eval_shape(init_optimizer, weights[name].params) for name in weights}
    optimizers, key = _read(arrays, "optimizer", types), _read(arrays, "key", jax.eval_shape(jax.random.key, 0))
    signals = _restore_signals(trainer, meta.get("signals", {}), arrays, key, say)
    learners = jax.device_put({name: Learner(weights[name], optimizers[name], signals[name]) for name in weights})
    before = _config_when_saved(checkpoint, setup.config)
    lessons = same_lessons(meta["curriculum"], before["env"]["params"], setup.config)
    curriculum = Curriculum(setup.config, lessons, trainer.collector.worlds.has_infos)
    league = _restore_league(setup, checkpoint, arrays, weights, progress)
    best = _restore_best(setup, checkpoint, before, curriculum, say)
    conditions = conditions_of(curriculum, league)
    episodes = None
    if before["env"] == to_data(setup.config)["env"]:
        episodes = _restore_episodes(trainer, checkpoint, arrays, conditions)
    if episodes is None:
        say("The worlds cannot be restored as they were, so their episodes restart. All learning is kept.")
        key, worlds_key = jax.random.split(key)
        episodes = trainer.reset(worlds_key, progress.update, conditions)
    state = TrainState(key, learners, episodes)
    return ActiveRun(trainer, state, progress, best, curriculum, league, line=meta.get("metrics"))


def _read(arrays: StateDict, name: str, types: T) -> T:
    return from_state_dict({name: types}, arrays)[name]


def _restore_episodes(
    trainer: Trainer, checkpoint: Checkpoint, arrays: StateDict, conditions: Conditions
) -> Episodes | None:
    layout, types = trainer.layout, trainer.episode_types(conditions)
    try:
        rows = {name: layout.local_rows(array) for name, array in arrays.items() if name.startswith("ongoing/")}
        episodes = _read(migrate.episodes(rows, {"ongoing": types}), "ongoing", types)
    except LookupError:
        return None
    for array in jax.tree.leaves(episodes.carry):
        array[~layout.real_rows] = 0  # padding worlds are copies of real ones, whose decisions are trained only once
    return jax.device_put(episodes)


def _restore_signals(
    trainer: Trainer, saved: Mapping[str, list[str]], arrays: StateDict, key: jax.Array, say: Callable[[str], None]
) -> dict[str, dict[str, SignalState]]:
    setup = trainer.setup
    fresh = trainer.new_learners(key, setup.learning) if setup.signals or setup.built_in_signal_names else {}
    states = {group: dict(fresh[group].signals) if fresh else {} for group in setup.learning}
    for group, signals in states.items():
        of_group = f" of '{group}'" if len(states) > 1 else ""
        for name in sorted(signals.keys() ^ set(saved.get(group, ()))):
            say(f"The signal {name}{of_group} {'is new, and starts afresh' if name in signals else 'is dropped'}.")
        for name in signals.keys() & saved.get(group, ()):
            try:
                signals[name] = _read(arrays, f"signals/{group}/{name}", signals[name])
            except LookupError as error:
                raise ConfigError(
                    f"The saved state of the signal {name} does not fit what its init now gives ({error}). To start it "
                    "afresh, give it another `name`."
                ) from None
    return states


def _restore_league(
    setup: Setup, checkpoint: Checkpoint, arrays: StateDict, weights: dict[str, Weights], progress: Progress
) -> League | None:
    config, teams, saved = setup.config, setup.spec.num_teams, checkpoint.meta["league"]
    if saved is None:
        return League.create(config, weights, teams, progress.decisions) if config.self_play.enabled else None
    ratings, scores = np.array(saved["ratings"]), np.array(saved["scores"])
    if not config.self_play.enabled or ratings.shape != (config.self_play.pool_size + 2, teams):
        raise ConfigError(
            f"This run has a league, so it goes on only with self-play, self_play.pool_size={len(scores) - 1} and "
            f"{ratings.shape[1]} teams. To change those, start a new run with init_from."
        )
    pool = jax.device_put(_read(arrays, "pool", jax.eval_shape(lambda: tile_weights(weights, len(scores)))))
    return replace(League(config, pool, **from_meta(saved)), ratings=ratings, scores=scores)


def _restore_best(
    setup: Setup, checkpoint: Checkpoint, before: Mapping[str, Any], curriculum: Curriculum, say: Callable[[str], None]
) -> Best:
    """It is kept for as long as its score can be compared with those to come. `before` is the earlier config."""
    meta, score, opponents = checkpoint.meta, setup.score, setup.roles.checksums
    best = Best(**from_meta(meta["best"]))
    old, new = (
        scoring_keys(config, {name: saved["lesson"] for name, saved in lessons.items()}, score.is_evaluated)
        for config, lessons in ((before, meta["curriculum"]), (to_data(setup.config), curriculum.meta()))
    )
    changes = sorted(key for key in old | new if old.get(key) != new.get(key))
    changes += [
        f"the policy of '{name}'" for name, crc in meta.get("opponents", {}).items() if opponents.get(name) != crc
    ]
    if best.metric != score.name:
        changes = ["the metric"]
    if best.update is not None and changes:
        say(f"The search for the best policy starts afresh, since its score depends on {', '.join(changes)}.")
    elif best.update is not None:
        best.weights = weights_from(checkpoint.read(BEST), setup.learning)
    return Best(score.name) if changes else best


def _config_when_saved(checkpoint: Checkpoint, config: Config) -> dict[str, Any]:
    """As data. A checkpoint without a copy of its config has only its `env` section, and `config` supplies the rest."""
    copy = checkpoint.path / CONFIG_FILE
    saved = yaml_text.parse(copy.read_text("utf-8"), str(copy))[0] if copy.is_file() else to_data(config)
    env = yaml_text.parse(checkpoint.meta["env"], "The checkpoint's env")[0]
    return merged(to_data(Config()), {**saved, "env": env})
