"""The rewards that are learnt from. Reported returns come from the trajectory as it was."""

from collections.abc import Mapping
from functools import partial

import jax.numpy as jnp

from jaxrl.ppo.hyper import Hyper
from jaxrl.ppo.learner import GroupSetup, Learner
from jaxrl.rollout.open_decisions import OpenDecisions
from jaxrl.rollout.trajectory import GroupTrajectory, Trajectory
from jaxrl.signals.calls import Bonuses, over_ready
from jaxrl.signals.gail import Gail
from jaxrl.signals.transitions import Experience
from jaxrl.slots.lifecycle import team_sum


def as_learnt(trajectory: Trajectory, setups: Mapping[str, GroupSetup]) -> Trajectory:
    """A team's reward is the same for all, so it is dropped if any of its members does without the world's."""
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


def gail_rewards(
    setup: GroupSetup, learner: Learner, group: GroupTrajectory, carried: OpenDecisions, hyper: Hyper
) -> Bonuses:
    return {
        name: hyper.strengths[name]
        * over_ready(
            partial(signal.rewards, learner.signal_states[name], learner.weights),
            Experience(setup.model.group, group, carried),
        )
        for name, signal in setup.signals.items()
        if isinstance(signal, Gail)
    }
