"""Playing without learning, as evaluation and `check` do."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import count

import jax

from jaxrl.arrays.resizing import grown
from jaxrl.envs.worlds import Worlds
from jaxrl.policy.model import Weights
from jaxrl.rollout.collector import EVALUATION_STREAM, Conditions, Feed, PlayersFor, PlayState
from jaxrl.rollout.episode_stats import EpisodeStats, accumulate
from jaxrl.rollout.factory import collector_for
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.runtime.devices import jit_for_once
from jaxrl.slots.faults import Faults, raise_first

_Carry = tuple[PlayState | None, EpisodeStats, jax.Array]


def play(worlds: Worlds, players_for: PlayersFor, seed: int, length: int) -> Iterator[tuple[Trajectory, EpisodeStats]]:
    """Rollouts of `length` ticks without end, each with its statistics after every tick. The last lessons apply."""
    collector, players = collector_for(worlds, length), players_for(worlds.spec)
    root, conditions = jax.random.fold_in(jax.random.key(seed), EVALUATION_STREAM), Conditions(None, players.opponents)

    @jax.jit
    def rollout(
        weights: Mapping[str, Weights], carry: _Carry, feed: Feed
    ) -> tuple[_Carry, Trajectory, EpisodeStats, Faults]:
        state, stats, key = carry
        key, now = jax.random.split(key)
        state, trajectory, faults = collector.collect(state, replace(players, weights=weights), now, feed)
        stats, sums = accumulate(stats, trajectory)
        return (state, stats, key), trajectory, sums, faults

    collector.open([seed, EVALUATION_STREAM], conditions)
    state, faults = jit_for_once(partial(collector.reset, players))(jax.random.fold_in(root, 2), conditions)
    raise_first(faults)
    stats, spec, key = None, None, root
    for number in count():
        feed = collector.prepare(players_for, jax.random.fold_in(root, number), conditions)
        if spec is not worlds.spec:
            spec = worlds.spec
            stats = grown(stats, jax.eval_shape(partial(EpisodeStats.zeros, spec, worlds.count)))
        (state, stats, key), trajectory, sums, faults = rollout(players.weights, (state, stats, key), feed)
        raise_first(faults)
        yield trajectory, sums
