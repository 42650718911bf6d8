"""Measuring a trained policy in fresh worlds."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from jaxrl.deploy.replay import TICK_CAP, checked_count, replaying
from jaxrl.deploy.scoring import Scorer
from jaxrl.envs.worlds import Worlds
from jaxrl.errors import ConfigError
from jaxrl.rollout.collector import PlayersFor
from jaxrl.rollout.play import play
from jaxrl.rollout.summary import Metrics, with_stats

DEFAULT_EPISODES = 100
_ROLLOUT_LENGTH = 32


def evaluate(
    run_dir: str | os.PathLike[str],
    *,
    episodes: int | None = None,
    lives: int | None = None,
    deterministic: bool = False,
    best: bool = False,
    against: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
    env: Any = None,
    **overrides: Any,
) -> dict[str, Any]:
    """Play a run's policy, and return the mean and standard error (`NAME_stderr`) of each figure.

    Args:
        run_dir: The run folder, or one of its checkpoints.
        episodes: How many episodes to count (default 100).
        lives: Count this many lives instead, for a world whose episodes are long or never end.
        deterministic: Take the most likely actions instead of drawing them.
        best: Take the best policy by `checkpoint.best_by`, instead of the latest.
        against: `"random"`, another run's folder or a checkpoint. It plays the other teams, while this
            run's policy takes each side in turn.
        trust_code: Let the opponent import an encoder or a memory from a file that this run does not name.
        env: As for `train`. It is needed if the run's world was a Python object.
        **overrides: Config keys, as for `train`.
    """
    if episodes is not None and lives is not None:
        raise ConfigError("Count either episodes or lives, not both.")
    wanted = checked_count(next(number for number in (lives, episodes, DEFAULT_EPISODES) if number is not None))
    options: dict[str, Any] = {"best": best, "deterministic": deterministic, "against": against}
    with replaying(run_dir, env, overrides, wanted, trust_code=trust_code, **options) as replay:
        return score(replay.worlds, replay.players_for, replay.config.seed, wanted, lives is not None)


def rounds(run_dir: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Iterator[Metrics]:
    """Play on without end, and give the figures of a hundred lives at a time."""
    with replaying(run_dir, None, overrides, DEFAULT_EPISODES) as replay:
        yield from _scores(replay.worlds, replay.players_for, replay.config.seed, DEFAULT_EPISODES, by_lives=True)


def score(worlds: Worlds, players_for: PlayersFor, seed: int, wanted: int, by_lives: bool) -> Metrics:
    return next(_scores(worlds, players_for, seed, wanted, by_lives))


def _scores(worlds: Worlds, players_for: PlayersFor, seed: int, wanted: int, by_lives: bool) -> Iterator[Metrics]:
    rollouts = play(worlds, players_for, seed, _ROLLOUT_LENGTH)
    while True:
        scorer = Scorer(worlds.spec.rule.index(worlds.count), wanted, by_lives, seed)
        for trajectory, sums in rollouts:
            scorer.add(trajectory, sums, worlds.last_infos())
            if scorer.finished or (by_lives and scorer.idle_ticks > TICK_CAP):  # no one may ever be born again
                break
        yield with_stats(scorer.result(), worlds.take_stats())
