"""Violations of the contract that depend on values, and so can only be found while a world runs.

Compiled code cannot raise. It flags where each rule was broken, and Python raises an error for the earliest flag.
"""

from dataclasses import dataclass
from functools import reduce
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnasium import spaces

from jaxrl.arrays.loops import materialize
from jaxrl.errors import ContractError, Diverged, JaxrlError
from jaxrl.runtime import collectives
from jaxrl.slots.actions import ArrayT
from jaxrl.slots.events import Obs, Tick, View
from jaxrl.slots.reading import WorldStep
from jaxrl.slots.spaces import choices_of
from jaxrl.slots.spec import GroupSpec, WorldSpec

NOT_FINITE = "{field} is NaN or infinite."
OUT_OF_RANGE = "{field} is outside its declared space."
UNFIT = (
    "{field} has a fraction, or a value out of range, that its declared type cannot hold. Declare it as a Box of "
    "float32, or send what is declared."
)
BAD_DURATION = "{field} must be a finite number of at least 0."
BAD_RESULT = "{field} must be 1 for a win, 0.5 for a draw or 0 for a loss."
DIVERGED = (
    "the policy's output is no longer finite. Lower ppo.learning_rate, scale down the largest rewards and "
    "observations, and keep normalisation and ppo.max_grad_norm on."
)
BLOCKED = (
    "action_mask forbids every action of branch {index} for an agent that is acting. Allow one, with True or 1, "
    "or set env.on_empty_mask=allow to allow them all in that case."
)


@dataclass(frozen=True, order=True)
class Rule:
    """A static dict key, so that the message comes back from compiled code together with the flags."""

    group: str  # empty for a rule about the whole world
    message: str  # may mention {index}, the position along the flags' last axis


Flags = dict[Rule, jax.Array]  # each [slot, index], after any leading time and world axes


class Faults(struct.PyTreeNode):
    """Only `found` leaves the device, unless a rule was broken."""

    found: jax.Array
    checks: tuple[tuple[Flags, jax.Array], ...]  # flags that lead with [time, world], and the episodes' ticks there
    elsewhere: dict[Rule, jax.Array] = struct.field(default_factory=dict)  # single flags that are no world's fault

    @classmethod
    def of(cls, *checks: tuple[Flags, jax.Array]) -> Self:
        flat = [flagged.ravel() for flags, _ in checks for flagged in flags.values()]
        return cls(collectives.total(materialize(jnp.concatenate(flat)).any()), checks)

    def with_flags(self, flags: Flags) -> Self:
        return self.replace(found=reduce(jnp.logical_or, flags.values(), self.found), elsewhere=flags)


def view_flags(step: WorldStep, views: dict[str, View], spec: WorldSpec, allow_empty_masks: bool) -> Flags:
    """Flags for what the next decisions are about to read."""
    flags: Flags = {}
    for name, group in step.groups.items():
        flags |= _obs_flags(group.obs, group.unfit, group.alive, spec.groups[name], "")
        birth_reward = views[name].presence.birth_reward
        flags[Rule(name, NOT_FINITE.format(field="a newborn's reward"))] = ~jnp.isfinite(birth_reward)[:, None]
        bad_team = (group.team < 0) | (group.team >= spec.num_teams)
        message = f"team is not between 0 and {spec.num_teams - 1}. Set the environment's num_teams."
        flags[Rule(name, message)] = _per_slot(group.alive, bad_team)
        if spec.groups[name].actions.branches and not allow_empty_masks:
            blocked = spec.groups[name].actions.blocked_branches(group.mask)
            flags[Rule(name, BLOCKED)] = blocked & group.acting[:, None]
    return flags


def outcome_flags(step: WorldStep, tick: Tick, spec: WorldSpec) -> Flags:
    """Flags for what the last decisions are about to be credited with."""
    flags = {Rule("", NOT_FINITE.format(field="team_reward[{index}]")): ~jnp.isfinite(step.team_reward)[None]}
    flags[Rule("", NOT_FINITE.format(field="a newborn's reward"))] = ~jnp.isfinite(tick.world.stray_reward)[None]
    is_timed = jnp.isfinite(step.duration) & (step.duration >= 0)
    flags[Rule("", BAD_DURATION.format(field="duration"))] = ~is_timed[None, None]
    bad_result = jnp.abs(tick.world.team_result - 0.5) > 0.5
    flags[Rule("", BAD_RESULT.format(field="team_result[{index}]"))] = bad_result[None]
    for name, outcome in tick.outcomes.items():
        unfit = step.groups[name].final_unfit
        flags |= _obs_flags(tick.final_obs[name], unfit, outcome.truncated, spec.groups[name], "the final ")
        flags[Rule(name, NOT_FINITE.format(field="reward"))] = ~jnp.isfinite(outcome.reward)[:, None]
        for cost, values in outcome.costs.items():
            flags[Rule(name, NOT_FINITE.format(field=f"the cost '{cost}'"))] = ~jnp.isfinite(values)[:, None]
        if step.groups[name].final_obs is None:
            message = "born and truncated are both set, so final_obs is needed for the life that ended."
            flags[Rule(name, message)] = _per_slot(outcome.truncated, step.groups[name].born)
    return flags


def policy_flags(group: str, log_prob: jax.Array, value: jax.Array) -> Flags:
    return {Rule(group, DIVERGED): ~jnp.isfinite(log_prob[..., None] + value)}


def raise_first(faults: Faults) -> None:
    if not faults.found:
        return
    found = []
    for flags, ticks in jax.device_get(faults.checks):
        for rule, flagged in flags.items():
            if flagged.any():
                time, world, slot, index = np.unravel_index(flagged.argmax(), flagged.shape)
                # Within a tick the policy comes first, and the environment is not to blame for a NaN action.
                found.append((time, rule.message != DIVERGED, world, slot, index, ticks[time, world], rule))
    if not found:
        rule = next(rule for rule, flagged in faults.elsewhere.items() if np.any(flagged))
        raise JaxrlError(f"Group '{rule.group}': {rule.message}")
    *_, world, slot, index, tick, rule = min(found)
    if rule.message == DIVERGED:
        raise diverged(rule.group)
    who = f", group '{rule.group}', slot {slot}" if rule.group else ""
    what = rule.message.replace("{index}", str(index))
    raise ContractError(f"World {world}{who}, tick {tick} of its episode: {what}")


def diverged(group: str) -> Diverged:
    return Diverged(f"Group '{group}': {DIVERGED}")


def invalid_entries(space: spaces.Space, batch: ArrayT, xp: ModuleType = jnp) -> tuple[str, ArrayT]:
    """The rule that a batch of one observation part must obey, and flags for the entries that break it."""
    if isinstance(space, spaces.Box):
        return NOT_FINITE, ~xp.isfinite(batch)
    sizes, starts = choices_of(space)
    values = batch.reshape(len(batch), len(sizes)) - starts
    return OUT_OF_RANGE, (values < 0) | (values >= sizes)


def _per_slot(relevant: jax.Array, bad: jax.Array) -> jax.Array:
    return (relevant & bad.reshape(len(relevant), -1).any(-1))[:, None]


def _obs_flags(obs: Obs, unfit: Obs, relevant: jax.Array, group: GroupSpec, prefix: str) -> Flags:
    flags = {Rule(group.name, UNFIT.format(field=prefix + name)): _per_slot(relevant, unfit[name]) for name in unfit}
    for name, space in group.inputs.items():
        message, bad = invalid_entries(space, obs[name])
        flags[Rule(group.name, message.format(field=prefix + name))] = _per_slot(relevant, bad)
    return flags
