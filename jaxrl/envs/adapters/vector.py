"""Vectorised environments: Gymnasium's, EnvPool's and PufferLib's. Their arrays are passed on whole."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from jaxrl.envs.adapters.gymnasium import AGENT, STEP, stacked
from jaxrl.envs.adapters.world import Agent, ArrayReport, TickReport, World, WorldBatch, close_env, unpack
from jaxrl.envs.infos import columns_in
from jaxrl.errors import ConfigError, ContractError, import_extra, suggest
from jaxrl.slots.plain import MASK_KEY, is_a, mask_in

_SEEDS = 2**24  # simulators in C add to a seed, and multiply it


def envpool_factory(name: str) -> Callable[..., object]:
    envpool = import_extra("envpool", "envpool")
    if name not in envpool.list_all_envs():
        raise ConfigError(f"EnvPool has no environment '{name}'. {suggest(name, envpool.list_all_envs())}")
    return partial(envpool.make, name, env_type="gymnasium")


def is_vector(env: object) -> bool:
    return is_a(env, "VectorEnv") or _is_puffer(env)


def vector_batch(env: Any, remake: Callable[..., object] | None) -> WorldBatch:
    return _PufferBatch(env) if _is_puffer(env) else _VectorBatch(env, remake)


def _is_puffer(env: object) -> bool:
    return all(hasattr(env, name) for name in ("async_reset", "single_observation_space", "num_agents"))


class _AnyWorld(World):
    """It stands for each of a vectorised environment's worlds, to tell their spaces."""

    kind = "a vectorised environment"
    can_rest = False

    def reset(self, seed: int | None) -> TickReport:
        return TickReport(waiting=(AGENT,))

    def spaces(self, agent: Agent) -> tuple[Any, Any]:
        return self.env.single_observation_space, self.env.single_action_space

    def declared_agents(self) -> Iterable[Agent]:
        return (AGENT,)


class _VectorBatch(WorldBatch):
    """`remake(num_envs=, seed=)` is for a pool, which takes those two only as it is made."""

    has_arrays = True

    def __init__(self, env: Any, remake: Callable[..., object] | None) -> None:
        super().__init__([_AnyWorld(env)])
        self._env, self._remake = env, remake
        self.vector_size, self.is_resizable, inner = env.num_envs, remake is not None, env.unwrapped
        # `metadata` may be shared with the class, and so be overwritten by an environment that was built later.
        mode = getattr(inner, "autoreset_mode", env.metadata.get("autoreset_mode"))
        self._mode = getattr(mode, "value", mode)
        self._masks: Callable[[], Any] = lambda: None
        if not hasattr(inner, "call"):
            if owner := next((layer for layer in self.worlds[0].layers() if hasattr(layer, "action_masks")), None):
                self._masks = lambda: masks() if callable(masks := owner.action_masks) else masks
        elif _worlds_have_masks(inner):
            self._masks = lambda: stacked(list(inner.call("action_masks")))

    def reset_arrays(self, indices: list[int], seed: int | None) -> tuple[Any, Any]:
        if self._remake and seed is not None:
            close_env(self._env)
            self._env = self.worlds[0].env = self._remake(num_envs=len(indices), seed=seed % _SEEDS)
        obs, info = unpack(self._env.reset(seed=None if self._remake else seed), "reset", "obs, info")
        return obs, self._mask(obs, info, np.zeros(len(indices), bool))

    def step_arrays(self, indices: list[int], actions: Any) -> ArrayReport:
        obs, reward, terminated, truncated, info = unpack(self._env.step(actions), "step", STEP)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        ended, cut = terminated | truncated, np.flatnonzero(truncated & ~terminated).tolist()
        finals = _entry(info, "final_obs", "final_observation")
        # An environment that declares no mode either predates the modes or has the default one.
        mode = self._mode or ("NextStep" if finals is None else "SameStep")
        mask, entries = self._mask(obs, info, ended & (mode != "SameStep")), columns_in(info, len(ended))
        if mode == "NextStep" or not ended.any():
            return ArrayReport(obs, mask, reward, terminated, truncated, ~ended, entries)
        if mode == "SameStep":
            final = ([], []) if finals is None else (cut, [finals[index] for index in cut])
            if (last := _entry(info, "final_info")) is not None:  # the rest of `info` is then the new episodes'
                of_ended = columns_in(last, len(ended))
                entries = {
                    name: np.where(ended, of_ended.get(name, np.nan), entries.get(name, np.nan))
                    for name in {**entries, **of_ended}
                }
        else:
            final = (indices, copy.deepcopy(obs)) if cut else ([], [])
            reward, masks = np.array(reward), _rows(mask, ended)
            obs, info = self._env.reset(options={"reset_mask": ended.copy()})
            mask = stacked(
                [
                    new if over else old
                    for over, old, new in zip(ended, masks, _rows(self._mask(obs, info, ~ended), ended))
                ]
            )
        return ArrayReport(obs, mask, reward, terminated, truncated, np.ones_like(ended), entries, final=final)

    def _mask(self, obs: object, info: Any, may_lack: np.ndarray) -> Any:
        if may_lack.all():
            return None
        if (path := self.worlds[0].mask_path) and isinstance(info, list) and path.startswith("info."):
            return [None if is_idle else mask_in(obs, one, path) for one, is_idle in zip(info, may_lack)]
        if path:
            return _without_flags(mask_in(obs, info, path))
        if isinstance(obs, dict) and MASK_KEY in obs:
            return obs[MASK_KEY]
        mask = _entry(info, MASK_KEY)
        if mask is None:
            return self._masks()
        given = info.get(f"_{MASK_KEY}") if isinstance(info, dict) else None
        if given is not None and not given.all():
            return [_row(mask, index) if is_given else None for index, is_given in enumerate(given)]
        return _without_flags(mask)


