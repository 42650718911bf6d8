"""Reading a user's `TimeStep`: shapes checked, dtypes converted, defaults filled in.

This runs while JAX traces the environment, so a mistake is reported before anything compiles.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from jaxrl.arrays.packed import where_slots
from jaxrl.errors import ContractError, suggest
from jaxrl.slots.contract import TimeStep
from jaxrl.slots.events import Obs
from jaxrl.slots.spaces import shape_of, split, stored_dtype
from jaxrl.slots.spec import WORLD_STATE, GroupSpec, WorldSpec, errors_name_group

_REQUIRED = ("obs", "reward", "alive")
_PER_SLOT = (*_REQUIRED, "truncated", "acting", "born", "final_obs", "action_mask", "team")


class GroupStep(struct.PyTreeNode):
    """One group's share of a `TimeStep`. Its empty slots still hold whatever the environment put there."""

    obs: Obs
    final_obs: Obs | None
    unfit: Obs  # [slot] the cast to the stored type changed the part; only for parts where it can
    final_unfit: Obs  # the same, for the last observation of a life that ends
    mask: jax.Array
    reward: jax.Array
    alive: jax.Array
    acting: jax.Array
    born: jax.Array
    truncated: jax.Array  # only what was given per slot
    team: jax.Array


class WorldStep(struct.PyTreeNode):
    groups: dict[str, GroupStep]
    done: jax.Array
    truncated: jax.Array  # only what was given as a scalar
    team_reward: jax.Array
    team_done: jax.Array
    team_result: jax.Array
    stats: dict[str, jax.Array]
    duration: jax.Array
    costs: dict[str, dict[str, jax.Array]]  # by name and group


def read_timestep(step: TimeStep, spec: WorldSpec, by_group: bool) -> WorldStep:
    """Check `step` against `spec`. `by_group` says that its per-slot fields are dicts by group name."""
    truncated_all = None
    if step.truncated is not None and not isinstance(step.truncated, Mapping) and _is_scalar(step.truncated):
        truncated_all, step = step.truncated, step.replace(truncated=None)
    fields = {name: _per_group(name, getattr(step, name), spec, by_group) for name in _PER_SLOT}
    groups = {}
    for name, group in spec.groups.items():
        with errors_name_group(name):
            groups[name] = _read_group({key: fields[key].get(name) for key in fields}, group, step.world_state)

    def per_team(name: str, dtype: DTypeLike, default: float) -> jax.Array:
        value = getattr(step, name)
        if spec.num_teams == 1 and value is not None and _is_scalar(value):
            value = jnp.reshape(value, 1)
        return _array(name, value, (spec.num_teams,), dtype, default, "one entry a team; see num_teams")

    return WorldStep(
        groups=groups,
        done=_array("done", step.done, (), bool, None, "one flag for the whole world"),
        truncated=_array("truncated", truncated_all, (), bool, False),
        team_reward=per_team("team_reward", jnp.float32, 0.0),
        team_done=per_team("team_done", bool, False),
        team_result=per_team("team_result", jnp.float32, jnp.nan),
        stats=_read_stats(step.stats),
        duration=_array("duration", step.duration, (), jnp.float32, 1.0, "one number for the whole world"),
        costs=_read_costs(step.costs, spec, by_group),
    )


def _read_costs(costs: object, spec: WorldSpec, by_group: bool) -> dict[str, dict[str, jax.Array]]:
    if not isinstance(costs, Mapping | None):
        raise ContractError(f"costs must be a dict of named [slot] arrays, not a {type(costs).__name__}.")
    read = {}
    for name, value in (costs or {}).items():
        given = _per_group(label := f"costs['{name}']", value, spec, by_group)
        read[str(name)] = {
            key: _array(label, given.get(key), (group.capacity,), jnp.float32, 0.0, "one entry a slot; see capacity")
            for key, group in spec.groups.items()
        }
    return read


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, list | tuple | Mapping) and jnp.ndim(value) == 0


