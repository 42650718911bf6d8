"""Measuring a trained policy in fresh worlds."""

import os
from collections.abc import Callable
from functools import cache
from numbers import Integral
from typing import Any

import jax

from jaxrl.config.runtime import find_device, use_compilation_cache
from jaxrl.deploy.opponent import Opponent
from jaxrl.deploy.scoring import Scorer
from jaxrl.envs.registry import Worlds, config_and_env, open_worlds
from jaxrl.errors import ConfigError
from jaxrl.policy.model import RandomModel, build_models, learning
from jaxrl.rollout.play import play
from jaxrl.rollout.players import Players
from jaxrl.rollout.summary import Metrics
from jaxrl.slots.spec import WorldSpec
from jaxrl.storage.policies import check_fits, read_policies, stored_spaces, weights_from
from jaxrl.storage.run_folder import CONFIG_FILE

DEFAULT_EPISODES = 100
TICK_CAP = 10_000  # for an episode, unless env.max_episode_ticks is set
_ROLLOUT_LENGTH = 32


def evaluate(
    run_dir: str | os.PathLike[str],
    *,
    episodes: int | None = None,
    lives: int | None = None,
    deterministic: bool = False,
    best: bool = False,
    against: str | os.PathLike[str] | None = None,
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
        env: As for `train`. It is needed if the run's world was a Python object.
        **overrides: Config keys, as for `train`.
    """
    if episodes is not None and lives is not None:
        raise ConfigError("Count either episodes or lives, not both.")
    wanted = next(number for number in (lives, episodes, DEFAULT_EPISODES) if number is not None)
    if not isinstance(wanted, Integral) or wanted < 1:
        raise ConfigError(f"The number of episodes or lives must be a whole number of at least 1, not {wanted!r}.")
    checkpoint, arrays = read_policies(run_dir, best)
    # A run trained on a GPU must still open on a laptop.
    config, env = config_and_env(checkpoint.run_dir / CONFIG_FILE, env, {"platform": "auto"} | overrides)
    config = config.with_env(
        max_episode_ticks=config.env.max_episode_ticks or TICK_CAP, num_envs=min(config.env.num_envs, int(wanted))
    )
    use_compilation_cache()
    with (
        jax.default_device(find_device(config.platform)),
        open_worlds(config, env, stored_spaces(checkpoint)) as worlds,
    ):
        first_spec = worlds.spec
        models = build_models(first_spec, config)
        trained = learning(models)
        check_fits(checkpoint, trained, unused=models.keys() - trained.keys())
        weights = jax.device_put(weights_from(arrays, trained))
        opponent = None if against is None else Opponent(against, worlds.spec, worlds.count)

        @cache
        def players_for(spec: WorldSpec) -> Players:
            """A group that training never met plays at random."""
            unmet = {name: RandomModel(group) for name, group in spec.groups.items() if name not in trained}
            own = models if spec is first_spec else build_models(spec, config)
            players = Players(spec, own | unmet, weights, deterministic=deterministic)
            return opponent.joins(players) if opponent else players

        return score(worlds, players_for, config.seed, int(wanted), lives is not None)


def score(
    worlds: Worlds,
    players_for: Callable[[WorldSpec], Players],
    seed: int,
    wanted: int,
    by_lives: bool,
) -> Metrics:
    scorer = Scorer(worlds.count, wanted, by_lives, seed)
    for trajectory, sums in play(worlds, players_for, seed, _ROLLOUT_LENGTH):
        scorer.add(trajectory, sums)
        if scorer.finished or (by_lives and scorer.idle_ticks > TICK_CAP):  # no one may ever be born again
            break
    return scorer.result()
