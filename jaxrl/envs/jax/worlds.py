"""Many worlds of one `SlotEnv`: stepped together, reset when done, and checked against the contract."""

import copy
import inspect
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import chex
import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.arrays.packed import chunk_size, map_flagged, where_slots
from jaxrl.config.schema import Config
from jaxrl.config.validate import error_at
from jaxrl.envs.infos import SUM
from jaxrl.envs.jax.declaration import declared_spec
from jaxrl.envs.jax.foreign import LibraryWorld
from jaxrl.envs.params import ParamTable, WatchedParams
from jaxrl.envs.worlds import Worlds, rest_after
from jaxrl.errors import ConfigError, ContractError, suggest, users_code
from jaxrl.slots.actions import Action
from jaxrl.slots.contract import SlotEnv, TimeStep
from jaxrl.slots.events import Tick, View
from jaxrl.slots.faults import Flags, outcome_flags, view_flags
from jaxrl.slots.lifecycle import advance, first_views, share_rewards
from jaxrl.slots.plain import mask_in
from jaxrl.slots.reading import WorldStep, read_timestep
from jaxrl.slots.spec import SOLE_GROUP

if TYPE_CHECKING:
    from jax.extend.core import Jaxpr, JaxprEqn


class WorldsState(struct.PyTreeNode):
    """Every array leads with `[world]`."""

    env: chex.ArrayTree
    ticks: jax.Array  # since the episode began; below 0 while the world rests
    previous_ticks: jax.Array  # the previous episode's length, as `rest_after` returns it
    views: dict[str, View]
    lessons: jax.Array  # [param]
    draws: jax.Array  # [2, param] the episode's uniform and normal draws

    def with_lessons(self, lessons: chex.Array) -> "WorldsState":
        return self.replace(lessons=jnp.broadcast_to(lessons, self.lessons.shape))


