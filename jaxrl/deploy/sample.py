"""What an evaluation has counted, and the figures that follow from it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxrl.deploy.intervals import Series, estimate
from jaxrl.envs.host.infos import LastInfo, by_name
from jaxrl.rollout.summary import Metrics, named_groups, with_stats

STAT = "stat/"
Columns = dict[str, Any]  # of arrays, among them `episode`: the number of the episode that each row belongs to


class Life(NamedTuple):
    episode: int
    born: int  # at this tick
    group: str
    slot: int


@dataclass
class Sample:
    """Each list of columns has an entry for each rollout."""

    by_lives: bool
    episodes: list[Columns] = field(default_factory=list)
    lives: dict[str, list[Columns]] = field(default_factory=lambda: defaultdict(list))  # by group
    matches: list[Columns] = field(default_factory=list)
    infos: list[tuple[Life, LastInfo]] = field(default_factory=list)  # an episode's own has no group
    decisions: dict[Life, list[dict[str, Any]]] = field(default_factory=dict)

    def figures(self) -> dict[str, Any]:
        """Counts and shares as numbers, and whatever is to be averaged as a `Series`."""
        episodes, everyone = joined(self.episodes), joined([part for parts in self.lives.values() for part in parts])
        capped = (everyone if self.by_lives else episodes)["capped"]
        figures = {"episodes": len(episodes["episode"]), "capped": int(capped.sum())}
        figures |= _figures(_series(episodes, "return"), everyone)
        for name in named_groups(self.lives):
            of_group = _figures(_series(episodes, f"return/{name}", episodes[f"absent/{name}"] == 0), self.of(name))
            figures |= {f"{name}/{key}": value for key, value in of_group.items()}
        figures |= _match_figures(joined(self.matches)) if self.matches else {}
        figures = with_stats(figures, {name: _series(episodes, STAT + name) for name in stat_names(episodes)})
        infos, groups = [info for _, info in self.infos], named_groups(self.lives)
        places = [info._replace(numbers=dict.fromkeys(info.numbers, life.episode)) for life, info in self.infos]
        numbers, values = by_name(places, groups), by_name(infos, groups)
        return with_stats(figures, {name: Series(np.array(numbers[name]), np.array(values[name])) for name in values})

    def result(self, with_spread: bool = True) -> Metrics:
        result: Metrics = {}
        for name, figure in self.figures().items():
            if isinstance(figure, Series):
                result |= estimate(figure).named(name) if with_spread else {name: figure.mean}
            else:
                result[name] = figure
        return result

    def of(self, group: str) -> Columns:
        return joined(self.lives[group])


def joined(parts: list[Columns]) -> Columns:
    """A group that appeared late earned nothing in the episodes before."""
    return {key: np.concatenate([part.get(key, np.zeros(len(part["episode"]))) for part in parts]) for key in parts[-1]}


def stat_names(episodes: Columns) -> list[str]:
    return [key.removeprefix(STAT) for key in episodes if key.startswith(STAT)]


def _series(columns: Columns, key: Any, where: Any = slice(None)) -> Series:
    return Series(columns["episode"][where], columns[key][where])


def _figures(episode_returns: Series, lives: Columns) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    is_cut = lives["truncated"]
    for kind, where in {"": np.ones_like(is_cut), "ended_": ~is_cut, "cut_": is_cut}.items():
        figures[f"{kind}lives"] = int(where.sum())
        figures.setdefault("episode_return", episode_returns)
        figures |= {kind + key: _series(lives, key, where) for key in ("life_return", "life_length")}
    return figures


def _match_figures(matches: Columns) -> dict[str, Any]:
    """Over all matches, and then by the team that the policy played."""
    side, figures = matches["side"], dict[str, Any]()
    for prefix, where in {"": side == side, **{f"team_{team}/": side == team for team in np.unique(side)}}.items():
        scores = matches["result"][where]
        figures |= {f"{prefix}matches": len(scores), f"{prefix}score": _series(matches, "result", where)}
        shares = {"wins": scores > 0.5, "draws": scores == 0.5, "losses": scores < 0.5}
        figures |= {prefix + key: float(flags.mean()) if len(scores) else None for key, flags in shares.items()}
    return figures
