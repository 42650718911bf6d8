"""From worlds and players to a `Sample`, and which episodes and lives it counts.

Taking the first N to finish would favour short ones. So each world's quota is fixed beforehand, and it is
filled by the first to begin, however long they then take. Worlds that share a numbering share a quota.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial

import jax
import numpy as np

from jaxrl.arrays.packed import pad_to
from jaxrl.envs.infos import LastInfo
from jaxrl.envs.jax.worlds import JaxWorlds
from jaxrl.envs.worlds import Worlds
from jaxrl.evaluation.replay import cases_repeat
from jaxrl.evaluation.sample import STAT, Columns, LifeKey, Sample, note_decisions
from jaxrl.rollout.collector import PlayersFor
from jaxrl.rollout.episode_stats import EpisodeStats, match_results
from jaxrl.rollout.play import RolloutRunner, Rollouts
from jaxrl.rollout.trajectory import Trajectory

TICK_CAP = 10_000  # for an episode, unless env.max_episode_ticks is set
_ROLLOUT_LENGTH = 32


class Scorer:
    """Adds to `sample` `wanted` episodes with all their lives, or that many lives. It numbers them from `first`."""

    def __init__(self, sample: Sample, worlds: Worlds, wanted: int, seed: int, first: int = 0) -> None:
        self._sample, self._worlds, self._first = sample, worlds, first
        self._index, self._by_lives = worlds.spec.rule.index(worlds.count), sample.by_lives
        count = len(self._index.ended)
        self._quota = wanted // count + (np.arange(count) < wanted % count)
        self._since: dict[str, np.ndarray] = {}  # [world, slot] the first tick of the present life if it counts, or 0
        self._lives_begun = np.zeros(count, int)
        self._episode_ticks = np.zeros(worlds.count, int)
        self._rng = np.random.default_rng(seed)
        self._ticks = self._idle_ticks = 0  # in all, and since a counted life was last alive

    def fill(self, rollouts: Rollouts) -> None:
        """Play until the quotas are full, and every life that counts has ended."""
        for trajectory, sums in rollouts:
            self._add(trajectory, sums)
            is_full = ((self._lives_begun if self._by_lives else self._index.ended) >= self._quota).all()
            if is_full and not any(since.any() for since in self._since.values()):
                break
            if self._by_lives and self._idle_ticks > TICK_CAP:  # no one may ever be born again
                break
        if self._by_lives:  # the episodes are as many of each world's first as all worlds have finished
            most = self._index.ended.min()
            self._sample.episodes = [_rows_of(part, part["nth"] < most) for part in self._sample.episodes]

    def _add(self, trajectory: Trajectory, sums: EpisodeStats) -> None:
        (born, outcomes, births), episodes, matches = jax.device_get(_events(trajectory, sums))
        nth = self._index.number(episodes["done"], births, np.any([flags.any(-1) for flags in born.values()], axis=0))
        number = self._first + nth * len(self._quota) + np.arange(nth.shape[1]) % len(self._quota)
        counts = self._by_lives | (nth < self._quota)
        since = self._counted_since(born, {name: outcomes[name].ended for name in born}, nth)
        ticks, infos = self._ticks_in_episodes(episodes["done"], births), list(self._worlds.last_infos())
        for name, outcome in outcomes.items():
            where, stats = (since[name] > 0) & outcome.ended, jax.device_get(sums.groups[name])
            time, world, slot = np.nonzero(where)
            self._sample.lives[name].append(
                {"episode": number[time, world], "born": since[name][where], "slot": slot}
                | {"life_return": stats.life_return[where], "life_length": stats.life_length[where]}
                | {"truncated": outcome.truncated[where]}
                | {"capped": outcome.truncated[where] & episodes["capped"][time, world]}
            )
            for at in np.argwhere(where).tolist() if stats.costs and not self._worlds.has_infos else ():
                blank = LastInfo({}, at[1], name, at[2], 0, str(at[2]), outcome.truncated[*at], at[0])
                infos.append(blank._replace(sums={cost: float(sums[*at]) for cost, sums in stats.costs.items()}))
            if self._sample.keeps_decisions:
                note_decisions(self._sample, self._worlds.spec.groups[name], trajectory, number, ticks, since[name])
        for info in infos:
            place = info.time, info.world, info.slot
            tick = since[info.group][place] if info.group else 0
            if tick if info.group else counts[place[:2]]:
                self._sample.infos.append((LifeKey(number[place[:2]], tick, info.group, info.slot), info))
        self._sample.episodes.append(_rows_of(episodes | {"nth": nth, "episode": number}, episodes["over"] & counts))
        if matches:
            ended = matches["ended"] & counts & ~self._is_all_fixed(sums)
            self._sample.matches.append(_rows_of(matches | {"episode": number}, ended))

    def _ticks_in_episodes(self, done: np.ndarray, births: np.ndarray) -> np.ndarray:
        """`[time, world]`, from 0. The step in which a vectorised environment only resets is not counted."""
        ticks = np.zeros(done.shape, int)
        self._episode_ticks = np.pad(self._episode_ticks, (0, done.shape[1] - len(self._episode_ticks)))
        for time, is_over in enumerate(done):
            ticks[time] = np.where(births[time] & self._worlds.is_vectorised, 0, self._episode_ticks)
            self._episode_ticks = np.where(is_over, 0, ticks[time] + 1)
        return ticks

    def _is_all_fixed(self, sums: EpisodeStats) -> np.ndarray:
        """`[time, world]`: the policy's side has had only fixed groups, so its result says nothing about the policy."""
        took_part = np.array([np.asarray(stats.teams).any(-1) for stats in sums.groups.values()])
        is_fixed = np.array([name in self._sample.fixed for name in sums.groups])
        return took_part[is_fixed].any(0) & ~took_part[~is_fixed].any(0)

    def _counted_since(self, born: Columns, ended: Columns, nth: np.ndarray) -> Columns:
        """By group, `[time, world, slot]`: the first tick of the life that is there, from 1, or 0 if none counts."""
        before = pad_to(self._since, {name: np.zeros(flags.shape[1:], int) for name, flags in born.items()})
        since, births, ends = (np.concatenate([arrays[name] for name in born], -1) for arrays in (before, born, ended))
        by_tick = np.zeros(ends.shape, int)
        for time, newborn in enumerate(births):
            self._ticks += 1
            admitted = self._admit(newborn) if self._by_lives else newborn & (nth[time] < self._quota)[:, None]
            since[admitted] = self._ticks
            self._idle_ticks = 0 if since.any() else self._idle_ticks + 1
            by_tick[time] = since
            since[ends[time]] = 0
        cuts = np.cumsum([flags.shape[-1] for flags in born.values()])[:-1]
        self._since = dict(zip(born, np.split(since, cuts, axis=-1), strict=True))
        return dict(zip(born, np.split(by_tick, cuts, axis=-1), strict=True))

    def _admit(self, born: np.ndarray) -> np.ndarray:
        """As many of this tick's newborn as each quota has room for, drawn at random, not by slot."""
        shape, born = born.shape, born.reshape(len(self._quota), -1)
        places = np.where(born, self._rng.random(born.shape), 2).argsort(axis=1).argsort(axis=1)
        admitted = born & (places < (self._quota - self._lives_begun)[:, None])
        self._lives_begun += admitted.sum(axis=1)
        return admitted.reshape(shape)


