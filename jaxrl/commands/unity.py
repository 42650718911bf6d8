"""The model files that a Unity run leaves in its folder, however it ends."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxrl.config.schema import Config
from jaxrl.config.unity import UNITY
from jaxrl.deploy.exports.export import export
from jaxrl.errors import ConfigError, Interrupted, JaxrlError, warn
from jaxrl.reporting.display import say
from jaxrl.runtime import cluster
from jaxrl.storage.checkpoints import open_latest, saved_in


@contextmanager
def leaving_models(config: Config, folder: Path) -> Iterator[None]:
    """`BEHAVIOUR.onnx` for each behaviour. A run that fails before it has learnt anything new leaves them alone."""
    is_unity, before = config.env.id.startswith(UNITY), saved_in(folder)
    if is_unity and cluster.process_count() > 1:
        raise ConfigError("A Unity run has one process. For more scenes, raise env.num_envs.")
    try:
        yield
    except (Exception, Interrupted) as stop:
        if is_unity and saved_in(folder) != before:
            _write_models(folder)
            if not isinstance(stop, Interrupted):
                say(f"What was learnt is saved in {folder}, and --resume goes on from there.")
        raise
    if is_unity:
        _write_models(folder)


def _write_models(folder: Path) -> None:
    for name in open_latest(folder).meta["groups"]:
        path = folder / (re.sub(r'[\\/:*?"<>|\0]', "_", name) + ".onnx")
        try:
            export(folder, path, format="unity", group=name, trust_code=True)
        except JaxrlError as error:
            warn(str(error), set())
