"""Which episodes and lives an evaluation counts.

Taking the first N to finish would favour short ones. So each world's quota is fixed beforehand, and it is
filled by the first to begin, however long they then take.
"""

from collections import defaultdict
from typing import Any

import jax
import numpy as np

from jaxrl.rollout.summary import Metrics, named_groups, with_stats
from jaxrl.rollout.tally import Tally
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.slots.spec import WorldSpec


class Scorer:
    """Counts `wanted` episodes with all their lives or, `by_lives`, that many lives."""

    def __init__(self, spec: WorldSpec, worlds: int, wanted: int, by_lives: bool, seed: int) -> None:
        self._by_lives = by_lives
        self._quota = wanted // worlds + (np.arange(worlds) < wanted % worlds)
        self._group_names = list(spec.groups)
        self._group_of_slot = np.repeat(np.arange(len(spec.groups)), [g.capacity for g in spec.groups.values()])
        self._enrolled = np.zeros((worlds, len(self._group_of_slot)), bool)  # the slot's present life counts
        self._lives_begun = np.zeros(worlds, int)
        self._episodes_ended = np.zeros(worlds, int)
        self._lives: dict[str, list[np.ndarray]] = defaultdict(list)
        self._episodes: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
        self._rng = np.random.default_rng(seed)
        self.idle_ticks = 0  # since a counted life was last alive

    @property
    def finished(self) -> bool:
        progress = self._lives_begun if self._by_lives else self._episodes_ended
        return bool((progress >= self._quota).all() and not self._enrolled.any())

    def add(self, trajectory: Trajectory, sums: Tally) -> None:
        events = {name: (group.presence.born, group.outcome) for name, group in trajectory.groups.items()}
        events, world, sums = jax.device_get((events, trajectory.world, sums))

        def all_slots(field: Any) -> np.ndarray:
            return np.concatenate([field(name) for name in self._group_names], axis=-1)

        ordinal = self._episodes_ended + np.cumsum(world.done, axis=0) - world.done  # of each tick's episode
        self._episodes_ended += world.done.sum(0)
        counted = self._count_lives(all_slots(lambda g: events[g][0]), all_slots(lambda g: events[g][1].ended), ordinal)
        self._lives["group"].append(self._group_of_slot[np.nonzero(counted)[2]])
        self._lives["life_return"].append(all_slots(lambda g: sums.groups[g].life_return)[counted])
        self._lives["life_length"].append(all_slots(lambda g: sums.groups[g].life_length)[counted])
        cut = all_slots(lambda g: events[g][1].truncated) & np.asarray(world.timed_out)[..., None]
        self._lives["capped"].append(cut[counted])
        columns = {("", "ordinal"): ordinal, ("", "capped"): world.timed_out, ("return", ""): sums.episode_return()}
        columns |= {("", "quota"): np.broadcast_to(self._quota, ordinal.shape)}
        columns |= {("return", name): sums.episode_return(name) for name in named_groups(self._group_names)}
        columns |= {("stat", name): values for name, values in world.stats.items()}
        for key, values in columns.items():
            self._episodes[key].append(values[world.done])

    def result(self) -> Metrics:
        lives = {key: np.concatenate(parts) for key, parts in self._lives.items()}
        episodes = {key: np.concatenate(parts) for key, parts in self._episodes.items()}
        # Counting lives, the episodes are as many of each world's first as all worlds have finished.
        kept = episodes["", "ordinal"] < (self._episodes_ended.min() if self._by_lives else episodes["", "quota"])
        capped = lives["capped"] if self._by_lives else episodes["", "capped"][kept]
        result: Metrics = {"episodes": int(kept.sum()), "capped": int(capped.sum())}
        for name in ["", *named_groups(self._group_names)]:
            own = lives["group"] == self._group_names.index(name) if name else slice(None)
            figures = {"lives": len(lives["group"][own])} | _estimate("episode_return", episodes["return", name][kept])
            figures |= _estimate("life_return", lives["life_return"][own]) | _estimate(
                "life_length", lives["life_length"][own]
            )
            result |= {f"{name}/{key}" if name else key: value for key, value in figures.items()}
        for (kind, name), values in episodes.items():
            if kind == "stat":
                result = with_stats(result, _estimate(name, values[kept]))
        return result

    def _count_lives(self, born: np.ndarray, ended: np.ndarray, ordinal: np.ndarray) -> np.ndarray:
        """`[time, world, slot]`: where a life that counts has ended."""
        counted = np.zeros_like(ended)
        for time in range(len(born)):
            self._enrolled |= (
                self._admit(born[time]) if self._by_lives else born[time] & (ordinal[time] < self._quota)[:, None]
            )
            self.idle_ticks = 0 if self._enrolled.any() else self.idle_ticks + 1
            counted[time] = self._enrolled & ended[time]
            self._enrolled &= ~ended[time]
        return counted

    def _admit(self, born: np.ndarray) -> np.ndarray:
        """As many of this tick's newborn as each quota has room for, drawn by lot and not by slot."""
        places = np.where(born, self._rng.random(born.shape), 2).argsort(axis=1).argsort(axis=1)
        admitted = born & (places < (self._quota - self._lives_begun)[:, None])
        self._lives_begun += admitted.sum(axis=1)
        return admitted


def _estimate(name: str, values: np.ndarray) -> Metrics:
    """The mean and its standard error, or None where there are too few values or they are not finite."""
    values = values.astype(np.float64) if np.isfinite(values).all() else values[:0]
    return {
        name: float(values.mean()) if len(values) else None,
        f"{name}_stderr": float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else None,
    }
