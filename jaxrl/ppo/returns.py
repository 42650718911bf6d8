"""λ-returns for each life's decisions, through waiting, death, truncation and the ends of the rollout."""

from collections.abc import Collection, Mapping
from typing import Self

import chex
import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.arrays.loops import short_scan
from jaxrl.arrays.moments import Moments
from jaxrl.arrays.packed import where_slots
from jaxrl.policy.model import Model
from jaxrl.policy.network import OWN
from jaxrl.ppo.discounting import Clock, Clocks, Exponents, exponents
from jaxrl.ppo.hyper import Hyper
from jaxrl.ppo.learner import GroupSetup
from jaxrl.ppo.team_credit import team_continuation, team_outlook
from jaxrl.rollout.trajectory import GroupTrajectory, OpenDecisions, Trajectory, prepend, take_decisions
from jaxrl.signals.protocol import Bonuses
from jaxrl.slots.events import WorldOutcome
from jaxrl.slots.lifecycle import of_own_team, team_sum

_Arrays = tuple[jax.Array, ...]


class Carry(struct.PyTreeNode):
    """What one rollout's returns leave unfinished. It is part of the worlds' state, and restarts with them."""

    open: dict[str, OpenDecisions]
    team_estimate: jax.Array  # [world, team]
    clocks: Clocks
    costs: dict[str, dict[str, jax.Array]] = struct.field(default_factory=dict)  # by group and limit, of those open

    @classmethod
    def empty(cls, models: Mapping[str, Model], worlds: int, num_teams: int, limits: Collection[str] = ()) -> Self:
        held = {name: OpenDecisions.none(model, worlds) for name, model in models.items()}
        own = {name: Clock.zeros(worlds, model.group.capacity, 1) for name, model in models.items()}
        clocks = Clocks(own, Clock.zeros(worlds, num_teams, num_teams))
        costs = {name: {cost: jnp.zeros_like(own[name].elapsed) for cost in limits} for name in models if limits}
        return cls(held, jnp.zeros((worlds, num_teams), jnp.float32), clocks, costs)


class Returns(struct.PyTreeNode):
    """Arrays lead with `[1 + time, world, slot]`. Row 0 holds the decisions carried over."""

    decided: jax.Array
    ready: jax.Array  # decided, to be trained, and with its outcome known
    ended: jax.Array
    value: jax.Array  # [..., 2] own and team, as predicted when acting
    target: jax.Array  # [..., 2]

    @property
    def advantage(self) -> jax.Array:
        """Own plus team, in reward units."""
        return (self.target - self.value).sum(-1)


def training_rewards(trajectory: Trajectory, setups: Mapping[str, GroupSetup]) -> Trajectory:
    """The trajectory with its rewards pooled or dropped, as the config says. Reported returns use the raw rewards.

    A team's reward is the same for all members, so it is dropped if any of them learns without the world's rewards.
    """
    groups, shared = dict(trajectory.groups), trajectory.world.team_reward
    for name, setup in setups.items():
        presence, outcome = groups[name].presence, groups[name].outcome
        if not setup.world_reward:
            shared = jnp.where(team_sum(presence.alive, presence.team, shared.shape[-1]).any(0), 0, shared)
        elif setup.ppo.pool_rewards:
            shared += team_sum(outcome.reward, presence.team, shared.shape[-1])
        else:
            continue
        groups[name] = groups[name].replace(outcome=outcome.replace(reward=jnp.zeros_like(outcome.reward)))
    return trajectory.replace(groups=groups, world=trajectory.world.replace(team_reward=shared))


def reward_correlation(group: GroupTrajectory, world: WorldOutcome) -> jax.Array:
    """Between each reward that is not zero and the one before it in its slot, on all devices. 0 if none differ."""
    shared = jnp.where(group.presence.alive, of_own_team(world.team_reward, group.presence.team), 0)
    reward = group.outcome.reward + shared
    latest = jax.lax.cummax(jnp.where(reward != 0, jnp.arange(len(reward))[:, None, None], -1))[:-1]
    now, before = reward[1:], jnp.take_along_axis(reward, latest, axis=0, mode="clip")
    pairs = jnp.stack([now + before, now - before], axis=-1)
    of_sums, of_differences = Moments.of(pairs, (now != 0) & (latest >= 0)).pooled().variance
    return jnp.where(of_differences > 0, (of_sums - of_differences) / (of_sums + of_differences), 0)


def all_returns(
    trajectory: Trajectory, carry: Carry, hypers: Mapping[str, Hyper], bonuses: Mapping[str, Bonuses] | None = None
) -> tuple[dict[str, Returns], Carry]:
    """`lambda_returns` for each group. The trajectory is `[time, world, ...]`, and the mappings are by group."""
    own, teams, clocks = exponents(trajectory, carry.open, carry.clocks)
    outlook = team_outlook(trajectory, carry.open, carry.team_estimate)
    returns, held = {}, {}
    for name, group in trajectory.groups.items():
        continuation = team_continuation(outlook, trajectory.world, teams, hypers[name])
        both = _both_heads(own[name], teams, group.presence.team)
        returns[name], held[name] = lambda_returns(
            group, carry.open[name], trajectory.world, continuation, both, hypers[name], (bonuses or {}).get(name, {})
        )
    return returns, Carry(held, outlook.next_estimate[-1], clocks)


