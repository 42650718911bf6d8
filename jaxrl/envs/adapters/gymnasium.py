"""Gymnasium environments as worlds of one agent, stepped one by one or stacked into arrays."""

from __future__ import annotations

import copy
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.config.references import import_module
from jaxrl.envs.adapters.world import Agent, ArrayReport, TickReport, World, WorldBatch, unpack
from jaxrl.envs.infos import columns_of, entries_in
from jaxrl.errors import ConfigError, ContractError, import_extra, suggest
from jaxrl.slots.plain import Index, mask_in

if TYPE_CHECKING:
    from jaxrl.envs.adapters.world import Actions

AGENT = "agent"
STEP = "obs, reward, terminated, truncated, info"


def factory(name: str) -> Callable[..., object]:
    """`name` is `ID`, or `module:ID` where importing the module registers it. gym stands in if it alone is there."""
    has_only_gym = not importlib.util.find_spec("gymnasium") and importlib.util.find_spec("gym")
    library = import_extra("gym" if has_only_gym else "gymnasium", "gymnasium")
    module, _, env_id = name.rpartition(":")
    if module:
        import_module(module)
    registry = getattr(library.envs.registry, "env_specs", library.envs.registry)
    versions = [key for key in registry if env_id in (key, key.rpartition("-v")[0])]
    if not versions:
        hint = "" if module else " If a package registers it, write gymnasium:PACKAGE:ID."
        raise ConfigError(f"Gymnasium has no environment '{env_id}'. {suggest(env_id, registry)}{hint}")
    latest = max(versions, key=lambda key: (len(key), key))
    if has_only_gym:
        return partial(library.make, latest)
    # The trainer checks all that Gymnasium's checker does, with clearer messages.
    return partial(library.make, portable(registry[latest]), disable_env_checker=True)


def portable(spec: Any) -> Any:
    """Replace an entry point in `__main__` with the class itself, since a worker has another `__main__`."""
    module, _, name = str(spec.entry_point).partition(":")
    return with_entry(spec, getattr(sys.modules[module], name)) if module == "__main__" else spec


def with_entry(spec: Any, entry_point: object) -> Any:
    spec = copy.copy(spec)
    vars(spec)["entry_point"] = entry_point
    return spec


class GymnasiumWorld(World):
    kind = "a Gymnasium environment"
    _mask_owner: Any = None
    has_other_masks = False  # than those under `action_mask`

    def reset(self, seed: int | None) -> TickReport:
        obs, info = unpack(self.env.reset(seed=seed), "reset", "obs, info")
        if seed is not None:  # sb3-contrib's convention. Look for it after `reset`, which may be what sets it
            self._mask_owner = next((env for env in self.layers() if hasattr(env, "action_masks")), None)
            self.has_other_masks = self._mask_owner is not None or self.mask_path is not None
        return TickReport({AGENT: (obs, self.mask(obs, info))})

    def step(self, actions: Actions) -> TickReport:
        obs, reward, terminated, truncated, info = unpack(self.env.step(actions[AGENT]), "step", STEP)
        report = TickReport(rewards={AGENT: reward}, done=bool(terminated or truncated), infos={AGENT: info})
        if terminated:
            report.died = (AGENT,)
        elif truncated:
            report.truncated = {AGENT: obs}
        else:
            report.acting = {AGENT: (obs, self.mask(obs, info))}
        return report

    def spaces(self, agent: Agent) -> tuple[Any, Any]:
        return self.env.observation_space, self.env.action_space

    def declared_agents(self) -> Iterable[Agent]:
        return (AGENT,)

    def mask(self, obs: object, info: object) -> object:
        if (mask := mask_in(obs, info, self.mask_path)) is not None or self._mask_owner is None:
            return mask
        return masks() if callable(masks := self._mask_owner.action_masks) else masks


class StackedBatch(WorldBatch):
    """Each world's arrays are copied before the next world steps, as they may share them."""

    worlds: list[GymnasiumWorld]
    has_arrays = True

    def reset_arrays(self, indices: list[int], seed: int | None) -> tuple[Any, Any]:
        views = [copied(_blaming(index, self.worlds[index].reset, seed).acting[AGENT]) for index in indices]
        return stacked([obs for obs, _ in views]), stacked([mask for _, mask in views])

    def step_arrays(self, indices: list[int], actions: Any) -> ArrayReport:
        shown, masks, outcomes = [], [], []
        for index, action in zip(indices, _unstacked(actions)):
            world = self.worlds[index]
            result = world.env.step(action)
            if type(result) is not tuple or len(result) != 5:
                _blaming(index, unpack, result, "step", STEP)
            obs, reward, died, cut, info = result
            reward = reward if type(reward) is float else copied(reward)
            is_shown = not (died or (cut and obs is None))
            outcomes.append((reward, bool(died), bool(cut), is_shown, info and entries_in(info)))
            if is_shown:
                is_array = type(obs) is np.ndarray
                shown.append(obs.copy() if is_array else copied(obs))
                may_have_mask = not cut and (info or not is_array or world.has_other_masks)
                masks.append(copied(_blaming(index, world.mask, obs, info)) if may_have_mask else None)
        rewards, deaths, cuts, are_shown, infos = zip(*outcomes)
        terminated, truncated = np.array(deaths), np.array(cuts)
        ready, entries = ~(terminated | truncated), columns_of(infos)
        return ArrayReport(
            stacked(shown), stacked(masks), rewards, terminated, truncated, ready, entries, np.array(are_shown)
        )


class WorldFault(ContractError):
    """One world of a batch has broken the contract. The trainer knows its number and its tick."""

    index = 0  # in the batch


def _blaming(index: int, function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except ContractError as error:
        fault = WorldFault(str(error))
        fault.index = index
        raise fault from None


def stacked(rows: list[Any]) -> Any:
    """One array if they are all arrays of one shape, None if they are all None, and otherwise the list."""
    if not any(row is not None for row in rows):
        return None
    shapes = {row.shape if type(row) is np.ndarray else None for row in rows}
    return np.array(rows) if len(shapes) == 1 and None not in shapes else rows


def copied(value: Any) -> Any:
    kind = type(value)
    if kind is np.ndarray:
        return value.copy()
    if value is None or kind in (int, float, str, bool) or isinstance(value, np.generic):
        return value
    if isinstance(value, dict):
        return {key: copied(part) for key, part in value.items()}
    return kind(map(copied, value)) if kind in (tuple, list) else copy.copy(value)


def _unstacked(actions: Any) -> Iterable[Any]:
    if isinstance(actions, dict):
        return (dict(zip(actions, row)) for row in _unstacked(tuple(actions.values())))
    if isinstance(actions, tuple):
        return zip(*map(_unstacked, actions))
    if actions.ndim > 1:
        return actions
    return map(Index, actions.tolist()) if actions.dtype.kind in "iu" else map(np.array, actions)