def _per_group(name: str, value: object, spec: WorldSpec, by_group: bool) -> Mapping[str, object]:
    if value is None or not by_group:
        return dict.fromkeys(spec.groups, value)
    if not isinstance(value, Mapping):
        raise ContractError(f"{name} must be a dict by group name ({', '.join(spec.groups)}), as capacity is.")
    for key in value:
        if key not in spec.groups:
            raise ContractError(f"{name} has the unknown group '{key}'. {suggest(key, spec.groups)}")
    return value


def _read_group(fields: dict[str, object], group: GroupSpec, world_state: object) -> GroupStep:
    for name in _REQUIRED:
        if fields[name] is None:
            raise ContractError(f"{name} is missing from the TimeStep.")

    def per_slot(name: str, dtype: DTypeLike, default: float | None) -> jax.Array:
        return _array(name, fields[name], (group.capacity,), dtype, default, "one entry a slot; see capacity")

    alive = per_slot("alive", bool, None)
    born = alive & per_slot("born", bool, False)
    obs, unfit = _read_obs("obs", fields["obs"], group, world_state)
    final_obs, final_unfit = None, unfit
    if fields["final_obs"] is not None:
        final_obs, of_final = _read_obs("final_obs", fields["final_obs"], group, world_state)
        final_unfit = where_slots(~born, unfit, 0) | {
            name: jnp.where(born, flags, unfit.get(name, False)) for name, flags in of_final.items()
        }
    return GroupStep(
        obs=obs,
        final_obs=final_obs,
        unfit=unfit,
        final_unfit=final_unfit,
        mask=group.actions.read_mask(fields["action_mask"], (group.capacity,)),
        reward=per_slot("reward", jnp.float32, None),
        alive=alive,
        acting=alive & per_slot("acting", bool, True),
        born=born,
        truncated=per_slot("truncated", bool, False),
        team=per_slot("team", jnp.int32, 0),
    )


def _read_obs(field: str, value: object, group: GroupSpec, world_state: object) -> tuple[Obs, Obs]:
    """The parts in their stored types, and the slots in which that changed a value."""
    sent = split(group.observation_space, value, field)
    obs, unfit = {}, {}
    for (name, space), (label, part) in zip(group.actor_inputs.items(), sent.items(), strict=True):
        hint = f"{group.capacity} slots, and observation_space declares {shape_of(space)}"
        obs[name] = _array(label, part, (group.capacity, *shape_of(space)), stored_dtype(space), None, hint)
        given, stored = jnp.asarray(part), obs[name]
        if stored.dtype != jnp.float32 and not jnp.can_cast(given.dtype, stored.dtype):
            unfit[name] = (stored != given).reshape(group.capacity, -1).any(-1)
    if group.world_state_size:
        parts = [jnp.ravel(part).astype(jnp.float32) for part in jax.tree.leaves(world_state)]
        flat = None if world_state is None else jnp.concatenate(parts)
        flat = _array(WORLD_STATE, flat, (group.world_state_size,), jnp.float32, None, "as reset gave it")
        obs[WORLD_STATE] = jnp.broadcast_to(flat, (group.capacity, flat.size))
    return obs, unfit


def _read_stats(stats: object) -> dict[str, jax.Array]:
    if not isinstance(stats, Mapping | None):
        raise ContractError(f"stats must be a dict of named scalars, not a {type(stats).__name__}.")
    return {
        str(name): _array(f"stats['{name}']", value, (), jnp.float32, None, "one number for the whole world")
        for name, value in (stats or {}).items()
    }


def _array(
    name: str, value: object, shape: tuple[int, ...], dtype: DTypeLike, default: float | None, hint: str = ""
) -> jax.Array:
    if value is None:
        if default is None:
            raise ContractError(f"{name} is missing from the TimeStep.")
        return jnp.full(shape, default, dtype)
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError):
        raise ContractError(f"{name} must be an array of shape {shape}, not a {type(value).__name__}.") from None
    if array.shape != shape:
        raise ContractError(f"{name} has shape {array.shape}, but {shape} is expected ({hint}).")
    return array.astype(dtype)
