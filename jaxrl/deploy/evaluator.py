"""From worlds and players to a `Sample`."""

from collections.abc import Callable, Iterator

import jax

from jaxrl.deploy.sample import Sample
from jaxrl.deploy.scoring import Scorer
from jaxrl.envs.jax.worlds import JaxWorlds
from jaxrl.envs.worlds import Worlds
from jaxrl.rollout.collector import PlayersFor
from jaxrl.rollout.play import Playing, Rollouts
from jaxrl.runtime.programs import Keep

TICK_CAP = 10_000  # for an episode, unless env.max_episode_ticks is set
_ROLLOUT_LENGTH = 32


class Evaluator:
    """It can be used again, for players who differ only in their weights."""

    def __init__(self, worlds: Worlds, keeps_decisions: bool = False, jit: Callable = jax.jit) -> None:
        self._worlds, self._playing = worlds, Playing(worlds, _ROLLOUT_LENGTH, keeps_decisions, jit)

    def compile_ahead(self, players_for: PlayersFor, keep: Keep) -> None:
        """For `episodes`, if the worlds are JAX's."""
        if isinstance(self._worlds, JaxWorlds):
            self._playing.compile_ahead(players_for, keep)

    def episodes(self, players_for: PlayersFor, seed: int, wanted: int) -> Sample:
        """The first `wanted` of the seed's test set, a batch at a time, if the worlds can play given cases."""
        worlds, sample = self._worlds, Sample(by_lives=False)
        if not worlds.has_cases:
            self._fill(Scorer(sample, worlds, wanted, seed), self._playing.rollouts(players_for, seed))
            return sample
        for first in range(0, wanted, worlds.count):
            cases = range(first, min(first + worlds.count, wanted))
            self._fill(
                Scorer(sample, worlds, len(cases), seed, first), self._playing.rollouts(players_for, seed, cases)
            )
        return sample

    def lives(self, players_for: PlayersFor, seed: int, wanted: int) -> Iterator[Sample]:
        """One sample after another, while the worlds play on."""
        rollouts = self._playing.rollouts(players_for, seed)
        while True:
            sample = Sample(by_lives=True)
            self._fill(Scorer(sample, self._worlds, wanted, seed), rollouts, most_idle=TICK_CAP)
            yield sample

    def _fill(self, scorer: Scorer, rollouts: Rollouts, most_idle: float = float("inf")) -> None:
        for trajectory, sums in rollouts:
            scorer.add(trajectory, sums, self._worlds.last_infos())
            if scorer.finished or scorer.idle_ticks > most_idle:  # no one may ever be born again
                break
        scorer.close()