def _both_heads(own: Exponents, teams: Exponents, team: jax.Array) -> Exponents:
    return jax.tree.map(lambda own, shared: jnp.stack([own, of_own_team(shared, team)], axis=-1), own, teams)


def lambda_returns(
    group: GroupTrajectory,
    carried: OpenDecisions,
    world: WorldOutcome,
    continuation: jax.Array,
    exponents: Exponents,
    hyper: Hyper,
    bonuses: Bonuses,
) -> tuple[Returns, OpenDecisions]:
    """The targets of GAE (Schulman et al., 2016), and the decisions to carry into the next rollout.

    A decision's bonuses count as its own reward. For each of the two heads, its target is all the reward up to its
    life's next decision, which comes n usual gaps later, plus
        γⁿ · ((1 - λⁿ) · value' + λⁿ · target') of that next decision,
        γⁿ · value'                             if that one is itself still open, or opens the next rollout,
    or, where the return stops first, the tail that `_tick_rewards` has added to the last reward.

    Args:
        group: `[time, world, slot, ...]`.
        carried: `[world, slot, ...]`, from the previous rollout.
        world, continuation: `[time, world, ...]`.
        exponents: `[time, world, slot, 2]`.
        bonuses: `[1 + time, world, slot]` each.
    """
    chex.assert_equal_shape([group.trained, group.presence.acting, group.outcome.reward, group.outcome.ended])
    chex.assert_shape([group.decision.choice.value, group.final_value], (*group.trained.shape, 2))
    chex.assert_shape([group.next_value, carried.earned], (*group.trained.shape[1:], 2))
    reward, stops = _tick_rewards(group, world, continuation, hyper.gamma**exponents.to_end)
    decided = prepend(carried.held, group.presence.acting)
    trained = prepend(carried.trained, group.trained)
    ended = prepend(jnp.zeros_like(carried.held), group.outcome.ended)
    value = prepend(carried.decision.choice.value, group.decision.choice.value)
    reward = prepend(carried.earned, reward)
    for bonus in bonuses.values():
        chex.assert_equal_shape([bonus, decided])
        reward = reward.at[..., OWN].add(bonus)

    # Row t + 1 is tick t. A decision's target is trusted by the length of the gap before it.
    steps = prepend(carried.exponent, exponents.to_next)
    trust = hyper.gae_lambda ** jnp.pad(exponents.gap[:-1, ..., OWN, None], [(2, 0), (0, 0), (0, 0), (0, 0)])

    def back(later: _Arrays, now: _Arrays) -> tuple[_Arrays, _Arrays]:
        (future, stopped, settled), (reward, discount, trust, stops, decided, ended, value) = later, now
        earned = reward + jnp.where(stops, 0, discount * future)
        stopped, settled = stopped | stops, settled | ended
        mixed = where_slots(settled, (1 - trust) * value + trust * earned, value)
        return (where_slots(decided, mixed, earned), stopped, settled | decided), (earned, stopped, settled)

    end: _Arrays = (group.next_value, jnp.zeros_like(carried.stopped), group.next_presence.acting)
    rows = (reward, hyper.gamma**steps, trust, prepend(carried.stopped, stops), decided, ended, value)
    _, (target, stopped, settled) = short_scan(back, end, rows, reverse=True)

    still_open = decided & ~settled
    held, row = still_open.any(0), still_open.argmax(0)
    index = row * held.size + jnp.arange(held.size).reshape(held.shape)
    kept = OpenDecisions(
        held=held,
        trained=trained.ravel()[index],
        decision=take_decisions(carried.decision, group, index),
        earned=target.reshape(-1, 2)[index],
        exponent=where_slots(jnp.arange(len(decided))[:, None, None] >= row, steps, 0).sum(0),
        stopped=stopped.reshape(-1, 2)[index],
    )
    return Returns(decided, decided & trained & settled, ended, value, target), where_slots(held, kept, 0)


def _tick_rewards(
    group: GroupTrajectory, world: WorldOutcome, continuation: jax.Array, discount: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`[time, world, slot, 2]`: each tick's reward, and whether the return stops there, for both heads.

    Where it stops, the reward includes the tail. After a truncation that is the life's final values, times `discount`.
    After a death it is 0 for the own head, and `continuation`, which is `[time, world, team]`, for the team's.
    """
    team, alive, outcome = group.presence.team, group.presence.alive, group.outcome
    stops = jnp.stack([outcome.ended, group.leaves | (alive & of_own_team(world.team_done, team))], axis=-1)
    reward = jnp.stack([outcome.reward, jnp.where(alive, of_own_team(world.team_reward, team), 0)], axis=-1)
    after_death = jnp.stack([jnp.zeros_like(outcome.reward), of_own_team(continuation, team)], axis=-1)
    # A team that has truly ended has nothing more to earn, not even for a member that was cut short.
    team_continues = of_own_team(world.team_cut | ~world.team_done, team)
    is_cut = jnp.stack([outcome.truncated, outcome.truncated & team_continues], axis=-1)
    tail = jnp.where(is_cut, discount * group.final_value, after_death)
    return reward + jnp.where(stops, tail, 0), stops
