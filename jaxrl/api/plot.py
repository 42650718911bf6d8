"""`jaxrl.plot`: learning curves, or a timeline of slots."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from jaxrl.config.load import ConfigSource
from jaxrl.config.references import without_folder
from jaxrl.errors import ConfigError, warning_scope
from jaxrl.evaluation.players import StoredRun
from jaxrl.evaluation.session import as_count, open_eval_session
from jaxrl.metrics.plots.curves import draw_curves
from jaxrl.metrics.plots.style import SUFFIXES, save
from jaxrl.metrics.plots.timeline import draw_timeline
from jaxrl.rollout.play import play
from jaxrl.rollout.players import random_players
from jaxrl.storage.files import check_output_path

Location = str | os.PathLike[str]
_MOST_TICKS = 100_000


@warning_scope()
def plot(
    runs: Location | Iterable[Location] | None,
    output: Location,
    *,
    metrics: str | Sequence[str] | None = None,
    x: str = "decisions",
    timeline: bool = False,
    ticks: int = 150,
    env: object = None,
    **overrides: Any,
) -> Path:
    """Draw learning curves, or a timeline of one world's slots, and return the file's path.

    Args:
        runs: The run folders. Runs that differ only in their seed share a curve. A timeline takes one run, whose
            policy plays, or one config, which is played with random actions. `None` is the default config.
        output: The file to write, as `.png`, `.svg` or `.pdf`.
        metrics: The metrics to draw, each in its own panel. The default is the one in `checkpoint.best_by`.
        x: The horizontal axis: `decisions`, `env_steps`, `wall_seconds` or `update`.
        timeline: Draw what happens in each slot of one world, instead of learning curves.
        ticks: The length of the timeline.
        env: The environment of a timeline, as for `train`.
        **overrides: Config keys for a timeline, as for `train`.
    """
    path = check_output_path(output, SUFFIXES)
    target = path.absolute()  # an environment may change the working directory
    given: list[Any] = [runs] if isinstance(runs, str | os.PathLike | Mapping) else list(runs or [])
    if timeline:
        if len(given) > 1:
            raise ConfigError(f"A timeline shows one run or config, and {len(given)} were given.")
        if (count := as_count(ticks)) > _MOST_TICKS:
            raise ConfigError(f"A timeline can show up to {_MOST_TICKS:,} ticks, and not {ticks!r:.20}.")
        figure = _timeline(given[0] if given else None, count, env, overrides)
    elif not given:
        raise ConfigError("Name at least one run folder to plot.")
    elif overrides or env is not None:
        raise ConfigError(f"Learning curves take no config keys, such as '{next(iter(overrides), 'env')}'.")
    else:
        folders = [Path(folder).expanduser() for folder in given]
        figure = draw_curves(folders, [metrics] if isinstance(metrics, str) else metrics, x)
    save(figure, target)
    print(f"Wrote {path}.")
    return path


def _timeline(source: ConfigSource, ticks: int, env: object, overrides: Mapping[str, object]) -> Figure:
    is_run = isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir()
    run = StoredRun.read(str(source)) if is_run else None
    with open_eval_session(run or source, env, overrides, 1) as session:
        players_for = session.players(run) if run else random_players
        trajectory, _ = next(play(session.worlds, players_for, session.config.seed, ticks))
        player = "the trained policy" if run else "random actions"
        return draw_timeline(trajectory, f"{without_folder(session.config.env.id)}, played by {player}")
