"""The learner's one entry point: from a `Trajectory` to better policies for all groups."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.config.schema import PPOConfig
from jaxrl.policy.model import Model
from jaxrl.ppo.hyper import Hyper
from jaxrl.ppo.open_decisions import OpenDecisions
from jaxrl.ppo.returns import Returns, lambda_returns
from jaxrl.ppo.team_credit import team_outlook
from jaxrl.ppo.update import Learner, StepSums, update
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.slots.moments import Moments


class Carry(struct.PyTreeNode):
    """What one rollout's returns leave unfinished. It belongs with the worlds, and restarts with them."""

    open: dict[str, OpenDecisions]
    team_estimate: jax.Array  # [world, team]

    @classmethod
    def empty(cls, models: dict[str, Model], worlds: int, num_teams: int) -> Self:
        held = {name: OpenDecisions.none(model, worlds) for name, model in models.items()}
        return cls(held, jnp.zeros((worlds, num_teams), jnp.float32))


class LearnReport(struct.PyTreeNode):
    """The moments are of own plus team, over the decisions that were trained."""

    steps: StepSums
    value: Moments
    target: Moments
    advantage: Moments


def all_returns(trajectory: Trajectory, carry: Carry, hypers: dict[str, Hyper]) -> tuple[dict[str, Returns], Carry]:
    outlook = team_outlook(trajectory, carry.open, carry.team_estimate)
    returns, held = {}, {}
    for name, group in trajectory.groups.items():
        returns[name], held[name] = lambda_returns(group, carry.open[name], trajectory.world, outlook, hypers[name])
    return returns, Carry(held, outlook.estimate[-1])


def learn(
    models: dict[str, Model],
    configs: dict[str, PPOConfig],
    learners: dict[str, Learner],
    trajectory: Trajectory,
    carry: Carry,
    hypers: dict[str, Hyper],
    key: jax.Array,
) -> tuple[dict[str, Learner], Carry, dict[str, LearnReport]]:
    """Groups that are not in `learners` play at random, and have no values to offer their team either."""
    trajectory = trajectory.replace(groups={name: trajectory.groups[name] for name in learners})
    returns, next_carry = all_returns(trajectory, carry, hypers)
    learners, reports = dict(learners), {}
    for name, group_key in zip(learners, jax.random.split(key, len(learners)), strict=True):
        own, group, carried = returns[name], trajectory.groups[name], carry.open[name].decision
        learners[name], steps = update(
            models[name], configs[name], learners[name], group, carried, own, hypers[name], group_key
        )
        summed = (own.value.sum(-1), own.target.sum(-1), own.advantage)
        reports[name] = LearnReport(steps, *(Moments.of(values, own.ready).pooled() for values in summed))
    return learners, next_carry, reports
