"""Measuring a trained policy in fresh worlds."""

import os
from numbers import Integral
from pathlib import Path
from typing import Any

import jax

from jaxrl.config.runtime import find_device, use_compilation_cache
from jaxrl.config.schema import Config
from jaxrl.deploy.scoring import Scorer
from jaxrl.envs.jax_worlds import JaxWorlds
from jaxrl.envs.registry import config_and_env, make_env
from jaxrl.errors import ConfigError
from jaxrl.policy.model import build_models
from jaxrl.rollout.play import Players, play
from jaxrl.rollout.summary import Metrics
from jaxrl.storage.checkpoints import open_latest
from jaxrl.storage.policies import BEST, LATEST, check_fits, read_weights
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
    env: Any = None,
    **overrides: Any,
) -> dict[str, Any]:
    """Play a run's policy, and return the mean and standard error (`NAME_stderr`) of each figure.

    Args:
        run_dir: The run folder.
        episodes: How many episodes to count (default 100).
        lives: Count this many lives instead, for a world whose episodes are long or never end.
        deterministic: Take the most likely actions instead of drawing them.
        best: Take the best policy by `checkpoint.best_by`, instead of the latest.
        env: As for `train`. It is needed if the run's world was a Python object.
        **overrides: Config keys, as for `train`.
    """
    if episodes is not None and lives is not None:
        raise ConfigError("Count either episodes or lives, not both.")
    wanted = next(number for number in (lives, episodes, DEFAULT_EPISODES) if number is not None)
    if not isinstance(wanted, Integral) or wanted < 1:
        raise ConfigError(f"The number of episodes or lives must be a whole number of at least 1, not {wanted!r}.")
    checkpoint = open_latest(Path(run_dir))
    # A run trained on a GPU must still open on a laptop.
    config, env = config_and_env(Path(run_dir) / CONFIG_FILE, env, {"platform": "auto"} | overrides)
    cap = config.env.max_episode_ticks or TICK_CAP
    config = config.model_copy(update={"env": config.env.model_copy(update={"max_episode_ticks": cap})})
    use_compilation_cache()
    with jax.default_device(find_device(config.platform)):
        worlds = JaxWorlds(make_env(config, env), config)
        models = build_models(worlds.spec, config)
        check_fits(checkpoint, models)
        weights = read_weights(checkpoint, models, BEST if best else LATEST)
        players = {name: (model, weights[name]) for name, model in models.items()}
        return score(worlds, players, config, int(wanted), lives is not None, deterministic)


def score(
    worlds: JaxWorlds, players: Players, config: Config, wanted: int, by_lives: bool, deterministic: bool
) -> Metrics:
    num_worlds = min(config.env.num_envs, wanted)
    scorer = Scorer(worlds.spec, num_worlds, wanted, by_lives, config.seed)
    for trajectory, sums in play(worlds, players, config.seed, num_worlds, _ROLLOUT_LENGTH, deterministic):
        scorer.add(trajectory, sums)
        if scorer.finished or (by_lives and scorer.idle_ticks > TICK_CAP):  # no one may ever be born again
            break
    return scorer.result()
