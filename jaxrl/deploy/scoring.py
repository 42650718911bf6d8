"""Which episodes and lives an evaluation counts.

Taking the first N to finish would favour short ones. So each world's quota is fixed beforehand, and it is
filled by the first to begin, however long they then take. Worlds that share a numbering share a quota.
"""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxrl.arrays.resizing import grown
from jaxrl.envs.host.infos import LastInfo, by_name
from jaxrl.rollout.episode_stats import EpisodeStats, match_results
from jaxrl.rollout.summary import Metrics, named_groups, with_stats
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.slots.episodes import EpisodeIndex

Columns = dict[Any, Any]  # of arrays


class Scorer:
    """Counts `wanted` episodes with all their lives or, `by_lives`, that many lives."""

    def __init__(self, index: EpisodeIndex, wanted: int, by_lives: bool, seed: int) -> None:
        self._index, self._by_lives, worlds = index, by_lives, len(index.ended)
        self._quota = wanted // worlds + (np.arange(worlds) < wanted % worlds)
        self._enrolled: dict[str, np.ndarray] = {}  # [world, slot] the slot's present life counts
        self._lives_begun = np.zeros(worlds, int)
        self._lives: dict[str, list[Columns]] = {}  # by group, then by rollout
        self._episodes: list[Columns] = []
        self._matches: list[Columns] = []
        self._infos: list[LastInfo] = []
        self._rng = np.random.default_rng(seed)
        self.idle_ticks = 0  # since a counted life was last alive

    @property
    def finished(self) -> bool:
        progress = self._lives_begun if self._by_lives else self._index.ended
        return bool((progress >= self._quota).all()) and not any(enrolled.any() for enrolled in self._enrolled.values())

    def add(self, trajectory: Trajectory, sums: EpisodeStats, infos: Iterable[LastInfo] = ()) -> None:
        ours = jax.jit(_events)(trajectory)
        (born, outcomes, births), world, sums = jax.device_get((ours, trajectory.world, sums))
        episode = self._index.number(world.done, births, np.any([flags.any(-1) for flags in born.values()], axis=0))
        counted = self._count_lives(born, {name: outcomes[name].ended for name in born}, episode)
        for name, where in counted.items():
            stats, capped = sums.groups[name], outcomes[name].truncated & world.timed_out[..., None]
            lives = {"life_return": stats.life_return, "life_length": stats.life_length, "capped": capped}
            self._lives.setdefault(name, []).append({key: values[where] for key, values in lives.items()})
        episodes: Columns = {"episode": episode, "in_quota": episode < self._quota, "capped": world.timed_out}
        episodes |= {("return", name): sums.episode_return(name) for name in [None, *born]}
        present = {name: np.asarray(trajectory.episodes_of(group.teams)) for name, group in sums.groups.items()}
        episodes |= {("absent", name): ~ends for name, ends in present.items()}
        episodes |= {("stat", name): values for name, values in world.stats.items()}
        # An episode's own info has no group and no slot.
        counts = counted | {"": np.expand_dims(self._by_lives | episodes["in_quota"], -1)}
        self._infos += [info for info in infos if counts[info.group][info.time, info.world, info.slot]]
        over = np.asarray(trajectory.episodes(group.teams for group in sums.groups.values()))
        self._episodes.append({key: values[over] for key, values in episodes.items()})
        if trajectory.matchups:
            ended, result = jax.device_get(jax.jit(match_results)(trajectory, sums))
            counted = ended & (self._by_lives | episodes["in_quota"])
            self._matches.append({"result": result[counted], "side": np.asarray(trajectory.matchups.side)[counted]})

    def result(self) -> Metrics:
        episodes = _joined(self._episodes)
        # Counting lives, the episodes are as many of each world's first as all worlds have finished.
        kept = episodes["episode"] < self._index.ended.min() if self._by_lives else episodes["in_quota"]
        episodes = {key: values[kept] for key, values in episodes.items()}
        everyone = _joined([part for parts in self._lives.values() for part in parts])
        capped = (everyone if self._by_lives else episodes)["capped"]
        result: Metrics = {"episodes": int(kept.sum()), "capped": int(capped.sum())}
        result |= _figures(episodes["return", None], everyone)
        for name in named_groups(self._lives):
            of_group = _figures(episodes["return", name][episodes["absent", name] == 0], _joined(self._lives[name]))
            result |= {f"{name}/{key}": value for key, value in of_group.items()}
        result |= _match_figures(self._matches) if self._matches else {}
        for key in [key for key in episodes if key[0] == "stat"]:
            result = with_stats(result, _estimate(key[1], episodes[key]))
        for name, values in by_name(self._infos, named_groups(self._lives)).items():
            result = with_stats(result, _estimate(name, np.array(values)))
        return result

    def _count_lives(self, born: Columns, ended: Columns, episode: np.ndarray) -> Columns:
        """By group, `[time, world, slot]`: where a life that counts has ended."""
        before = grown(self._enrolled, {name: flags[0] for name, flags in born.items()})
        enrolled, births, ends = (np.concatenate([flags[name] for name in born], -1) for flags in (before, born, ended))
        counted = np.zeros_like(ends)
        for time, newborn in enumerate(births):
            enrolled |= self._admit(newborn) if self._by_lives else newborn & (episode[time] < self._quota)[:, None]
            self.idle_ticks = 0 if enrolled.any() else self.idle_ticks + 1
            counted[time] = enrolled & ends[time]
            enrolled &= ~ends[time]
        cuts = np.cumsum([flags.shape[-1] for flags in born.values()])[:-1]
        self._enrolled = dict(zip(born, np.split(enrolled, cuts, axis=-1), strict=True))
        return dict(zip(born, np.split(counted, cuts, axis=-1), strict=True))

    def _admit(self, born: np.ndarray) -> np.ndarray:
        """As many of this tick's newborn as each quota has room for, drawn by lot and not by slot."""
        shape, born = born.shape, born.reshape(len(self._quota), -1)
        places = np.where(born, self._rng.random(born.shape), 2).argsort(axis=1).argsort(axis=1)
        admitted = born & (places < (self._quota - self._lives_begun)[:, None])
        self._lives_begun += admitted.sum(axis=1)
        return admitted.reshape(shape)