def _without_flags(mask: Any) -> Any:
    """An info has `_KEY` beside each key, and keeps what it cannot stack in an array of objects."""
    if isinstance(mask, dict):
        return {key: _without_flags(part) for key, part in mask.items() if str(key)[0] != "_"}
    return list(mask) if getattr(mask, "dtype", None) == np.dtype(object) else mask


def _worlds_have_masks(env: Any) -> bool:
    """Asking an asynchronous environment for what it lacks kills its workers."""
    if hasattr(env, "envs"):
        return any(hasattr(layer, "action_masks") for layer in _AnyWorld(env.envs[0]).layers())
    return hasattr(env, "autoreset_mode") and all(env.call("has_wrapper_attr", "action_masks"))


def _entry(info: Any, *keys: str) -> Any:
    """What the worlds have under one of the `keys`. `info` is a dict of arrays, or a list of dicts."""
    if isinstance(info, dict):
        return next((info[key] for key in keys if key in info), None)
    return next(([one.get(key) for one in info] for key in keys if any(key in one for one in info)), None)


def _row(batch: Any, index: int) -> Any:
    if isinstance(batch, dict):
        return {key: _row(part, index) for key, part in batch.items() if str(key)[0] != "_"}
    if isinstance(batch, tuple):
        return tuple(_row(part, index) for part in batch)
    return batch[index].copy() if isinstance(batch[index], np.ndarray) else batch[index]


def _rows(batch: Any, like: np.ndarray) -> list[Any]:
    return [None if batch is None else _row(batch, index) for index in range(len(like))]


class _PufferBatch(WorldBatch):
    """Each agent's row is a world, since PufferLib does not tell which rows play together."""

    has_arrays = True

    def __init__(self, env: Any) -> None:
        super().__init__([_AnyWorld(env)])
        self._env, self.vector_size = env, env.num_agents
        if getattr(env, "agents_per_batch", env.num_agents) != env.num_agents:
            raise ContractError("This PufferLib environment steps only some worlds at a time. Leave out batch_size.")
        if getattr(env.driver_env, "is_obs_emulated", False) and env.single_observation_space.dtype == np.uint8:
            raise ContractError("PufferLib packs these observations into bytes. Give the environment that it wraps.")

    def reset_arrays(self, indices: list[int], seed: int | None) -> tuple[Any, Any]:
        self._env.async_reset((seed or 0) % _SEEDS)
        return self._env.recv()[0], None

    def step_arrays(self, indices: list[int], actions: Any) -> ArrayReport:
        self._env.send(actions)
        obs, reward, terminated, truncated, *_, present = self._env.recv()
        terminated, truncated, present = (np.array(flags, bool) for flags in (terminated, truncated, present))
        if self._env.emulated:  # it resets on the next step
            return ArrayReport(obs, None, reward, terminated, truncated, present & ~(terminated | truncated), {})
        return ArrayReport(obs, None, reward, terminated, truncated, present, {}, final=([], []))
