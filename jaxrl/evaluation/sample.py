"""What an evaluation has counted, and the metrics that follow from it."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.envs.infos import LastInfo, by_name, with_sums
from jaxrl.evaluation.statistics import Series, estimate
from jaxrl.rollout.summary import Metrics, named_groups, with_stats
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.slots.spaces import split
from jaxrl.slots.spec import GroupSpec

STAT, INFO = "stat/", "info."
Columns = dict[str, Any]  # of arrays, among them `episode`: the number of the episode that each row belongs to
CsvRow = dict[str, Any]


class LifeKey(NamedTuple):
    episode: int
    born: int  # at this tick
    group: str
    slot: int


@dataclass
class Sample:
    """Each list of columns has an entry for each rollout."""

    by_lives: bool
    keeps_decisions: bool = False
    fixed: Collection[str] = ()  # the groups that the config gives to other players
    episodes: list[Columns] = field(default_factory=list)
    lives: dict[str, list[Columns]] = field(default_factory=lambda: defaultdict(list))  # by group
    matches: list[Columns] = field(default_factory=list)
    infos: list[tuple[LifeKey, LastInfo]] = field(default_factory=list)  # the info of an episode has no group
    decisions: dict[LifeKey, list[CsvRow]] = field(default_factory=dict)

    def series(self) -> Metrics:
        """Counts and shares as numbers, and whatever is to be averaged as a `Series`."""
        episodes, everyone = joined(self.episodes), joined([part for parts in self.lives.values() for part in parts])
        capped = (everyone if self.by_lives else episodes)["capped"]
        series = {"episodes": len(episodes["episode"]), "capped": int(capped.sum())}
        series |= _life_series(_series(episodes, "return"), everyone)
        for name in named_groups(self.lives):
            of_group = _life_series(_series(episodes, f"return/{name}", episodes[f"absent/{name}"] == 0), self.of(name))
            series |= {f"{name}/{key}": value for key, value in of_group.items()}
        series |= _match_series(joined(self.matches)) if self.matches else {}
        series = with_stats(series, {name: _series(episodes, STAT + name) for name in stat_names(episodes)})
        infos, groups = with_sums([info for _, info in self.infos]), named_groups(self.lives)
        places = [
            info._replace(numbers=dict.fromkeys(info.numbers, life.episode))
            for (life, _), info in zip(self.infos, infos, strict=True)
        ]
        numbers, values = by_name(places, groups), by_name(infos, groups)
        return with_stats(series, {name: Series(np.array(numbers[name]), np.array(values[name])) for name in values})

    def result(self, with_intervals: bool = True) -> Metrics:
        result: Metrics = {}
        for name, value in self.series().items():
            if isinstance(value, Series):
                result |= estimate(value).named(name) if with_intervals else {name: value.mean}
            else:
                result[name] = value
        return result

    def of(self, group: str) -> Columns:
        return joined(self.lives[group])


def joined(parts: list[Columns]) -> Columns:
    """A group that appeared late earned nothing in the episodes before."""
    return {key: np.concatenate([part.get(key, np.zeros(len(part["episode"]))) for part in parts]) for key in parts[-1]}


def stat_names(episodes: Columns) -> list[str]:
    return [key.removeprefix(STAT) for key in episodes if key.startswith(STAT)]


def _series(columns: Columns, key: str, where: np.ndarray | slice = slice(None)) -> Series:
    return Series(columns["episode"][where], columns[key][where])


def _life_series(episode_returns: Series, lives: Columns) -> Metrics:
    series: Metrics = {}
    is_cut = lives["truncated"]
    for kind, where in {"": np.ones_like(is_cut), "ended_": ~is_cut, "cut_": is_cut}.items():
        series[f"{kind}lives"] = int(where.sum())
        series.setdefault("episode_return", episode_returns)
        series |= {kind + key: _series(lives, key, where) for key in ("life_return", "life_length")}
    return series


def _match_series(matches: Columns) -> Metrics:
    """Over all matches, and then by the team that the policy played."""
    side, series = matches["side"], Metrics()
    for prefix, where in {"": side == side, **{f"team_{team}/": side == team for team in np.unique(side)}}.items():
        scores = matches["result"][where]
        series |= {f"{prefix}matches": len(scores), f"{prefix}score": _series(matches, "result", where)}
        shares = {"wins": scores > 0.5, "draws": scores == 0.5, "losses": scores < 0.5}
        series |= {prefix + key: float(flags.mean()) if len(scores) else None for key, flags in shares.items()}
    return series


def note_decisions(
    sample: Sample, spec: GroupSpec, trajectory: Trajectory, episodes: np.ndarray, ticks: np.ndarray, born: np.ndarray
) -> None:
    """Of one group's lives whose `born` is not 0. A reward is all, own and team, up to the life's next decision."""
    group, team_reward = jax.device_get((trajectory.groups[spec.name], trajectory.world.team_reward))
    parts = {name: group.decision.obs[name] for name in spec.actor_inputs}
    parts |= split(spec.action_space, jax.device_get(spec.actions.for_env(group.decision.choice.action)), "action")
    parts["mask"] = group.decision.mask.astype(int)
    for place in zip(*np.nonzero(born), strict=True):
        time, world, slot = place
        rows = sample.decisions.setdefault(LifeKey(episodes[time, world], born[place], spec.name, slot), [])
        if group.presence.acting[place]:
            rows.append(
                {"tick": ticks[time, world], "reward": np.float32(0)}
                | _cells({name: part[place] for name, part in parts.items()})
            )
        if rows:
            rows[-1]["reward"] += group.outcome.reward[place] + team_reward[time, world, group.presence.team[place]]
            for name, costs in group.outcome.costs.items():
                rows[-1][INFO + name] = rows[-1].get(INFO + name, 0) + costs[place]


def _cells(parts: Mapping[str, np.ndarray]) -> CsvRow:
    return {
        f"{name}[{index}]" if part.ndim else name: value
        for name, part in parts.items()
        for index, value in enumerate(part.ravel())
    }
