"""Rows that follow the lives' lengths, for the memories whose long rows are cheap."""

import math
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import islice

import numpy as np

from jaxrl.commands.rules import ticks_a_decision
from jaxrl.config.schema import Config
from jaxrl.envs.host.worlds import PythonWorlds
from jaxrl.envs.jax.worlds import JaxWorlds
from jaxrl.envs.worlds import Worlds
from jaxrl.rollout.play import play
from jaxrl.rollout.players import random_players
from jaxrl.runtime import cluster

_LINEAR = ("mingru", "traces")
_LONGEST, _WORLDS, _TICKS = 256, 4, 64
_FEWEST_ROWS, _FEWEST_WORLDS = 4, 8  # in a minibatch, and in a run


def has_long_rows(config: Config) -> bool:
    memories = [config.for_group(name).network.memory for name in config.groups]
    return not config.mlagents and any(memory in _LINEAR for memory in [config.network.memory, *memories])


def keys_for_rows(config: Config, worlds: Worlds, ticks_are_set: bool) -> dict[str, int]:
    """No gradient crosses into an earlier rollout, so that is as long as a row, in as many fewer worlds."""
    ppo, count, length = config.ppo, config.env.num_envs, config.ppo.sequence_length
    if not config.is_set("ppo.sequence_length"):
        length = max(length, min(_fitting_length(worlds), ppo.rollout_length if ticks_are_set else _LONGEST, _LONGEST))
    ticks = ppo.rollout_length if ticks_are_set else max(ppo.rollout_length, length * ticks_a_decision(worlds.spec))
    fewest = min(count, max(_FEWEST_WORLDS, cluster.process_count() * max(2 * config.env.workers, 1)))
    return {
        "ppo.sequence_length": length,
        "ppo.rollout_length": ticks,
        "ppo.minibatch_size": max(ppo.minibatch_size, _FEWEST_ROWS * length),
        "env.num_envs": max(count * ppo.rollout_length // ticks, fewest),
    }


def _fitting_length(worlds: Worlds) -> int:
    """Twice the age below which most decisions are made in random play, so that few lives are cut in two."""
    ages = [1.0]
    with cluster.together(), _a_few(worlds) as few:
        rollouts = _LONGEST * ticks_a_decision(worlds.spec) // _TICKS
        for trajectory, sums in islice(play(few, random_players, 0, _TICKS), rollouts) if few else ():
            for name, group in trajectory.groups.items():
                ages += np.asarray(sums.groups[name].life_length)[np.asarray(group.presence.acting)].tolist()
    return cluster.largest_of_all([1 << math.ceil(math.log2(2 * np.quantile(ages, 0.9)))])[0]


def _a_few(worlds: Worlds) -> AbstractContextManager[Worlds | None]:
    if not isinstance(worlds, PythonWorlds):
        return nullcontext(worlds.with_count(_WORLDS) if isinstance(worlds, JaxWorlds) else None)
    spare = worlds.spare()
    if not spare.is_given:
        spare.set_count(min(worlds.count, _WORLDS))
    return closing(spare)
