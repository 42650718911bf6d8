"""One update, as one device runs it. The hooks follow it, in `loop.py`.

collect -> the signals' rewards and advantages -> returns -> pack -> PPO, plus the signals' losses -> statistics
"""

from collections.abc import Mapping
from itertools import combinations

import jax
import jax.numpy as jnp

from jaxrl.arrays.moments import Moments
from jaxrl.demos.recording import Demonstrations
from jaxrl.ppo.costs import decision_costs
from jaxrl.ppo.discounting import exponents
from jaxrl.ppo.hyper import Hyper
from jaxrl.ppo.learner import Learner
from jaxrl.ppo.packing import pack
from jaxrl.ppo.returns import Carry, all_returns, reward_correlation, training_rewards
from jaxrl.ppo.update import LearnReport, update
from jaxrl.rollout.collector import Feed
from jaxrl.rollout.episode_stats import EpisodeStats, accumulate, match_scores
from jaxrl.rollout.summary import summarize
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.runtime import collectives
from jaxrl.signals.protocol import Context, run_signals
from jaxrl.signals.transitions import Costs, Experience
from jaxrl.slots.faults import Faults, Flags, Rule
from jaxrl.training.setup import Setup
from jaxrl.training.state import Episodes, TrainState, UpdateReport

Hypers = dict[str, Hyper]
Learners = dict[str, Learner]
Demos = Mapping[str, Mapping[str, Demonstrations]]  # by group and signal
NO_DEMOS: Demos = {}


def step(setup: Setup, state: TrainState, hypers: Hypers, feed: Feed, demos: Demos) -> tuple[TrainState, UpdateReport]:
    key, collect_key, learn_key = split_key(state.key)
    episodes, players = state.episodes, setup.players(state.weights)
    play, trajectory, faults = setup.collector.collect(episodes.play, players, collect_key, feed)
    episode_stats, sums = accumulate(episodes.episode_stats, trajectory)
    learners, carry, learning = learn_step(
        setup, state.learners, trajectory, episodes.carry, hypers, learn_key, demos, sums
    )
    state = TrainState(key, learners, Episodes(play, carry, episode_stats).finite())
    return state, _report(setup, state, trajectory, sums, learning, faults)


def learn_step(
    setup: Setup,
    learners: Learners,
    trajectory: Trajectory,
    carry: Carry,
    hypers: Hypers,
    key: jax.Array,
    demos: Demos = NO_DEMOS,
    sums: EpisodeStats | None = None,
) -> tuple[Learners, Carry, dict[str, LearnReport]]:
    """Groups that are not in `learners` play at random, and contribute no values to their team either.

    Only limits need the `sums` of the lives.
    """
    trajectory = training_rewards(trajectory, {name: setup.groups[name] for name in learners})
    groups, signals = {name: trajectory.groups[name] for name in learners}, {}
    costs, open_costs = _costs(trajectory, carry, hypers, sums) if sums and carry.costs else ({}, {})
    shuffle_keys, signal_keys = jax.random.split(key, (2, len(learners)))
    for (name, learner), signal_key in zip(learners.items(), signal_keys, strict=True):
        experience = Experience(setup.spec.groups[name], groups[name], carry.open[name], costs.get(name))
        contexts = _contexts(learner, hypers[name], demos.get(name, {}), signal_key)
        signals[name] = run_signals(setup.groups[name].signals, learner.signal_states, experience, contexts)

    bonuses = {name: outputs.rewards for name, outputs in signals.items()}
    returns_by_group, next_carry = all_returns(trajectory.replace(groups=groups), carry, hypers, bonuses)

    updated, reports = {}, {}
    for (name, returns), shuffle_key in zip(returns_by_group.items(), shuffle_keys, strict=True):
        group_setup, group, outputs = setup.groups[name], groups[name], signals[name]
        learner = learners[name].with_signal_states(outputs.states)
        rows = pack(returns.ready, returns.decided, returns.ended, group_setup.row_length, group.stride)
        updated[name], steps = update(
            group_setup, learner, group, carry.open[name], returns, outputs, rows, hypers[name], shuffle_key
        )
        reports[name] = LearnReport.of(steps, outputs, returns, reward_correlation(group, trajectory.world))
    return updated, next_carry.replace(costs=open_costs), reports


def _costs(
    trajectory: Trajectory, carry: Carry, hypers: Hypers, sums: EpisodeStats
) -> tuple[dict[str, Costs], dict[str, dict[str, jax.Array]]]:
    """By group: what its limits need, and the costs to carry into the next rollout."""
    groups = {name: trajectory.groups[name] for name in carry.costs}
    times, costs, carried = exponents(trajectory.replace(groups=groups), carry.open, carry.clocks)[0], {}, {}
    for name, before in carry.costs.items():
        spent, carried[name] = decision_costs(groups[name], carry.open[name], before, times[name], hypers[name].gamma)
        ended = trajectory.learner_side().groups[name].outcome.counted
        lives = {cost: Moments.of(sums.groups[name].costs[cost], ended).pooled() for cost in before}
        costs[name] = spent._replace(life_sums=lives)
    return costs, carried


def _contexts(
    learner: Learner, hyper: Hyper, demos: Mapping[str, Demonstrations], key: jax.Array
) -> dict[str, Context]:
    keys = dict(zip(learner.signals, jax.random.split(key, len(learner.signals)), strict=True))
    return {
        name: Context(learner.weights, keys[name], hyper.strengths.get(name, 1.0), demos.get(name), hyper.gae_lambda)
        for name in learner.signals
    }


def split_key(key: jax.Array) -> jax.Array:
    """The keys for the next update, for this one's rollout, and for its learning."""
    return jax.random.split(key, 3)


def _report(
    setup: Setup,
    state: TrainState,
    trajectory: Trajectory,
    sums: EpisodeStats,
    learning: dict[str, LearnReport],
    faults: Faults,
) -> UpdateReport:
    layout, groups = setup.collector.layout, sums.groups
    mates = {(a, b): (groups[a].teams & groups[b].teams).any() for a, b in combinations(setup.learning, 2)}
    scores = match_scores(trajectory, sums, setup.config.self_play.pool_size + 1)
    summary = summarize(trajectory, sums, layout.worlds if layout.size > 1 else None)
    return UpdateReport(
        summary, learning, collectives.total(mates), scores, faults.with_flags(_signal_flags(state, learning))
    )


def _signal_flags(state: TrainState, learning: dict[str, LearnReport]) -> Flags:
    """A fault for each signal whose reward is not finite, or whose state holds a NaN."""
    flags: Flags = {}
    for group, learner in state.learners.items():
        for name, total in learning[group].bonuses.items():
            flags[Rule(group, f"the reward of the signal {name} is NaN or infinite.")] = ~jnp.isfinite(total)
        for name, signal_state in learner.signal_states.items():
            floats = (array for array in jax.tree.leaves(signal_state) if jnp.issubdtype(array.dtype, jnp.floating))
            found = [jnp.isnan(array).any() for array in floats]
            flags[Rule(group, f"the state of the signal {name} holds a NaN.")] = jnp.array(found, bool).any()
    return flags
