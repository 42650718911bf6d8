"""How a run passes through a checkpoint."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np

from jaxrl.config import yaml_text
from jaxrl.config.load import to_data
from jaxrl.errors import ConfigError
from jaxrl.policy.model import Weights
from jaxrl.ppo.learner import Learner, SignalState
from jaxrl.ppo.optimizer import init_optimizer
from jaxrl.reporting.metrics import Progress
from jaxrl.rollout.collector import Conditions
from jaxrl.selfplay.league import League, stacked
from jaxrl.storage.checkpoints import Checkpoint, CheckpointWriter
from jaxrl.storage.policies import BEST, LATEST, check_fits, describe, weights_from
from jaxrl.storage.state_dict import StateDict, from_state_dict, to_state_dict, zeros_for
from jaxrl.storage.stored_names import from_meta, to_meta
from jaxrl.training.best import Best
from jaxrl.training.curriculum import Curriculum
from jaxrl.training.run import ActiveRun, conditions_of
from jaxrl.training.setup import Setup
from jaxrl.training.state import Episodes, TrainState
from jaxrl.training.trainer import Trainer

T = TypeVar("T")
_TRAINING = "training"  # the checkpoint's item that only resuming reads
_SINCE_2 = ("/previous_ticks", "/rounds", "/saw_it_open", "/has_decided")  # of episodes; zeros are a sound start


class Saver(CheckpointWriter):
    def __init__(self, run: ActiveRun, folder: Path) -> None:
        self._run, self._settings = run, run.trainer.setup.config.checkpoint
        self._saved_update, self._saved_at = run.progress.update, time.monotonic()
        super().__init__(folder, self._settings.keep)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._settings.every_seconds

    def save_run(self) -> None:
        """In the background, unless there is nothing new."""
        run, state, league = self._run, self._run.state, self._run.league
        # A step that failed on the device has consumed its donated state, and left nothing to save.
        if run.progress.update == self._saved_update or state.key.is_deleted():
            return
        meta = {
            "groups": {name: describe(run.trainer.setup.models[name]) for name in state.learners},
            "env": _env_text(run.trainer.setup),
            "progress": to_meta(run.progress),
            "best": to_meta(run.best, "weights"),
            "curriculum": run.curriculum.meta(),
            "league": league
            and {key: np.asarray(value).tolist() for key, value in to_meta(league, "config", "pool").items()},
            "signals": {name: list(learner.signals) for name, learner in state.learners.items() if learner.signals},
            "built_in_signals": run.trainer.setup.config.signals.names,
        }
        training = {
            "key": state.key,
            "optimizer": {name: learner.optimizer for name, learner in state.learners.items()},
            "signals": {name: learner.signals for name, learner in state.learners.items()},
            "ongoing": state.episodes if run.trainer.collector.is_compiled else None,
            "pool": league and league.pool,
        }
        items = {LATEST: state.weights, BEST: state.weights | (run.best.weights or {}), _TRAINING: training}
        self.save(run.progress.update, meta, {item: to_state_dict(tree) for item, tree in items.items()})
        self._saved_update, self._saved_at = run.progress.update, time.monotonic()


def restore(trainer: Trainer, checkpoint: Checkpoint, say: Callable[[str], None]) -> ActiveRun:
    """Python worlds restart, as do JAX ones whose config or state's shape has changed. All else is exact."""
    setup, meta = trainer.setup, checkpoint.meta
    check_fits(checkpoint, setup.learning)
    arrays, weights = checkpoint.read(_TRAINING), weights_from(checkpoint.read(LATEST), setup.learning)
    types = {name: jax.eval_shape(init_optimizer, weights[name].params) for name in weights}
    optimizers, key = _read(arrays, "optimizer", types), _read(arrays, "key", jax.eval_shape(jax.random.key, 0))
    signals = _restore_signals(trainer, meta.get("signals", {}), arrays, key, say)
    learners = jax.device_put({name: Learner(weights[name], optimizers[name], signals[name]) for name in weights})
    progress = Progress(**from_meta(meta["progress"]))
    curriculum = Curriculum(setup.config, meta["curriculum"], trainer.collector.worlds.has_infos)
    league, best = _restore_league(setup, checkpoint, arrays, weights, progress), _restore_best(setup, checkpoint)
    conditions = conditions_of(curriculum, league)
    episodes = None
    if meta["env"] == _env_text(setup):
        episodes = _restore_episodes(trainer, arrays, conditions, meta["format_version"])
    if episodes is None:
        say("The worlds cannot be restored as they were, so their episodes restart. All learning is kept.")
        key, worlds_key = jax.random.split(key)
        episodes = trainer.reset(worlds_key, progress.update, conditions)
    return ActiveRun(trainer, TrainState(key, learners, episodes), progress, best, curriculum, league)


def _read(arrays: StateDict, name: str, types: T) -> T:
    return from_state_dict({name: types}, arrays)[name]


def _restore_episodes(trainer: Trainer, arrays: StateDict, conditions: Conditions, version: int) -> Episodes | None:
    layout, types = trainer.layout, trainer.episode_types(conditions)
    try:
        rows = {name: layout.own_rows(array) for name, array in arrays.items() if name.startswith("ongoing/")}
        if version == 1:
            rows = {
                name: blank for name, blank in zeros_for({"ongoing": types}).items() if name.endswith(_SINCE_2)
            } | rows
        episodes = _read(rows, "ongoing", types)
    except LookupError:
        return None
    for array in jax.tree.leaves(episodes.carry):
        array[~layout.real_rows] = 0  # padding worlds are copies of real ones, whose decisions are trained only once
    return jax.device_put(episodes)


def _restore_signals(
    trainer: Trainer, saved: Mapping[str, list[str]], arrays: StateDict, key: jax.Array, say: Callable[[str], None]
) -> dict[str, dict[str, SignalState]]:
    setup = trainer.setup
    fresh = trainer.new_learners(key, setup.learning) if setup.signals or setup.config.signals.names else {}
    states = {group: dict(fresh[group].signals) if fresh else {} for group in setup.learning}
    for group, signals in states.items():
        whose = f" of '{group}'" if len(states) > 1 else ""
        for name in sorted(signals.keys() ^ set(saved.get(group, ()))):
            say(f"The signal {name}{whose} {'is new, and starts afresh' if name in signals else 'is dropped'}.")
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
        return League.found(config, weights, teams, progress.decisions) if config.self_play.enabled else None
    ratings, scores = np.array(saved["ratings"]), np.array(saved["scores"])
    if not config.self_play.enabled or ratings.shape != (config.self_play.pool_size + 2, teams):
        raise ConfigError(
            f"This run has a league, so it goes on only with self-play, self_play.pool_size={len(scores) - 1} and "
            f"{ratings.shape[1]} teams. To change those, start a new run with init_from."
        )
    pool = jax.device_put(_read(arrays, "pool", jax.eval_shape(lambda: stacked(weights, len(scores)))))
    return replace(League(config, pool, **from_meta(saved)), ratings=ratings, scores=scores)


def _restore_best(setup: Setup, checkpoint: Checkpoint) -> Best:
    best = Best(**from_meta(checkpoint.meta["best"]))
    if best.metric != setup.config.best_by:
        return Best(setup.config.best_by)
    if best.update is not None:
        best.weights = weights_from(checkpoint.read(BEST), setup.learning)
    return best


def _env_text(setup: Setup) -> str:
    keys = to_data(setup.config)["env"]
    if not keys["wrappers"]:  # as runs from before that key have it
        del keys["wrappers"]
    return yaml_text.dump(keys)
