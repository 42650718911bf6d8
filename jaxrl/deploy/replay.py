"""A stored run back in its worlds, as evaluation, video and timelines need it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any

import jax

from jaxrl.config.schema import Config
from jaxrl.config.stored import as_stored
from jaxrl.deploy.opponent import Opponent, read_rival
from jaxrl.envs.registry import config_and_env, open_worlds
from jaxrl.envs.worlds import Worlds
from jaxrl.errors import ConfigError
from jaxrl.policy.model import RandomModel, build_models, learning
from jaxrl.rollout.collector import PlayersFor
from jaxrl.rollout.players import Players
from jaxrl.runtime.devices import find_device, use_compilation_cache
from jaxrl.slots.spec import WorldSpec
from jaxrl.storage.policies import check_fits, read_policies, stored_spaces, weights_from
from jaxrl.storage.run_config import config_source

TICK_CAP = 10_000  # for an episode, unless env.max_episode_ticks is set


def checked_count(number: Any) -> int:
    if isinstance(number, bool) or not isinstance(number, Real) or not float(number) >= 1 or number % 1:
        raise ConfigError(f"A number of episodes, lives or ticks must be a whole number of at least 1, not {number!r}.")
    return int(float(number))


@dataclass(frozen=True)
class Replay:
    config: Config
    worlds: Worlds
    players_for: PlayersFor


@contextmanager
def replaying(
    run_dir: str | os.PathLike[str],
    env: Any,
    overrides: Mapping[str, Any],
    most_worlds: int,
    *,
    best: bool = False,
    deterministic: bool = False,
    against: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
    rendered: bool = False,
) -> Iterator[Replay]:
    checkpoint, arrays = read_policies(run_dir, best)
    # A run trained on a GPU must still open on a laptop.
    config, env = config_and_env(config_source(checkpoint.path), env, {"platform": "auto", **overrides})
    config = (
        as_stored(config)
        .unstaggered()
        .with_env(
            max_episode_ticks=config.env.max_episode_ticks or TICK_CAP,
            num_envs=min(config.env.num_envs, most_worlds),
            workers=config.env.workers if most_worlds > 1 else 0,
        )
    )
    rival = None if against is None else read_rival(against)
    use_compilation_cache()
    with (
        jax.default_device(find_device(config.platform)),
        open_worlds(config, env, stored_spaces(checkpoint), rendered) as worlds,
    ):
        first_spec = worlds.spec
        models = build_models(first_spec, config)
        trained = learning(models)
        check_fits(checkpoint, trained, unused=models.keys() - trained.keys())
        weights = jax.device_put(weights_from(arrays, trained))
        own_code = [config.env.id, *(name for model in trained.values() for name in model.config.users_code)]
        trusted = None if trust_code else own_code
        opponent = None if against is None else Opponent(rival, first_spec, worlds.count, trusted)

        @cache
        def players_for(spec: WorldSpec) -> Players:
            """A group that training never met plays at random."""
            unmet = {name: RandomModel(group) for name, group in spec.groups.items() if name not in trained}
            fitted = models if spec is first_spec else build_models(spec, config)
            players = Players(spec, fitted | unmet, weights, deterministic=deterministic)
            return opponent.joins(players) if opponent else players

        yield Replay(config, worlds, players_for)
