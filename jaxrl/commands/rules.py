"""Keys that follow the world and the budget, where a config leaves them unset. docs/results.md has the ablations."""

import math
from typing import Any

from jaxrl.commands.sizing import fewer
from jaxrl.config.schema import Config
from jaxrl.envs.host.worlds import PythonWorlds
from jaxrl.envs.worlds import Worlds
from jaxrl.policy.inputs import CNN, plan_inputs
from jaxrl.slots.spec import GroupSpec, WorldSpec

_WORLDS, _MINIBATCH, _STEPS = 16, 512, 1_000_000  # of Python worlds, and the budget beyond which both grow
_MOST_GROWTH, _FEWEST_WORLDS, _MOST_TURNS = 4, 8, 8
_FEW_DIMENSIONS, _LEAST_STD = 2, 0.2
# A policy that is its own opponent has to go on making mistakes, or it forgets how to punish them. Those mistakes are
# noise in the game's result, so a move is judged more by the position that it leads to.
_FOR_GAMES = {"ppo.entropy_coef": 0.2, "ppo.entropy_coef_schedule": "constant", "ppo.gae_lambda": 0.7}


def ruled_keys(config: Config, worlds: Worlds, processes: int) -> dict[str, Any]:
    """By their dotted names. An ML-Agents file has defaults of its own."""
    if config.mlagents:
        return {}
    keys = _for_python(config, worlds, processes) if isinstance(worlds, PythonWorlds) else {}
    groups = [group for name, group in worlds.spec.groups.items() if not config.is_fixed(name)]
    if keys or any(_sees_images(config, group) for group in groups):  # beside their cost, Muon's is small
        keys["ppo.optimizer"] = "muon"
    if (dimensions := max((group.actions.continuous_size for group in groups), default=0)) > _FEW_DIMENSIONS:
        # The noise of all joints together stays the same. With more, a body is thrown over and learns to move so.
        std = config.network.initial_std * math.sqrt(_FEW_DIMENSIONS / dimensions)
        keys["network.initial_std"] = max(round(std, 2), _LEAST_STD)
    if worlds.spec.takes_turns and worlds.spec.num_teams > 1 and len(groups) == len(worlds.spec.groups):
        keys |= _FOR_GAMES
    return {name: value for name, value in keys.items() if not config.is_set(name)}


def ticks_a_decision(spec: WorldSpec) -> int:
    return min(spec.slots, _MOST_TURNS) if spec.takes_turns else 1


def _for_python(config: Config, worlds: PythonWorlds, processes: int) -> dict[str, Any]:
    """Their decisions are dear and few, so updates are more frequent and learn more from each."""
    growth = min(1 << max((config.total_steps // _STEPS).bit_length() - 1, 0), _MOST_GROWTH)
    to_be_busy = processes * max(2 * config.env.workers, 1)  # a worker has a world in each of two lanes
    count = max(fewer(growth * _WORLDS, worlds), _FEWEST_WORLDS, to_be_busy)
    keys = {} if worlds.is_given else {"env.num_envs": count}
    if worlds.spec.takes_turns:  # or each agent would have only a few decisions before its return is left to the critic
        keys["ppo.rollout_length"] = config.ppo.rollout_length * ticks_a_decision(worlds.spec)
    return keys | {"ppo.minibatch_size": growth * _MINIBATCH, "ppo.epochs": 4}


def _sees_images(config: Config, group: GroupSpec) -> bool:
    return any(part.form == CNN for part in plan_inputs(group, config.for_group(group.name).network).values())
