"""`jaxrl.train`: from a config to a finished run."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxrl.config.load import Source
from jaxrl.errors import ConfigError
from jaxrl.storage.metrics_log import read_metrics
from jaxrl.storage.run_folder import GRID_FILE
from jaxrl.training.books import Callback, keeping_books
from jaxrl.training.display import figure, say
from jaxrl.training.loop import run_to_the_end
from jaxrl.training.start import last_checkpoint, open_session, open_trainer, opened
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
    callback: Callback | None = None,
    **overrides: Any,
) -> Run:
    """Train until `total_steps` decisions have been taken.

    After `jax.distributed.initialize`, every process calls this, and together they train one run.

    Args:
        config: A YAML file (one of ML-Agents too), the name of a shipped config, or a dict. Without one, the
            defaults apply; or, when resuming, the run's own config.
        env: An `env.id`, an `env` section, an environment, or a function that makes one.
        run_dir: The run's folder. By default it is a new one under `runs/`.
        resume: Go on from the newest whole checkpoint in `run_dir`, or start if there is none.
        callback: It is given each update's metrics. If it returns true, the run is saved and ends.
        **overrides: Config keys, such as `total_steps=1e6`, `ppo={"epochs": 4}` or `**{"ppo.epochs": 4}`.

    Raises:
        ConfigError: The config or the run folder is not usable.
        ContractError: The environment breaks the slot contract.
        KeyboardInterrupt: Ctrl-C or SIGTERM stopped the run, after it was saved.
    """
    with opened(config, env, run_dir, resume, overrides) as request:
        if (request.folder / GRID_FILE).is_file():
            raise ConfigError(f"{request.folder} holds a sweep. Use `jaxrl sweep` to go on with it.")
        folder, checkpoint = request.folder, last_checkpoint(request.folder)
        with leaving_models(request.config, folder), open_trainer(request, checkpoint) as trainer:
            session = open_session(trainer, checkpoint, say)
            with keeping_books(trainer, session, folder, callback) as books:
                run_to_the_end(books, folder)
            best = session.best
            note = f" The best smoothed {best.metric} was {figure(best.score)}, at update {best.update}."
            say(f"Finished {session.progress.decisions:,} decisions, saved in {folder}.{note if best.update else ''}")
    return Run(folder.resolve())