class JaxWorlds(Worlds):
    """Building one traces the environment once, so every mistake of shape is reported before compiling."""

    resets_when_done = has_cases = is_resizable = True

    def __init__(self, env: SlotEnv, config: Config, kind: str = "a jaxrl.SlotEnv") -> None:
        self.env, self.kind = env, kind
        self.configure(config)
        self._by_group = isinstance(getattr(env, "capacity", None), Mapping)
        self._params, self._limits = ParamTable(config.env.params), tuple(config.limits)
        asked: set[str] = set()
        # Under `jit`, each of the user's functions is traced once however often it is used.
        self._env_reset = jax.jit(lambda key, params: _call(env, "reset", key, WatchedParams(params, asked)))
        self._env_step = jax.jit(lambda params, *rest: _call(env, "step", *rest, WatchedParams(params, asked)))
        key = jax.eval_shape(jax.random.key, 0)
        params = dict.fromkeys(self._params.names, jax.ShapeDtypeStruct((), jnp.float32))
        self.spec = declared_spec(env, config, lambda: jax.eval_shape(self._env_reset, key, params)[1].world_state)
        self.state_types = self._infer_state_types(key, params)
        _check_params(config, asked)
        first, _ = jax.eval_shape(self._reset_one, key, self._params.last)
        step, (_, tick, _, _) = jax.make_jaxpr(self._step_one, return_shape=True)(key, first, self._action_types())
        self.is_parallel = not _calls_python(step.jaxpr)
        self.spec = replace(self.spec, costs=tuple(next(iter(tick.outcomes.values())).costs))
        self.stat_names = (*tick.world.stats, *(name + SUM for name in self.spec.costs))

    def configure(self, config: Config) -> None:
        self.settings, self._ppo, self.count = config.env, config.ppo, config.env.num_envs

    def spare(self, config: Config) -> Self:
        worlds = copy.copy(self)
        worlds.configure(config)
        return worlds

    def with_count(self, count: int) -> Self:
        worlds = copy.copy(self)
        worlds.count = count
        return worlds

    def reset(self, key: jax.Array, count: int, lessons: chex.Array | None = None) -> tuple[WorldsState, Flags]:
        """`lessons` defaults to the last ones. Here and in `step`, `key` may be one key or one per world."""
        lessons = self._params.last if lessons is None else lessons
        return jax.vmap(self._reset_one, (0, None))(key if key.ndim else jax.random.split(key, count), lessons)

    def step(
        self, key: jax.Array, state: WorldsState, actions: dict[str, Action], is_last: bool = False
    ) -> tuple[WorldsState, Tick, Flags, Flags]:
        """One tick of every world. Also returns the fault flags of its outcome, and those of the views that follow.

        With `is_last`, a world stays empty once its episode has ended, so that no reset has to be compiled.
        """
        count = len(state.ticks)
        step_keys, reset_keys = (jax.vmap(jax.random.split)(key) if key.ndim else jax.random.split(key, (count, 2))).T
        stepped, tick, outcome_faults, view_faults = jax.vmap(self._step_one)(step_keys, state, actions)
        if not self.resets_when_done:
            return stepped, tick, outcome_faults, view_faults
        is_over, resting = tick.world.done, state.ticks < 0
        if self._ppo.stagger or is_last:  # a resting world's tick counts for nothing, and is undone by a reset
            world, outcome_faults = where_slots(~resting, (tick.world, outcome_faults), 0)
            tick, is_over = tick.replace(world=world), is_over | resting
        if is_last:
            views, view_faults = where_slots(~is_over, (stepped.views, view_faults), 0)
            idle = state.replace(ticks=jnp.full_like(state.ticks, -1))
            state = where_slots(is_over, idle, stepped).replace(views=views)
            return state, tick.replace(views=views), outcome_faults, view_faults
        # Few worlds end on any one tick, and a reset can cost as much as a step: reset only those.
        size = chunk_size(count, smallest_on_cpu=8)
        reset = jax.vmap(lambda inputs, _: self._reset_one(*inputs))
        with jax.named_scope("resets"):
            state, view_faults = map_flagged(reset, (reset_keys, state.lessons), (stepped, view_faults), is_over, size)
        if self._ppo.stagger:
            state = self._stagger(state, stepped, tick.world.done)
        return state, tick.replace(views=state.views), outcome_faults, view_faults

    def _stagger(self, state: WorldsState, stepped: WorldsState, done: jax.Array) -> WorldsState:
        """`state` is `stepped` after the resets."""
        worlds = jnp.arange(len(done), dtype=jnp.float32)
        rest, previous = rest_after(stepped.ticks, stepped.previous_ticks, worlds, self._ppo.rollout_length, jnp)
        ticks = jnp.where(done, -rest, stepped.ticks)
        views = {
            name: view.replace(
                presence=where_slots(ticks >= 0, view.presence, 0), unblocked=where_slots(ticks >= 0, view.unblocked, 0)
            )
            for name, view in state.views.items()
        }
        return state.replace(ticks=ticks, previous_ticks=jnp.where(done, previous, stepped.previous_ticks), views=views)

    def _reset_one(self, key: jax.Array, lessons: chex.Array) -> tuple[WorldsState, Flags]:
        draws = _draw_params(key, len(lessons))
        env_state, timestep = self._env_reset(key, self._param_values(lessons, draws))
        step = self._read(timestep)
        views = first_views(step, self.spec)
        zero = jnp.zeros((), jnp.int32)
        state = WorldsState(_cast(env_state, self.state_types), zero, zero, views, lessons, draws)
        return state, view_flags(step, views, self.spec, self.settings.on_empty_mask == "allow")

    def _step_one(
        self, key: jax.Array, state: WorldsState, actions: dict[str, Action]
    ) -> tuple[WorldsState, Tick, Flags, Flags]:
        params = self._param_values(state.lessons, state.draws)
        env_state, timestep = self._env_step(params, key, state.env, self._for_env(actions))
        step = self._read(timestep)
        step = self._with_limited_costs(step, env_state)
        if name := self.settings.duration:
            if name not in step.stats:
                raise ConfigError(
                    f"env.duration is '{name}', but the world's infos and stats hold {list(step.stats)}. A SlotEnv "
                    "gives TimeStep.duration instead."
                )
            step = step.replace(duration=step.stats[name])
        ticks = state.ticks + 1
        limit = self.settings.max_episode_ticks
        out_of_time = jnp.array(False) if limit is None else ticks >= min(limit, 2**31 - 1)
        before = {name: view.presence for name, view in state.views.items()}
        tick = advance(before, step, self.spec, out_of_time)
        outcome_faults = outcome_flags(step, tick, self.spec)
        view_faults = view_flags(step, tick.views, self.spec, self.settings.on_empty_mask == "allow")
        if self.settings.shared_reward:
            tick = share_rewards(before, tick)
        state = state.replace(env=_cast(env_state, self.state_types), ticks=ticks, views=tick.views)
        return state, tick, outcome_faults, view_faults

    def _read(self, timestep: TimeStep) -> WorldStep:
        if path := self.settings.mask:
            obs = timestep.obs
            masks = {name: mask_in(obs[name], path=path) for name in obs} if self._by_group else mask_in(obs, path=path)
            timestep = timestep.replace(action_mask=masks)
        return read_timestep(timestep, self.spec, self._by_group)

    def _with_limited_costs(self, step: WorldStep, state: chex.ArrayTree) -> WorldStep:
        """In another library's world a limit names a number in the step's info, which counts for every agent."""
        infos = self.env.step_infos(state, step.stats) if isinstance(self.env, LibraryWorld) and self._limits else {}
        for name in self._limits:
            if name not in (known := [*step.costs, *infos]):
                advice = suggest(name, known) if known else "It has none."
                raise ConfigError(
                    f"limits has '{name}', which is not among the world's TimeStep.costs or infos. {advice}"
                )
        shared = {name: dict.fromkeys(step.groups, infos[name]) for name in self._limits if name not in step.costs}
        return step.replace(costs=step.costs | shared)

    def _param_values(self, lessons: jax.Array, draws: jax.Array) -> dict[str, jax.Array]:
        values = self._params.values(lessons, draws[0], draws[1], jnp)
        return {name: value.astype(jnp.float32) for name, value in values.items()}

    def _for_env(self, actions: dict[str, Action]) -> chex.ArrayTree:
        native = {name: group.actions.for_env(actions[name]) for name, group in self.spec.groups.items()}
        return native if self._by_group else native[SOLE_GROUP]

    def _action_types(self) -> dict[str, Action]:
        return {
            name: jax.eval_shape(lambda group=group: group.actions.zeros((group.capacity,)))
            for name, group in self.spec.groups.items()
        }

    def _infer_state_types(self, key: jax.ShapeDtypeStruct, params: chex.ArrayTree) -> chex.ArrayTree:
        """Dtypes that fit the states of both `reset` and `step`: a `0` at reset may be `0.5` later."""
        state = jax.tree.map(_strong_type, jax.eval_shape(self._env_reset, key, params)[0])
        action = jax.eval_shape(self._for_env, self._action_types())
        while True:
            stepped = jax.eval_shape(self._env_step, params, key, state, action)[0]
            _check_same_layout(state, stepped)
            widened = jax.tree.map(_common_type, state, stepped)
            if jax.tree.leaves(widened) == jax.tree.leaves(state):
                return state
            state = widened


