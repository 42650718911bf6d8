"""The device collector: a whole rollout of JAX worlds as one `scan`."""

from typing import Any

import jax
from flax import struct

from jaxrl.envs.jax_worlds import JaxWorlds, WorldsState
from jaxrl.policy.model import Model, Weights
from jaxrl.policy.network import Memory
from jaxrl.rollout.acting import bootstrap, decide, forget, rollout_keys
from jaxrl.rollout.trajectory import Decision, GroupTrajectory, Trajectory
from jaxrl.slots.events import Outcome, View
from jaxrl.slots.faults import Faults, locate, policy_flags


class PlayState(struct.PyTreeNode):
    """The worlds, and what their agents remember, between two rollouts."""

    worlds: WorldsState
    memories: dict[str, Memory]  # [world, slot]


def start(worlds: JaxWorlds, models: dict[str, Model], key: jax.Array, count: int) -> tuple[PlayState, Faults]:
    state, flags = worlds.reset(key, count)
    memories = {name: model.blank_memory((count, model.group.capacity)) for name, model in models.items()}
    return PlayState(state, memories), locate({rule: f[None] for rule, f in flags.items()}, state.ticks[None])


def collect(
    worlds: JaxWorlds,
    models: dict[str, Model],
    weights: dict[str, Weights],
    state: PlayState,
    key: jax.Array,
    length: int,
    deterministic: bool = False,
) -> tuple[PlayState, Trajectory, Faults]:
    """Play `length` ticks of every world. Groups without `weights` play at random."""

    def tick(state: PlayState, keys: Any) -> tuple[PlayState, Any]:
        views, decisions, memories, rows = state.worlds.views, {}, {}, {}
        for name, model in models.items():
            draw = None if deterministic and name in weights else keys[1][name]
            decisions[name], memories[name] = decide(model, weights.get(name), views[name], state.memories[name], draw)
        actions = {name: decision.choice.action for name, decision in decisions.items()}
        after, result, of_outcome, of_views = worlds.step(keys[0], state.worlds, actions)
        for name, model in models.items():
            outcome = result.outcomes[name]
            final_value = bootstrap(model, weights.get(name), result.final_obs[name], outcome.truncated, memories[name])
            rows[name] = _row(views[name], decisions[name], outcome, final_value, name in weights)
            memories[name] = forget(memories[name], outcome.ended)
            of_outcome |= policy_flags(name, decisions[name].choice.log_prob, decisions[name].choice.value)
        checks = (of_outcome, state.worlds.ticks + 1), (of_views, after.ticks)
        return PlayState(after, memories), (rows, result.world, checks)

    state, (rows, world, checks) = jax.lax.scan(tick, state, rollout_keys(key, worlds.spec, length, worlds.count))
    groups = {}
    for name, model in models.items():
        view = state.worlds.views[name]
        next_value = bootstrap(model, weights.get(name), view.obs, view.presence.acting, state.memories[name])
        groups[name] = GroupTrajectory(**rows[name], next_presence=view.presence, next_value=next_value)
    return state, Trajectory(groups, world), locate(*checks[0]) | locate(*checks[1])


def _row(view: View, decision: Decision, outcome: Outcome, final_value: jax.Array, learns: bool) -> dict[str, Any]:
    return {
        "presence": view.presence,
        "decision": decision,
        "trained": view.presence.acting & learns,
        "unblocked": view.unblocked,
        "outcome": outcome,
        "final_value": final_value,
    }
