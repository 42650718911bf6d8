"""Learning curves. Runs whose configs differ only in the seed share a line, and a band shows its uncertainty."""

import json
from collections.abc import Sequence
from itertools import cycle, product, starmap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from numpy.lib.stride_tricks import sliding_window_view
from scipy import stats

from jaxrl.config.load import load_config, to_data
from jaxrl.config.references import without_folder
from jaxrl.config.schema import NOT_SETTINGS
from jaxrl.config.values import flatten
from jaxrl.errors import ConfigError, suggest, warn
from jaxrl.evaluation.statistics import bounds
from jaxrl.metrics.loggers import read_metrics
from jaxrl.metrics.plots.style import COLOURS, new_figure, plain, tidy
from jaxrl.metrics.score import Score, finished_count, learner_prefixes, learners_in, life_span, moving_mean
from jaxrl.storage.files import METRICS_FILE
from jaxrl.storage.run_config import config_source

Lines = list[dict[str, Any]]
AXES = ("decisions", "env_steps", "wall_seconds", "update")
_POINTS, _RESAMPLES = 80, 1000


def draw_curves(run_dirs: Sequence[Path], metrics: Sequence[str] | None, x: str) -> Figure:
    if x not in AXES:
        raise ConfigError(f"The x axis cannot be '{x}'. {suggest(x, AXES)}")
    runs = {folder: lines for folder in run_dirs if (lines := _read(folder, x))}
    if not runs:
        raise ConfigError("There is nothing to plot yet.")
    known = list(dict.fromkeys(key for lines in runs.values() for line in lines[::-1] for key in line))
    scores = [Score((metric,)) for metric in metrics] if metrics else _default_scores(runs)
    for metric in (key for score in scores for key in score.keys):
        if metric not in known:
            raise ConfigError(f"There is no metric '{metric}'. {suggest(metric, known)}")
    sets, columns = seed_sets(list(runs)), min(len(scores), 3)
    rows = -(-len(scores) // columns)
    figure = new_figure(max(4.2 * columns, 6.4), 3.2 * rows + 0.25 * len(sets))
    for index, score in enumerate(scores):
        axes = figure.add_subplot(rows, columns, index + 1)
        styles = cycle(product(("-", "--", ":"), COLOURS))
        handles = [
            _draw(axes, [runs[folder] for folder in folders], x, score, *next(styles)) for folders in sets.values()
        ]
        axes.set(xlabel=x.replace("_", " "), xlim=(0, None))
        axes.set_title(plain(score.name), loc="left")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        tidy(axes)
    labels = [
        plain(name + (f"  (interquartile mean of {len(members)} runs, 95% interval)" if members[1:] else ""))
        for name, members in sets.items()
    ]
    figure.legend(handles, [f" {label}" for label in labels], loc="outside lower center", frameon=False, fontsize=9)
    return figure


def seed_sets(run_dirs: Sequence[Path]) -> dict[str, list[Path]]:
    """The runs with each config, named by the keys that set it apart, or by its folder if those are many."""
    sets: dict[str, list[Path]] = {}
    seen: set[tuple[str, int]] = set()
    for folder in run_dirs:
        config = flatten(to_data(load_config(config_source(folder))))
        seed, config = config["seed"], {key: value for key, value in config.items() if not key.startswith(NOT_SETTINGS)}
        text = json.dumps(config, sort_keys=True)
        if (text, seed) in seen:  # what differs is not in the config, such as the world's code
            text = json.dumps(config | {"folder": str(folder)}, sort_keys=True)
        seen.add((text, seed))
        sets.setdefault(text, []).append(folder)
    configs = [json.loads(text) for text in sets]
    keys = sorted({key for one in configs for other in configs for key in one if one[key] != other.get(key)})
    named = {}
    for config, folders in zip(configs, sets.values(), strict=True):
        shown = {key: without_folder(str(value)) for key, value in config.items()}
        name = ", ".join(f"{key}={shown[key]}" for key in keys if key in shown)
        name = name or ", ".join(f"no {key}" for key in keys) or shown["env.id"]
        named[name if len(name) <= 70 and name not in named else str(folders[0])] = folders
    return named


def _read(folder: Path, x: str) -> Lines:
    if not (folder / METRICS_FILE).is_file():
        raise ConfigError(f"{folder} is not a run folder.")
    every = [{key: value for key, value in line.items() if _is_plottable(value)} for line in read_metrics(folder)]
    if not every:
        warn(f"{folder} has not finished an update yet.")
    if len(lines := [line for line in every if line.get(x) is not None]) < len(every):
        warn(f"{folder / METRICS_FILE}: lines without '{x}' are left out ({len(every) - len(lines)}).")
    return lines


def _is_plottable(value: object) -> bool:
    return value is None or (isinstance(value, int | float) and abs(value) < 1e300)


def _default_scores(runs: dict[Path, Lines]) -> list[Score]:
    """What each run's best policy is chosen by, or its learners' `life_return` if it has no value for that."""
    scores = []
    for folder, lines in runs.items():
        config, learners = load_config(config_source(folder)), learners_in(lines[-1:])
        score = Score.of(config, learners)
        by_lives = [Score((f"{prefix}life_return",)) for prefix in learner_prefixes(config, learners)]
        scores += [score] if any(score.value(line) is not None for line in lines) else by_lives
    return list(dict.fromkeys(scores))


def _draw(axes: Axes, runs: list[Lines], x: str, score: Score, dashes: str, colour: str) -> Line2D:
    curves = [curve for lines in runs if (curve := _thinned(lines, x, score)).size]
    places = np.unique(np.concatenate([curve[0] for curve in curves] or [[]]))
    places = places[np.linspace(0, len(places) - 1, min(len(places), 2 * _POINTS)).round().astype(int)]
    values = np.array([_sampled(places, *curve) for curve in curves] or [places])
    middle, low, high = np.array([over_seeds(column[np.isfinite(column)]) for column in values.T]).reshape(-1, 3).T
    if len(curves) > 1:
        axes.fill_between(places, low, high, color=colour, alpha=0.2, linewidth=0)
    return axes.plot(places, middle, dashes, color=colour, marker="o" if len(places) == 1 else None)[0]


def over_seeds(values: np.ndarray) -> tuple[float, float, float]:
    """The interquartile mean, and its bootstrap interval (Agarwal et al., 2021)."""
    if len(values) < 2:
        return values[0], values[0], values[0]
    resampled = stats.trim_mean(np.random.default_rng(0).choice(values, (_RESAMPLES, len(values))), 0.25, axis=1)
    low, high = bounds(resampled, len(values))
    return stats.trim_mean(values, 0.25), low, high


def _sampled(places: np.ndarray, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """NaN beyond a run's ends, but for a margin: seeds never begin and end at quite the same place."""
    margin = max(0.1 * xs[-1], np.diff(xs).max(initial=0))
    return np.where((places >= xs[0] - margin) & (places <= xs[-1] + margin), np.interp(places, xs, ys), np.nan)


def _thinned(lines: Lines, x: str, score: Score) -> np.ndarray:
    """`[2, point]`: neighbouring updates averaged until at most `_POINTS` are left."""
    pairs = list(zip(lines, [{}, *lines], strict=False))
    counts = [finished_count(score.keys[0], *pair) for pair in pairs]
    means = moving_mean(list(map(score.value, lines)), counts, max(starmap(life_span, pairs)))
    places = sliding_window_view([line[x] for line in lines], len(lines) - len(means) + 1).mean(1)
    points = np.stack([places, means], axis=1)[~np.isnan(means)]
    spans = np.array_split(points, min(len(points), _POINTS)) if len(points) else []
    return np.array([span.mean(0) for span in spans]).T
