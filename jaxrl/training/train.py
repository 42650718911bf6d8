"""`jaxrl.train`: from a config to a finished run."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from jaxrl.config.load import Source, translation_notes
from jaxrl.config.runtime import describe_device, find_device, use_compilation_cache
from jaxrl.envs.registry import config_and_env, open_worlds
from jaxrl.errors import ConfigError, JaxrlError
from jaxrl.storage import run_folder
from jaxrl.storage.checkpoints import Checkpoint, open_latest, saved_in, set_aside_newer
from jaxrl.storage.metrics_log import read_metrics
from jaxrl.storage.policies import stored_spaces
from jaxrl.training.backends import trainer_for
from jaxrl.training.display import figure, say
from jaxrl.training.limits import check_memory, explaining_exhaustion
from jaxrl.training.loop import Loop
from jaxrl.training.session import Session, begin, restore
from jaxrl.training.trainer import Trainer
from jaxrl.training.unity_models import leaving_models


@dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        dir: Its folder, which `load_policy` and `evaluate` take.
    """

    dir: Path

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of its `metrics.jsonl`, one for each update."""
        return read_metrics(self.dir)


def train(
    config: Source = None,
    *,
    env: Any = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    **overrides: Any,
) -> Run:
    """Train until `total_steps` decisions have been taken.

    Args:
        config: A YAML file (one of ML-Agents too), the name of a shipped config, or a dict. Without one, the
            defaults apply; or, when resuming, the run's own config.
        env: An `env.id`, an `env` section, an environment, or a function that makes one.
        run_dir: The run's folder. By default it is a new one under `runs/`.
        resume: Go on from the newest whole checkpoint in `run_dir`, or start if there is none.
        **overrides: Config keys, such as `total_steps=1e6`, `ppo={"epochs": 4}` or `**{"ppo.epochs": 4}`.

    Raises:
        ConfigError: The config or the run folder is not usable.
        ContractError: The environment breaks the slot contract.
        KeyboardInterrupt: Ctrl-C or SIGTERM stopped the run, after it was saved.
    """
    new = False
    if run_dir is None:
        settings = config_and_env(config, env, overrides)[0]
        run_dir, new = run_folder.default_run_dir(settings, resume), not resume and not settings.stock
    folder = Path(run_dir).expanduser()
    if resume and config is None and (folder / run_folder.CONFIG_FILE).is_file():
        config = folder / run_folder.CONFIG_FILE
    settings, env = config_and_env(config, env, overrides)
    device = find_device(settings.platform)
    use_compilation_cache()
    with jax.default_device(device), explaining_exhaustion(), run_folder.hold(folder, new) as folder:
        say(f"Training {settings.env.id} on {describe_device(device)} with JAX {jax.__version__}, in {folder}")
        run_folder.refuse_to_overwrite(folder, resume)
        for note in translation_notes(settings):
            say(note)
        checkpoint = open_latest(folder) if saved_in(folder) else None
        known = stored_spaces(checkpoint) if checkpoint else None
        with leaving_models(settings, folder), open_worlds(settings, env, known) as worlds:
            trainer = trainer_for(worlds, settings)
            if not trainer.learning:
                raise ConfigError("Every group is set to play at random, so there is nothing to train.")
            check_memory(trainer, device, worlds.count)
            _train(trainer, _resume(trainer, checkpoint) if checkpoint else begin(trainer, say), folder)
    return Run(folder.resolve())


def _train(trainer: Trainer, session: Session, folder: Path) -> None:
    try:
        run_folder.write_config(folder, trainer.config)
        Loop(trainer, session, folder).run()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise JaxrlError(f"Could not write in {folder}: {error.strerror}. Make room and go on with --resume.") from None
    best = session.best
    note = f" The best smoothed {best.metric} was {figure(best.score)}, at update {best.update}." if best.update else ""
    say(f"Finished {session.progress.decisions:,} decisions, saved in {folder}.{note}")


def _resume(trainer: Trainer, checkpoint: Checkpoint) -> Session:
    session = restore(trainer, checkpoint, say)
    set_aside_newer(checkpoint)
    progress = session.progress
    total = trainer.config.total_steps
    say(f"Resuming after update {progress.update}, at {progress.decisions:,} of {total:,} decisions.")
    if progress.decisions < total:
        for name, hyper in trainer.hypers(progress.decisions).items():
            old, new = progress.learning_rates[name], float(hyper.learning_rate)
            if old != new:
                whose = f" of '{name}'" if len(trainer.models) > 1 else ""
                say(f"The learning rate{whose} was {old:.3g} and is now {new:.3g}.")
    return session
