"""Keys that follow the world, the budget and the device, where a config leaves them unset.

docs/learning.md lists the rules and their reasons. An ML-Agents file has defaults of its own.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import jax
import numpy as np

from jaxrl.config.schema import Config
from jaxrl.envs.jax.worlds import JaxWorlds
from jaxrl.envs.worlds import Worlds
from jaxrl.launch.memory import estimate_bytes, memory_of
from jaxrl.policy.inputs import CNN, plan_inputs
from jaxrl.rollout.play import play
from jaxrl.rollout.players import random_players
from jaxrl.runtime import cluster
from jaxrl.runtime.backend import backend
from jaxrl.runtime.devices import find_device, find_devices
from jaxrl.slots.spec import GroupSpec, WorldSpec
from jaxrl.training.setup import Setup

_PYTHON_WORLDS, _PYTHON_MINIBATCH = 16, 512
_MIN_WORLDS, _MAX_TURNS = 8, 8
_FEW_DIMENSIONS, _MIN_STD = 2, 0.2
# Every state shares one std, which a constant bonus would keep wide to the end.
_FOR_CONTINUOUS = {"ppo.entropy_coef": 0.01, "ppo.entropy_coef_schedule": "linear"}
# A policy that is its own opponent has to go on making mistakes, or it forgets how to punish them. Those mistakes are
# noise in the game's result, so a move is judged more by the position that it leads to.
_FOR_GAMES = {"ppo.entropy_coef": 0.2, "ppo.entropy_coef_schedule": "constant", "ppo.gae_lambda": 0.7}
_LINEAR_MEMORIES = ("mingru", "traces")
_MAX_ROW, _PROBE_WORLDS, _PROBE_TICKS = 256, 4, 64
_MIN_ROWS = 4  # in a minibatch
_DEFAULTS = Config()
_FULL_SCALE, _FULL_STEPS = 32, 30_000_000  # what fills one accelerator, and a budget that suits that
_ROLLOUT_LENGTH = 32  # ticks come one after another, so many worlds and a short rollout are quicker
_SLOTS_PER_WORLD = 4  # with more slots than this, a run takes fewer worlds
_MEMORY_SHARE = 0.25  # the estimate does not see what a world or an encoder allocates


@dataclass
class WorldProbe:
    """What the rules can ask about worlds that are open and have not started. The members of a sweep share one."""

    worlds: Worlds
    config: Config  # that they were opened with

    @cached_property
    def row_length(self) -> int:
        """Twice the age below which most decisions are made in random play, so that few lives are cut in two."""
        ages, rollouts = [1.0], _MAX_ROW * _ticks_per_decision(self.worlds.spec) // _PROBE_TICKS
        with cluster.propagate_errors():
            if spare := self.worlds.spare(self.config.for_playing(_PROBE_WORLDS)):
                with closing(spare):
                    for trajectory, sums in islice(play(spare, random_players, 0, _PROBE_TICKS), rollouts):
                        for name, group in trajectory.groups.items():
                            lengths = np.asarray(sums.groups[name].life_length)
                            ages += lengths[np.asarray(group.presence.acting)].tolist()
        return cluster.largest_of_all([1 << math.ceil(math.log2(2 * np.quantile(ages, 0.9)))])[0]


def with_world_keys(config: Config, probe: WorldProbe) -> Config:
    if config.mlagents:
        return config
    keys = world_keys(config, probe.worlds, cluster.process_count())
    if any(network.memory in _LINEAR_MEMORIES for network in config.networks):
        keys |= _long_row_keys(config.with_keys(keys), probe, config.is_set("ppo.rollout_length"))
    return config.with_defaults(keys)


def world_keys(config: Config, worlds: Worlds, processes: int) -> dict[str, object]:
    keys = _python_keys(config, worlds, processes) if worlds.is_python else {}
    groups = [group for name, group in worlds.spec.groups.items() if not config.is_fixed(name)]
    dimensions = max((group.actions.continuous_size for group in groups), default=0)
    # Muon magnifies a gradient's weak directions, which are only noise where few decisions are rewarded.
    if (worlds.is_python and dimensions) or any(_sees_images(config, group) for group in groups):
        keys["ppo.optimizer"] = "muon"
    if dimensions:
        keys |= _FOR_CONTINUOUS
    if dimensions > _FEW_DIMENSIONS:
        # The noise of all joints together stays the same. With more, a body keeps falling, and learns to move that way.
        std = config.network.initial_std * math.sqrt(_FEW_DIMENSIONS / dimensions)
        keys["network.initial_std"] = max(round(std, 2), _MIN_STD)
    if worlds.spec.takes_turns and worlds.spec.num_teams > 1 and len(groups) == len(worlds.spec.groups):
        keys |= _FOR_GAMES
    return {name: value for name, value in keys.items() if not config.is_set(name)}


def _python_keys(config: Config, worlds: Worlds, processes: int) -> dict[str, object]:
    """Decisions are expensive in Python worlds, so updates are more frequent and learn more from each."""
    keys: dict[str, object] = {"ppo.minibatch_size": _PYTHON_MINIBATCH, "ppo.epochs": 4}
    if worlds.is_resizable:
        keys["env.num_envs"] = max(_for_slots(_PYTHON_WORLDS, worlds), _min_worlds(config, processes))
    if worlds.spec.takes_turns:  # or each agent would have only a few decisions before its return is left to the critic
        keys["ppo.rollout_length"] = config.ppo.rollout_length * _ticks_per_decision(worlds.spec)
    return keys


def _long_row_keys(config: Config, probe: WorldProbe, keeps_rollout: bool) -> dict[str, int]:
    """No gradient crosses into an earlier rollout, so a rollout is as long as a row, in proportionally fewer worlds."""
    ppo, count, length = config.ppo, config.env.num_envs, config.ppo.sequence_length
    if not config.is_set("ppo.sequence_length"):
        length = max(length, min(probe.row_length, ppo.rollout_length if keeps_rollout else _MAX_ROW, _MAX_ROW))
    ticks = max(ppo.rollout_length, 0 if keeps_rollout else length * _ticks_per_decision(probe.worlds.spec))
    keys = {
        "ppo.sequence_length": length,
        "ppo.rollout_length": ticks,
        "ppo.minibatch_size": max(ppo.minibatch_size, _MIN_ROWS * length),
    }
    if probe.worlds.is_resizable:
        fewest = min(count, _min_worlds(config, cluster.process_count()))
        keys["env.num_envs"] = max(count * ppo.rollout_length // ticks, fewest)
    return keys


def with_sizes(config: Config, probe: WorldProbe) -> Config:
    if probe.worlds.is_vectorised and backend().is_accelerator:
        return _sized_for_batch(config, probe.worlds)
    if not isinstance(probe.worlds, JaxWorlds):
        return config
    megabytes = -cluster.largest_of_all([-(memory_of(find_device(config.platform)) >> 20)])[0]  # the least of all
    return sized(config, probe.worlds, find_devices(config.platform, config.devices), megabytes << 20)


def sized(config: Config, worlds: JaxWorlds, devices: Sequence[jax.Device], memory: int) -> Config:
    """The schema's defaults suit a CPU, and would leave an accelerator idle. `memory` is one device's, in bytes.

    On an accelerator the rollout and the minibatch grow by one factor, the *scale*, but only as far as leaves the run
    about as many gradient steps as the default one has.
    """

    def fits(candidate: Config) -> bool:
        setup = Setup.of(worlds.spare(candidate), candidate, devices)
        return estimate_bytes(setup, setup.collector.layout.each) <= _MEMORY_SHARE * memory

    if _gives_a_size(config) or not backend().is_accelerator:
        return config
    budget = config.total_steps if config.is_set("total_steps") else _FULL_STEPS
    most = min(_FULL_SCALE * budget // _FULL_STEPS, _FULL_SCALE * len(devices))
    candidates = (_scaled(config, 2**power, worlds) for power in reversed(range(1, most.bit_length())))
    return next(filter(fits, candidates), config)


def _sized_for_batch(config: Config, worlds: Worlds) -> Config:
    """On an accelerator the minibatch, and a pool's number of worlds, grow as far as the budget allows."""
    if config.is_set("ppo.minibatch_size") or config.is_set("ppo.rollout_length"):
        return config
    scale = min(_FULL_SCALE * config.total_steps // _FULL_STEPS, _FULL_SCALE)
    keys = {"env.num_envs": 2 * _PYTHON_WORLDS * scale} if worlds.is_resizable else {}
    count = config.with_defaults(keys).env.num_envs if worlds.is_resizable else worlds.count
    scale = min(scale, count // (2 * _PYTHON_WORLDS))
    sizes = {"ppo.rollout_length": _ROLLOUT_LENGTH, "ppo.minibatch_size": scale * _PYTHON_MINIBATCH}
    return config.with_defaults(keys | sizes) if scale > 1 else config


def with_overlap(config: Config, worlds: Worlds) -> Config:
    """Off where each rollout has to wait for the update before it: lessons and opponents follow its results."""
    has_lessons = any(len(lessons) > 1 for lessons in config.env.params.values())
    is_possible = worlds.is_python and not (has_lessons or config.self_play.enabled) and cluster.process_count() == 1
    return config.with_keys({"ppo.overlap": False}) if config.ppo.overlap and not is_possible else config


def with_precision(config: Config) -> Config:
    """The device's precision, unless JAX has been asked for matrix products of a certain precision."""
    if jax.config.values["jax_default_matmul_precision"]:
        return config
    return config.with_defaults({"network.precision": backend().precision})


def _gives_a_size(config: Config) -> bool:
    """The three belong together, so one that is given leaves the others at their defaults."""
    of_ppo = config.ppo.model_fields_set.union(*(group.ppo for group in config.groups.values()))
    return config.is_set("env.num_envs") or bool(of_ppo & {"rollout_length", "minibatch_size"})


def _scaled(config: Config, scale: int, worlds: Worlds) -> Config:
    count = scale * _DEFAULTS.env.num_envs * _DEFAULTS.ppo.rollout_length // _ROLLOUT_LENGTH
    keys = {
        "env.num_envs": max(_for_slots(count, worlds), _DEFAULTS.env.num_envs),
        "ppo.rollout_length": _ROLLOUT_LENGTH,
        "ppo.minibatch_size": scale * _DEFAULTS.ppo.minibatch_size,
        "total_steps": scale * _FULL_STEPS // _FULL_SCALE,
    }
    return config.with_defaults(keys)


def _for_slots(count: int, worlds: Worlds) -> int:
    """A number of worlds, halved for each doubling of their slots."""
    return count >> round(math.log2(max(worlds.spec.slots / _SLOTS_PER_WORLD, 1)))


def _min_worlds(config: Config, processes: int) -> int:
    """To stay busy, each worker needs a world in each of the two lanes."""
    return max(_MIN_WORLDS, processes * max(2 * config.env.workers, 1))


def _ticks_per_decision(spec: WorldSpec) -> int:
    return min(spec.slots, _MAX_TURNS) if spec.takes_turns else 1


def _sees_images(config: Config, group: GroupSpec) -> bool:
    return any(part.form == CNN for part in plan_inputs(group, config.for_group(group.name).network).values())
