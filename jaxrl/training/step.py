"""One update, as one device runs it. The hooks follow it, in `loop.py`.

collect -> signals add their rewards -> returns -> pack -> PPO, plus the signals' losses -> statistics
"""

import jax

from jaxrl.ppo.hyper import Hyper
from jaxrl.ppo.intrinsic_returns import intrinsic_returns
from jaxrl.ppo.learner import Learner
from jaxrl.ppo.packing import pack
from jaxrl.ppo.report import LearnReport
from jaxrl.ppo.returns import Carry, all_returns
from jaxrl.ppo.rewards import as_learnt, gail_rewards
from jaxrl.ppo.update import update
from jaxrl.rollout.collector import Feed
from jaxrl.rollout.episode_stats import accumulate
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.signals.calls import add_rewards
from jaxrl.training.report import report_on
from jaxrl.training.setup import Setup
from jaxrl.training.state import Episodes, TrainState, UpdateReport

Hypers = dict[str, Hyper]
Learners = dict[str, Learner]


def step(setup: Setup, state: TrainState, hypers: Hypers, feed: Feed) -> tuple[TrainState, UpdateReport]:
    key, collect_key, learn_key = split_key(state.key)
    episodes, players = state.episodes, setup.players(state.weights)
    play, trajectory, faults = setup.collector.collect(episodes.play, players, collect_key, feed)
    learners, carry, learning = learn_step(setup, state.learners, trajectory, episodes.carry, hypers, learn_key)
    episode_stats, sums = accumulate(episodes.episode_stats, trajectory)
    state = TrainState(key, learners, Episodes(play, carry, episode_stats).finite())
    return state, report_on(setup, state, trajectory, sums, learning, faults)


def learn_step(
    setup: Setup, learners: Learners, trajectory: Trajectory, carry: Carry, hypers: Hypers, key: jax.Array
) -> tuple[Learners, Carry, dict[str, LearnReport]]:
    """Groups that are not in `learners` play at random, and have no values to offer their team either."""
    trajectory = as_learnt(trajectory, {name: setup.groups[name] for name in learners})
    groups, learners, bonuses, reports = {name: trajectory.groups[name] for name in learners}, dict(learners), {}, {}
    for name, learner in learners.items():
        signals, spec = setup.groups[name].signals, setup.spec.groups[name]
        states, bonuses[name] = add_rewards(signals, learner.signal_states, spec, groups[name], carry.open[name])
        learners[name] = learner.with_signal_states(states)
        bonuses[name] |= gail_rewards(setup.groups[name], learners[name], groups[name], carry.open[name], hypers[name])
    all_groups, next_carry = all_returns(trajectory.replace(groups=groups), carry, hypers, bonuses)
    for (name, returns), group_key in zip(all_groups.items(), jax.random.split(key, len(groups)), strict=True):
        own, group, carried, hyper = setup.groups[name], groups[name], carry.open[name], hypers[name]
        intrinsic = intrinsic_returns(own, learners[name], group, carried, returns, hyper)
        rows = pack(returns.ready, returns.decided, returns.ended, own.row_length, group.stride)
        learners[name], steps = update(own, learners[name], group, carried, returns, intrinsic, rows, hyper, group_key)
        novelty = {signal: part.novelty for signal, part in intrinsic.items()}
        reports[name] = LearnReport.of(steps, bonuses[name] | novelty, returns)
    return learners, next_carry, reports


def split_key(key: jax.Array) -> jax.Array:
    """The keys for the next update, for this one's rollout, and for its learning."""
    return jax.random.split(key, 3)
