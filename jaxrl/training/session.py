"""All that changes as a run goes on: how it starts, and how it passes through a checkpoint."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import jax
import numpy as np

from jaxrl.config import yaml_text
from jaxrl.config.load import to_data
from jaxrl.errors import ConfigError
from jaxrl.policy.model import Weights
from jaxrl.ppo.optimizer import init_optimizer
from jaxrl.ppo.update import Learner
from jaxrl.storage.checkpoints import Checkpoint, CheckpointWriter
from jaxrl.storage.named import from_named, to_named
from jaxrl.storage.policies import BEST, LATEST, check_fits, describe, weights_from
from jaxrl.training.best import Best
from jaxrl.training.curriculum import Curriculum
from jaxrl.training.league import League, stacked
from jaxrl.training.metrics import Progress
from jaxrl.training.trainer import Conditions, RunState, Trainer
from jaxrl.training.warm_start import earlier_weights

_TRAINING = "training"  # the checkpoint's item that only resuming reads


@dataclass
class Session:
    state: RunState
    progress: Progress
    best: Best
    curriculum: Curriculum
    league: League | None

    @property
    def conditions(self) -> Conditions:
        return _conditions(self.curriculum, self.league)


def begin(trainer: Trainer, say: Callable[[str], None] = print) -> Session:
    config = trainer.config
    earlier = earlier_weights(config, trainer.learning, say) if config.init_from else {}
    key, learners_key, worlds_key = jax.random.split(jax.random.key(config.seed), 3)
    learners = trainer.init_learners(learners_key)
    learners |= {name: learners[name].replace(weights=own) for name, own in jax.device_put(earlier).items()}
    curriculum, league = Curriculum(config), None
    if config.self_play.enabled:
        league = League.found(config, {name: own.weights for name, own in learners.items()}, trainer.spec.num_teams)
    ongoing = trainer.start(worlds_key, 0, _conditions(curriculum, league))
    return Session(RunState(key, learners, ongoing), Progress(), Best(config.best_by), curriculum, league)


def save(session: Session, trainer: Trainer, writer: CheckpointWriter) -> None:
    state, league = session.state, session.league
    meta = {
        "groups": {name: describe(trainer.models[name]) for name in state.learners},
        "env": _env_text(trainer),
        "progress": asdict(session.progress),
        "best": session.best.meta(),
        "curriculum": session.curriculum.meta(),
        "league": league and league.meta(),
    }
    training = {
        "key": state.key,
        "optimizer": {name: learner.optimizer for name, learner in state.learners.items()},
        "ongoing": trainer.to_save(state.ongoing),
        "pool": league and league.pool,
    }
    items = {LATEST: state.weights, BEST: state.weights | (session.best.weights or {}), _TRAINING: training}
    writer.save(session.progress.update, meta, {item: to_named(tree) for item, tree in items.items()})


def restore(trainer: Trainer, checkpoint: Checkpoint, say: Callable[[str], None]) -> Session:
    """Python worlds restart, as do JAX ones whose config or state's shape has changed. All else is exact."""
    check_fits(checkpoint, trainer.learning)
    arrays = checkpoint.read(_TRAINING)

    def read(name: str, types: Any) -> Any:
        return from_named({name: types}, arrays)[name]

    weights = weights_from(checkpoint.read(LATEST), trainer.learning)
    optimizers = read("optimizer", {name: jax.eval_shape(init_optimizer, own.params) for name, own in weights.items()})
    key = read("key", jax.eval_shape(jax.random.key, 0))
    progress = Progress(**checkpoint.meta["progress"])
    curriculum = Curriculum(trainer.config, checkpoint.meta["curriculum"])
    league = _restore_league(trainer, checkpoint.meta["league"], read, weights, progress)
    conditions, ongoing = _conditions(curriculum, league), None
    if checkpoint.meta["env"] == _env_text(trainer):
        with suppress(LookupError):
            rows = {name: trainer.layout.own_rows(own) for name, own in arrays.items() if name.startswith("ongoing/")}
            ongoing = from_named({"ongoing": trainer.saved_types(conditions)}, rows)["ongoing"]
            ongoing = jax.device_put(ongoing)
    if ongoing is None:
        say("The worlds cannot be restored as they were, so their episodes restart. All learning is kept.")
        key, worlds_key = jax.random.split(key)
        ongoing = trainer.start(worlds_key, progress.update, conditions)
    learners = jax.device_put({name: Learner(weights[name], optimizers[name]) for name in weights})
    return Session(RunState(key, learners, ongoing), progress, _restore_best(trainer, checkpoint), curriculum, league)


def _conditions(curriculum: Curriculum, league: League | None) -> Conditions:
    return Conditions(np.array(curriculum.lessons, np.int32), league.rivals() if league else None)


def _restore_league(
    trainer: Trainer, saved: Any, read: Callable[[str, Any], Any], weights: dict[str, Weights], progress: Progress
) -> League | None:
    config, teams = trainer.config, trainer.spec.num_teams
    if saved is None:
        return League.found(config, weights, teams, progress.decisions) if config.self_play.enabled else None
    ratings, scores = np.array(saved["ratings"]), np.array(saved["scores"])
    if not config.self_play.enabled or ratings.shape != (config.self_play.pool_size + 2, teams):
        raise ConfigError(
            f"This run has a league, so it goes on only with self-play, self_play.pool_size={len(scores) - 1} and "
            f"{ratings.shape[1]} teams. To change those, start a new run with init_from."
        )
    pool = jax.device_put(read("pool", jax.eval_shape(lambda: stacked(weights, len(scores)))))
    return League(config, pool, **saved | {"ratings": ratings, "scores": scores})


def _restore_best(trainer: Trainer, checkpoint: Checkpoint) -> Best:
    best = Best(**checkpoint.meta["best"])
    if best.metric != trainer.config.best_by:
        return Best(trainer.config.best_by)
    if best.update is not None:
        best.weights = weights_from(checkpoint.read(BEST), trainer.learning)
    return best


def _env_text(trainer: Trainer) -> str:
    return yaml_text.dump(to_data(trainer.config)["env"])
