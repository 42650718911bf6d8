"""The sizes of a run of JAX worlds whose config gives none.

The schema's defaults suit a CPU, and would leave an accelerator idle. There the rollout and the minibatch grow by one
factor, the *scale*, but only as far as leaves the run about as many gradient steps as the default one has.
"""

import math
from collections.abc import Sequence
from typing import Any

from jaxrl.commands.memory import estimate_bytes
from jaxrl.config.schema import Config
from jaxrl.envs.jax.worlds import JaxWorlds
from jaxrl.envs.worlds import Worlds
from jaxrl.runtime.backend import backend
from jaxrl.training.setup import Setup

_DEFAULTS = Config()
_FULL_SCALE, _FULL_STEPS = 32, 30_000_000  # what fills one accelerator, and a budget that suits that
_ROLLOUT_LENGTH = 32  # ticks come one after another, so wide and short is quicker
_SLOTS_A_WORLD = 4  # worlds that have more are fewer
_MEMORY_SHARE = 0.25  # the estimate does not see what a world or an encoder allocates


def sized(config: Config, worlds: JaxWorlds, devices: Sequence[Any], memory: int) -> Config:
    """`memory` is that of one device, in bytes."""

    def fits(candidate: Config) -> bool:
        setup = Setup.of(worlds.with_count(candidate.env.num_envs), candidate, devices)
        return estimate_bytes(setup, setup.collector.layout.each) <= _MEMORY_SHARE * memory

    if _gives_a_size(config) or not backend().is_accelerator:
        return config
    budget = config.total_steps if "total_steps" in config.model_fields_set else _FULL_STEPS
    most = min(_FULL_SCALE * budget // _FULL_STEPS, _FULL_SCALE * len(devices))
    candidates = (_scaled(config, 2**power, worlds) for power in reversed(range(1, most.bit_length())))
    return next(filter(fits, candidates), config)


def fewer(count: int, worlds: Worlds) -> int:
    """A number of worlds, halved for each doubling of their slots."""
    return count >> round(math.log2(max(worlds.spec.slots / _SLOTS_A_WORLD, 1)))


def describe_sizes(config: Config) -> str:
    return (
        f"env.num_envs={config.env.num_envs} ppo.rollout_length={config.ppo.rollout_length} "
        f"ppo.minibatch_size={config.ppo.minibatch_size} total_steps={config.total_steps}"
    )


def _gives_a_size(config: Config) -> bool:
    """The three belong together, so one that is given leaves the others at their defaults."""
    of_ppo = config.ppo.model_fields_set.union(*(group.ppo for group in config.groups.values()))
    return "num_envs" in config.env.model_fields_set or bool(of_ppo & {"rollout_length", "minibatch_size"})


def _scaled(config: Config, scale: int, worlds: Worlds) -> Config:
    count = scale * _DEFAULTS.env.num_envs * _DEFAULTS.ppo.rollout_length // _ROLLOUT_LENGTH
    keys = {
        "env.num_envs": max(fewer(count, worlds), _DEFAULTS.env.num_envs),
        "ppo.rollout_length": _ROLLOUT_LENGTH,
        "ppo.minibatch_size": scale * _DEFAULTS.ppo.minibatch_size,
    }
    budget = {} if "total_steps" in config.model_fields_set else {"total_steps": scale * _FULL_STEPS // _FULL_SCALE}
    return config.with_keys(keys).model_copy(update=budget)