def _rows_of(columns: Columns, where: np.ndarray) -> Columns:
    return {key: rows[where] for key, rows in columns.items()}


@jax.jit
def _events(trajectory: Trajectory, sums: EpisodeStats) -> tuple[tuple[Columns, Columns, jax.Array], Columns, Columns]:
    """The births and outcomes on the policy's side, and where anyone is born; then columns of `[time, world]`."""
    groups, world = trajectory.learner_side().groups, trajectory.world
    births = jax.numpy.stack([group.presence.born.any(-1) for group in trajectory.groups.values()]).any(0)
    born = {name: group.presence.born for name, group in groups.items()}
    over = trajectory.episodes(group.teams for group in sums.groups.values())
    episodes = {"done": world.done, "over": over, "capped": world.timed_out, "return": sums.episode_return()}
    for name, group in sums.groups.items():
        episodes |= {
            f"return/{name}": sums.episode_return(name),
            f"absent/{name}": ~trajectory.episodes_of(group.teams),
        }
    episodes |= {STAT + name: values for name, values in world.stats.items()}
    matches = {}
    if trajectory.matchups:
        ended, result = match_results(trajectory, sums)
        matches = {"ended": ended, "result": result, "side": trajectory.matchups.side}
    return (born, {name: group.outcome for name, group in groups.items()}, births), episodes, matches


class Evaluator:
    """It compiles once, and can be reused for players who differ only in their weights."""

    def __init__(
        self, worlds: Worlds, keeps_decisions: bool = False, jit: Callable = jax.jit, fixed: Collection[str] = ()
    ) -> None:
        """`fixed` names the groups that the config gives to other players."""
        self._worlds, self._new_sample = worlds, partial(Sample, keeps_decisions=keeps_decisions, fixed=fixed)
        # `has_fixed_cases` reads the decisions in Python worlds.
        self._playing = RolloutRunner(worlds, _ROLLOUT_LENGTH, keeps_decisions or worlds.is_python, jit)

    def has_fixed_cases(self, players_for: PlayersFor, seed: int, wanted: int) -> bool:
        """Whether the seed decides those episodes. A JAX world is a pure function, and a Python world is tried."""
        if not (self._worlds.has_cases and self._worlds.is_python):
            return self._worlds.has_cases
        return cases_repeat(partial(self._playing.rollouts, players_for, seed), wanted, self._worlds.count)

    def compile_ahead(self, players_for: PlayersFor) -> None:
        """For `episodes`, if the worlds are JAX's."""
        if isinstance(self._worlds, JaxWorlds):
            self._playing.compile_ahead(players_for)

    def episodes(self, players_for: PlayersFor, seed: int, wanted: int) -> Sample:
        """The first `wanted` of the seed's test set, a batch at a time, if the worlds can play given cases."""
        worlds, sample = self._worlds, self._new_sample(by_lives=False)
        size = worlds.count if worlds.has_cases else wanted
        for first in range(0, wanted, size):
            batch = range(first, min(first + size, wanted))
            rollouts = self._playing.rollouts(players_for, seed, batch if worlds.has_cases else None)
            Scorer(sample, worlds, len(batch), seed, first).fill(rollouts)
        return sample

    def lives(self, players_for: PlayersFor, seed: int, wanted: int) -> Iterator[Sample]:
        """One sample after another, while the worlds play on."""
        rollouts = self._playing.rollouts(players_for, seed)
        while True:
            sample = self._new_sample(by_lives=True)
            Scorer(sample, self._worlds, wanted, seed).fill(rollouts)
            yield sample