def _draw_params(key: jax.Array, count: int) -> jax.Array:
    if not count:
        return jnp.zeros((2, 0), jnp.float32)
    # The environment gets `key` too, so fold in an index that none of its splits will use.
    draws = jax.random.uniform(jax.random.fold_in(key, 2**31 - 1), (2, count), jnp.float32, minval=1e-7)
    return draws.at[1].set(jax.scipy.special.ndtri(draws[1]))


def _check_params(config: Config, asked: set[str]) -> None:
    for name in config.env.params.keys() - asked:
        advice = suggest(name, sorted(asked)) if asked else "It reads none."
        raise error_at(config, ("env", "params", name), f"{config.env.id} never reads params['{name}']. {advice}")


def _call(env: SlotEnv, method: str, *arguments: object) -> tuple[chex.ArrayTree, TimeStep]:
    try:
        inspect.signature(getattr(env, method), follow_wrapped=False).bind(*arguments)
    except TypeError:
        wanted = ", ".join(inspect.signature(getattr(SlotEnv, method)).parameters)
        raise ContractError(f"{method} must be defined as {method}({wanted}).") from None
    with users_code():
        result = getattr(env, method)(*arguments)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], TimeStep)):
        kinds = result if isinstance(result, tuple) else (result,)
        sent = ", ".join(type(part).__name__ for part in kinds)
        raise ContractError(f"{method} must return (state, jaxrl.TimeStep), but it returned ({sent}).")
    for name, part in zip(("state", "TimeStep"), result, strict=True):
        for path, leaf in jax.tree.leaves_with_path(part):
            if not (hasattr(leaf, "dtype") or isinstance(leaf, int | float)):
                raise ContractError(
                    f"{method} returned a {type(leaf).__name__} as {name}{jax.tree_util.keystr(path)}. Only "
                    "arrays and numbers can be compiled, held in dicts, NamedTuples or flax.struct dataclasses."
                )
    return result


def _check_same_layout(first: chex.ArrayTree, stepped: chex.ArrayTree) -> None:
    before, after = (
        {jax.tree_util.keystr(path): leaf.shape for path, leaf in jax.tree.leaves_with_path(state)}
        for state in (first, stepped)
    )
    for name in before | after:
        if before.get(name) != after.get(name):
            raise ContractError(
                f"state{name} has shape {before.get(name, '(absent)')} after reset, but "
                f"{after.get(name, '(absent)')} after step. A state keeps its shape: use `alive` for who is there."
            )
    if len({jax.tree.structure(first), jax.tree.structure(stepped)}) > 1:
        raise ContractError("reset and step return states in different kinds of container.")


def _strong_type(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _common_type(first: jax.ShapeDtypeStruct, stepped: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    if first.dtype == stepped.dtype:
        return first
    return jax.ShapeDtypeStruct(first.shape, jnp.promote_types(first.dtype, stepped.dtype))


def _cast(state: chex.ArrayTree, types: chex.ArrayTree) -> chex.ArrayTree:
    def cast(leaf: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
        is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
        return leaf if is_key else jax.lax.convert_element_type(leaf, like.dtype)

    return jax.tree.map(cast, state, types)


def _calls_python(jaxpr: "Jaxpr") -> bool:
    return any(
        re.search("callback|debug_print", equation.primitive.name) or any(map(_calls_python, _sub_jaxprs(equation)))
        for equation in jaxpr.eqns
    )


def _sub_jaxprs(equation: "JaxprEqn") -> list["Jaxpr"]:
    """The bodies of a call, a loop or a branch. JAX 0.7 exports no function for this."""
    values = [value for param in equation.params.values() for value in (param if isinstance(param, tuple) else [param])]
    return [value for value in values if hasattr(value, "eqns")]
