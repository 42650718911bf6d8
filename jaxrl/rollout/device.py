"""The device collector: a whole rollout of JAX worlds as one `scan`."""

from typing import Any

import jax
from flax import struct

from jaxrl.envs.jax_worlds import JaxWorlds, WorldsState
from jaxrl.rollout.acting import forget, rollout_keys
from jaxrl.rollout.players import Players, Question, SlotMemory
from jaxrl.rollout.rivals import Matchup, draw_matchups
from jaxrl.rollout.trajectory import GroupTrajectory, Trajectory
from jaxrl.slots.events import Tick, View, where_slots
from jaxrl.slots.faults import Faults, policy_flags


class PlayState(struct.PyTreeNode):
    """The worlds, and what their agents remember, between two rollouts."""

    worlds: WorldsState
    memories: dict[str, SlotMemory]
    matchup: Matchup | None


def start(worlds: JaxWorlds, players: Players, key: jax.Array, lessons: Any = None) -> tuple[PlayState, Faults]:
    state, flags = worlds.reset(key, worlds.count, lessons)
    play = PlayState(state, players.blank_memories(worlds.count), _matchups(players, key, (worlds.count,)))
    return play, Faults.of(jax.tree.map(lambda array: array[None], (flags, state.ticks)))


def collect(
    worlds: JaxWorlds, players: Players, state: PlayState, key: jax.Array, length: int
) -> tuple[PlayState, Trajectory, Faults]:
    """Play `length` ticks of every world."""

    def tick(state: PlayState, luck: Any) -> tuple[PlayState, Any]:
        (worlds_key, action_keys), next_matchup = luck
        views = state.worlds.views
        decisions, memories = players.decide(views, state.memories, action_keys, state.matchup)
        actions = {name: decision.choice.action for name, decision in decisions.items()}
        after, result, of_outcome, of_views = worlds.step(worlds_key, state.worlds, actions)
        final_values, rows = _final_values(players, views, result, memories), {}
        for name, view in views.items():
            choice, outcome = decisions[name].choice, result.outcomes[name]
            rows[name] = {
                "presence": view.presence,
                "decision": decisions[name],
                "trained": players.trained(name, view.presence, state.matchup),
                "unblocked": view.unblocked,
                "outcome": outcome,
                "final_value": final_values[name],
            }
            memories[name] = forget(memories[name], outcome.ended)
            of_outcome |= policy_flags(name, choice.log_prob, choice.value)
        checks = (of_outcome, state.worlds.ticks + 1), (of_views, after.ticks)
        matchup = where_slots(result.world.done, next_matchup, state.matchup)
        return PlayState(after, memories, matchup), (rows, result.world, state.matchup, checks)

    luck = rollout_keys(key, worlds.spec, length, worlds.count), _matchups(players, key, (length, worlds.count))
    state, (rows, world, matchups, checks) = jax.lax.scan(tick, state, luck)
    views = state.worlds.views
    asked = {name: Question(view.obs, view.presence.acting, view.presence.team) for name, view in views.items()}
    groups = {
        name: GroupTrajectory(**rows[name], next_presence=views[name].presence, next_value=value)
        for name, value in players.values(asked, state.memories).items()
    }
    return state, Trajectory(groups, world, matchups), Faults.of(*checks)


def _matchups(players: Players, key: jax.Array, shape: tuple[int, ...]) -> Matchup | None:
    return draw_matchups(key, players.rivals, players.spec.num_teams, shape)


def _final_values(
    players: Players, before: dict[str, View], tick: Tick, memories: dict[str, SlotMemory]
) -> dict[str, jax.Array]:
    asked, kept = {}, {}
    for name, outcome in tick.outcomes.items():
        asked[name] = Question(tick.final_obs[name], outcome.truncated, before[name].presence.team)
        kept[name] = memories[name].replace(seen=forget(memories[name].seen, outcome.ended))
    return players.values(asked, kept)