def _events(trajectory: Trajectory) -> tuple[Columns, Columns, jax.Array]:
    """The births and outcomes on the policy's side, and `[time, world]` where anyone is born."""
    groups = trajectory.own_side().groups
    births = jax.numpy.stack([group.presence.born.any(-1) for group in trajectory.groups.values()]).any(0)
    born = {name: group.presence.born for name, group in groups.items()}
    return born, {name: group.outcome for name, group in groups.items()}, births


def _joined(parts: list[Columns]) -> Columns:
    """A group that appeared late earned nothing in the episodes before."""
    return {key: np.concatenate([part.get(key, np.zeros(len(part["capped"]))) for part in parts]) for key in parts[-1]}


def _figures(episode_returns: np.ndarray, lives: Columns) -> Metrics:
    figures: Metrics = {"lives": len(lives["capped"])} | _estimate("episode_return", episode_returns)
    return figures | _estimate("life_return", lives["life_return"]) | _estimate("life_length", lives["life_length"])


def _match_figures(parts: list[Columns]) -> Metrics:
    """Over all matches, and then by the team that the policy played."""
    result, side = (np.concatenate([part[key] for part in parts]) for key in ("result", "side"))
    figures: Metrics = {}
    for prefix, scores in {"": result, **{f"team_{team}/": result[side == team] for team in np.unique(side)}}.items():
        figures |= {f"{prefix}matches": len(scores)} | _estimate(f"{prefix}score", scores)
        shares = {"wins": scores > 0.5, "draws": scores == 0.5, "losses": scores < 0.5}
        figures |= {prefix + key: float(flags.mean()) if len(scores) else None for key, flags in shares.items()}
    return figures


def _estimate(name: str, values: np.ndarray) -> Metrics:
    """The mean and its standard error, or None where there are too few values or they are not finite."""
    values = values.astype(np.float64) if np.isfinite(values).all() else values[:0]
    return {
        name: float(values.mean()) if len(values) else None,
        f"{name}_stderr": float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else None,
    }
