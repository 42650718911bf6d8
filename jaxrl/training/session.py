"""All that changes as a run goes on: how it starts, and how it passes through a checkpoint."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import jax

from jaxrl.config import yaml_text
from jaxrl.config.load import to_data
from jaxrl.ppo.optimizer import init_optimizer
from jaxrl.ppo.update import Learner
from jaxrl.storage.checkpoints import Checkpoint, CheckpointWriter
from jaxrl.storage.named import from_named, to_named
from jaxrl.storage.policies import BEST, LATEST, check_fits, describe, weights_from
from jaxrl.training.best import Best
from jaxrl.training.metrics import Progress
from jaxrl.training.trainer import RunState, Trainer

_TRAINING = "training"  # the checkpoint's item that only resuming reads


@dataclass
class Session:
    state: RunState
    progress: Progress
    best: Best


def begin(trainer: Trainer) -> Session:
    key, learners_key, worlds_key = jax.random.split(jax.random.key(trainer.config.seed), 3)
    state = RunState(key, trainer.init_learners(learners_key), trainer.start(worlds_key, 0))
    return Session(state, Progress(), Best(trainer.config.checkpoint.best_by))


def save(session: Session, trainer: Trainer, writer: CheckpointWriter) -> None:
    state = session.state
    meta = {
        "groups": {name: describe(trainer.models[name]) for name in state.learners},
        "env": _env_text(trainer),
        "progress": asdict(session.progress),
        "best": session.best.meta(),
    }
    optimizers = {name: learner.optimizer for name, learner in state.learners.items()}
    items = {
        LATEST: to_named(state.weights),
        BEST: to_named(state.weights | (session.best.weights or {})),
        _TRAINING: to_named({"key": state.key, "optimizer": optimizers, "ongoing": trainer.to_save(state.ongoing)}),
    }
    writer.save(session.progress.update, meta, items)


def restore(trainer: Trainer, checkpoint: Checkpoint, say: Callable[[str], None]) -> Session:
    """Python worlds restart, as do JAX ones whose config or state's shape has changed. All else is exact."""
    check_fits(checkpoint, trainer.learning)
    arrays = checkpoint.read(_TRAINING)

    def read(name: str, types: Any) -> Any:
        return from_named({name: types}, arrays)[name]

    weights = weights_from(checkpoint.read(LATEST), trainer.learning)
    optimizers = read("optimizer", {name: jax.eval_shape(init_optimizer, own.params) for name, own in weights.items()})
    key = read("key", jax.eval_shape(jax.random.key, 0))
    ongoing = None
    if checkpoint.meta["env"] == _env_text(trainer):
        with suppress(LookupError):
            ongoing = read("ongoing", trainer.saved_types())
    if ongoing is None:
        say("The worlds cannot be restored as they were, so their episodes restart. All learning is kept.")
        key, worlds_key = jax.random.split(key)
        ongoing = trainer.start(worlds_key, checkpoint.meta["progress"]["update"])
    state = RunState(key, {name: Learner(weights[name], optimizers[name]) for name in weights}, ongoing)
    return Session(jax.device_put(state), Progress(**checkpoint.meta["progress"]), _restore_best(trainer, checkpoint))


def _restore_best(trainer: Trainer, checkpoint: Checkpoint) -> Best:
    best = Best(**checkpoint.meta["best"])
    if best.metric != trainer.config.checkpoint.best_by:
        return Best(trainer.config.checkpoint.best_by)
    if best.update is not None:
        best.weights = weights_from(checkpoint.read(BEST), trainer.learning)
    return best


def _env_text(trainer: Trainer) -> str:
    return yaml_text.dump(to_data(trainer.config)["env"])
