"""All that changes as a run goes on: how it starts, and how it passes through a checkpoint."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import jax

from jaxrl.config import yaml_text
from jaxrl.config.load import to_data
from jaxrl.ppo.optimizer import init_optimizer
from jaxrl.ppo.update import Learner
from jaxrl.slots.faults import raise_first
from jaxrl.storage.checkpoints import Checkpoint, CheckpointWriter
from jaxrl.storage.named import from_named, to_named
from jaxrl.storage.policies import BEST, LATEST, check_fits, describe, read_weights
from jaxrl.training.best import Best
from jaxrl.training.metrics import Progress
from jaxrl.training.trainer import Ongoing, RunState, Trainer

_TRAINING = "training"  # the checkpoint's item that only resuming reads


@dataclass
class Session:
    state: RunState
    progress: Progress
    best: Best


def begin(trainer: Trainer) -> Session:
    key, learners_key, worlds_key = jax.random.split(jax.random.key(trainer.config.seed), 3)
    state = RunState(key, trainer.init_learners(learners_key), _fresh_worlds(trainer, worlds_key))
    return Session(state, Progress(), Best(trainer.config.checkpoint.best_by))


def save(session: Session, trainer: Trainer, writer: CheckpointWriter) -> None:
    state = session.state
    meta = {
        "groups": {name: describe(model) for name, model in trainer.models.items()},
        "env": _env_text(trainer),
        "progress": asdict(session.progress),
        "best": session.best.meta(),
    }
    optimizers = {name: learner.optimizer for name, learner in state.learners.items()}
    items = {
        LATEST: to_named(state.weights),
        BEST: to_named(session.best.weights or state.weights),
        _TRAINING: to_named({"key": state.key, "optimizer": optimizers, "ongoing": state.ongoing}),
    }
    writer.save(session.progress.update, meta, items)


def restore(trainer: Trainer, checkpoint: Checkpoint, say: Callable[[str], None]) -> Session:
    """The worlds restart if the `env` section or the shape of their state has changed. All else is exact."""
    check_fits(checkpoint, trainer.models)
    arrays = checkpoint.read(_TRAINING)

    def read(name: str, types: Any) -> Any:
        return from_named({name: types}, arrays)[name]

    weights = read_weights(checkpoint, trainer.models, LATEST)
    optimizers = read("optimizer", {name: jax.eval_shape(init_optimizer, own.params) for name, own in weights.items()})
    key = read("key", jax.eval_shape(jax.random.key, 0))
    try:
        if checkpoint.meta["env"] != _env_text(trainer):
            raise LookupError
        ongoing = read("ongoing", jax.eval_shape(trainer.start_worlds, key)[0])
    except LookupError:
        say("The worlds are not as they were when saved, so their episodes restart. All learning is kept.")
        key, worlds_key = jax.random.split(key)
        ongoing = _fresh_worlds(trainer, worlds_key)
    state = RunState(key, {name: Learner(weights[name], optimizers[name]) for name in weights}, ongoing)
    return Session(jax.device_put(state), Progress(**checkpoint.meta["progress"]), _restore_best(trainer, checkpoint))


def _restore_best(trainer: Trainer, checkpoint: Checkpoint) -> Best:
    best = Best(**checkpoint.meta["best"])
    if best.metric != trainer.config.checkpoint.best_by:
        return Best(trainer.config.checkpoint.best_by)
    if best.update is not None:
        best.weights = read_weights(checkpoint, trainer.models, BEST)
    return best


def _fresh_worlds(trainer: Trainer, key: jax.Array) -> Ongoing:
    ongoing, faults = trainer.start_worlds(key)
    raise_first(jax.device_get(faults))
    return ongoing


def _env_text(trainer: Trainer) -> str:
    return yaml_text.dump(to_data(trainer.config)["env"])
