"""The lifecycle rules: who was born, who died and who was cut short, for one world and one tick.

| Alive last tick | `alive` | Also                | What happened                                  |
|-----------------|---------|---------------------|------------------------------------------------|
| no              | no      |                     | Empty: nothing in the slot is read             |
| no              | yes     |                     | Birth                                          |
| yes             | no      |                     | Death, whatever a scalar `truncated` says      |
| yes             | no      | its own `truncated` | Truncation                                     |
| yes             | yes     | `done`              | Death, or with `truncated` a truncation        |
| yes             | yes     | `born`              | Death, or with its own `truncated` a truncation; then a birth |
"""

import jax
import jax.numpy as jnp

from jaxrl.arrays.packed import where_slots
from jaxrl.slots.events import Obs, Outcome, Presence, Tick, View, WorldOutcome
from jaxrl.slots.reading import GroupStep, WorldStep
from jaxrl.slots.spec import GroupSpec, WorldSpec


def first_views(step: WorldStep, spec: WorldSpec) -> dict[str, View]:
    """The views that open an episode, where everyone is newborn."""
    return {name: _view(group, jnp.zeros_like(group.alive), spec.groups[name]) for name, group in step.groups.items()}


def advance(before: dict[str, Presence], step: WorldStep, spec: WorldSpec, out_of_time: jax.Array) -> Tick:
    """What `step` means for those present `before` it. `out_of_time` truncates an episode that goes on."""
    timed_out = out_of_time & ~step.done
    done = step.done | timed_out
    cut = timed_out | (step.done & step.truncated)
    outcomes = {name: _outcome(before[name].alive, group, done, cut) for name, group in step.groups.items()}
    for name, outcome in outcomes.items():
        costs = {cost: jnp.where(before[name].alive, by_group[name], 0) for cost, by_group in step.costs.items()}
        outcomes[name] = outcome.replace(costs=costs)
    cut |= done & jnp.stack([outcome.truncated.any() for outcome in outcomes.values()]).any()

    def in_each_team(flags: dict[str, jax.Array]) -> jax.Array:
        return sum(team_sum(flags[name], before[name].team, spec.num_teams) for name in flags) > jnp.int32(0)

    truncated = {name: outcome.truncated for name, outcome in outcomes.items()}
    # A survivor that is not truncated shows that its team's end is a true one.
    untruncated_survivors = {
        name: before[name].alive & g.alive & ~g.born & ~truncated[name] for name, g in step.groups.items()
    }
    team_done = step.team_done | done
    views = {name: _view(group, before[name].alive, spec.groups[name]) for name, group in step.groups.items()}
    to_newborn = {
        name: team_sum(view.presence.birth_reward, view.presence.team, spec.num_teams) for name, view in views.items()
    }
    return Tick(
        outcomes=outcomes,
        final_obs={name: _final_obs(group, outcomes[name]) for name, group in step.groups.items()},
        world=WorldOutcome(
            done=done,
            timed_out=timed_out,
            stray_by_group=where_slots(done, to_newborn, 0),  # one born on an episode's last tick never holds its slot
            team_reward=step.team_reward,
            team_done=team_done,
            team_cut=team_done & (cut | in_each_team(truncated)) & ~in_each_team(untruncated_survivors),
            team_result=jnp.where(step.team_done | step.done, step.team_result, jnp.where(done, jnp.nan, 0)),
            stats=where_slots(done, step.stats, 0),
            duration=step.duration,
        ),
        views=views,
    )


def share_rewards(before: dict[str, Presence], tick: Tick) -> Tick:
    """Turn the members' own rewards into one team reward: their mean."""
    num_teams = tick.world.team_reward.shape[-1]
    total = sum(team_sum(tick.outcomes[name].reward * p.alive, p.team, num_teams) for name, p in before.items())
    members = sum(team_sum(p.alive, p.team, num_teams) for p in before.values())
    shared = tick.world.team_reward + total / jnp.maximum(members, 1)
    # A newborn's reward repeats the shared one, so it is dropped.
    unpaid = {
        name: view.presence.replace(birth_reward=0 * view.presence.birth_reward) for name, view in tick.views.items()
    }
    return tick.replace(
        outcomes={
            name: outcome.replace(reward=jnp.zeros_like(outcome.reward)) for name, outcome in tick.outcomes.items()
        },
        world=tick.world.replace(
            team_reward=shared, stray_by_group=jax.tree.map(jnp.zeros_like, tick.world.stray_by_group)
        ),
        views={name: view.replace(presence=unpaid[name]) for name, view in tick.views.items()},
    )


def team_sum(values: jax.Array, team: jax.Array, num_teams: int) -> jax.Array:
    """`[..., slot]` values summed into `[..., team]`."""
    is_member = team[..., None, :] == jnp.arange(num_teams)[:, None]
    return jnp.where(is_member, values[..., None, :], 0).sum(-1)


def of_own_team(per_team: jax.Array, team: jax.Array) -> jax.Array:
    """`[..., team]` values looked up for each `[..., slot]`."""
    if per_team.shape[-1] == 1:
        return jnp.broadcast_to(per_team, team.shape)
    return jnp.take_along_axis(per_team, team, axis=-1, mode="clip")


def _outcome(was_alive: jax.Array, step: GroupStep, done: jax.Array, cut: jax.Array) -> Outcome:
    survived = was_alive & step.alive & ~step.born
    ended = was_alive & (done | ~survived)
    truncated = ended & (step.truncated | (survived & cut))
    return Outcome(jnp.where(was_alive, step.reward, 0), ended, truncated, counted=ended)


def _final_obs(step: GroupStep, outcome: Outcome) -> Obs:
    last = step.obs if step.final_obs is None else where_slots(step.born, step.final_obs, step.obs)
    return where_slots(outcome.truncated, last, 0)


def _view(step: GroupStep, was_alive: jax.Array, group: GroupSpec) -> View:
    appeared = step.alive & ~was_alive
    mask = step.mask | ~step.acting[:, None]
    blocked = group.actions.blocked_branches(mask)
    return View(
        obs=where_slots(step.acting, step.obs, 0),
        mask=group.actions.unblock(mask, blocked),
        unblocked=blocked.any(-1),
        presence=Presence(
            alive=step.alive,
            acting=step.acting,
            born=appeared | step.born,
            birth_reward=jnp.where(appeared, step.reward, 0),
            team=jnp.where(step.alive, step.team, 0),
        ),
    )
