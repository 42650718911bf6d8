"""The metrics in Weights & Biases."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxrl.config.load import to_data
from jaxrl.config.schema import Config
from jaxrl.errors import ConfigError, import_extra
from jaxrl.storage.whole_files import write_whole


@contextmanager
def wandb_log(config: Config, run_dir: Path) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Its id is kept in the run folder, so a resumed run goes on in the same place."""
    wandb, id_file = import_extra("wandb", "wandb"), run_dir / "wandb_id"
    if not id_file.is_file():
        write_whole(id_file, uuid.uuid4().hex.encode())
    names = {"project": config.wandb.project, "name": run_dir.resolve().name, "id": id_file.read_text("utf-8").strip()}
    try:
        run = wandb.init(**names, dir=run_dir, config=to_data(config), resume="allow", reinit="create_new")
    except wandb.Error as error:
        raise ConfigError(
            f"Weights & Biases did not start: {error} With WANDB_MODE=offline it needs no login."
        ) from None
    status = 1
    try:  # and not `with run`, which prints the traceback of whatever passes through it
        run.define_metric("*", step_metric="decisions")  # its own steps cannot go back to a checkpoint
        yield lambda metrics: run.log({key: value for key, value in metrics.items() if value is not None})
        status = 0
    finally:
        run.finish(exit_code=status)
