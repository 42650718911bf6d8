"""What each decision has cost, up to its life's next decision or its end. Time is counted as it is for rewards."""

import jax
import jax.numpy as jnp

from jaxrl.arrays.loops import short_scan
from jaxrl.arrays.packed import where_slots
from jaxrl.policy.network import OWN
from jaxrl.ppo.discounting import Exponents
from jaxrl.rollout.trajectory import GroupTrajectory, OpenDecisions, prepend
from jaxrl.signals.transitions import Costs

ByName = dict[str, jax.Array]
_Future = tuple[ByName, jax.Array]  # the discounted costs, and the time in usual gaps


def decision_costs(
    group: GroupTrajectory, carried: OpenDecisions, before: ByName, exponents: Exponents, gamma: jax.typing.ArrayLike
) -> tuple[Costs, ByName]:
    """The costs, and those so far of each slot's latest decision, which are `before` for the next rollout.

    Args:
        group, exponents: `[time, world, slot]`.
        carried, before: `[world, slot]`.
    """
    ended = prepend(jnp.zeros_like(carried.held), group.outcome.ended)
    decided = prepend(carried.held, group.presence.acting)
    powers = prepend(carried.exponent[..., OWN], jnp.where(group.outcome.ended, exponents.to_end, exponents.to_next))
    ticks = {name: prepend(costs, group.outcome.costs[name]) for name, costs in before.items()}

    def back(later: _Future, now: tuple[ByName, jax.Array, jax.Array, jax.Array]) -> tuple[_Future, _Future]:
        (costs, power, is_decision, is_end) = now
        future, gaps = where_slots(~is_end, later, 0)
        so_far = {name: costs[name] + gamma**power * future[name] for name in costs}, power + gaps
        return where_slots(~is_decision, so_far, 0), so_far

    end = jax.tree.map(jnp.zeros_like, (before, powers[0]))
    _, (costs, gaps) = short_scan(back, end, (ticks, powers, decided, ended), reverse=True)
    latest = len(decided) - 1 - decided[::-1].argmax(0, keepdims=True)
    return Costs(costs, gamma**gaps, gaps), {
        name: jnp.take_along_axis(part, latest, 0)[0] for name, part in costs.items()
    }
