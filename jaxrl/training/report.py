"""The few numbers that a step sends back to Python."""

from itertools import combinations

import jax
import jax.numpy as jnp

from jaxrl.ppo.report import LearnReport
from jaxrl.rollout.episode_stats import EpisodeStats, match_scores
from jaxrl.rollout.summary import summarize
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.runtime import collectives
from jaxrl.slots.faults import Faults, Flags, Rule
from jaxrl.training.setup import Setup
from jaxrl.training.state import TrainState, UpdateReport


def report_on(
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
        summary, learning, collectives.total(mates), scores, faults.also(_signal_flags(state, learning))
    )


def _signal_flags(state: TrainState, learning: dict[str, LearnReport]) -> Flags:
    flags: Flags = {}
    for group, learner in state.learners.items():
        for name, total in learning[group].bonuses.items():
            flags[Rule(group, f"the reward of the signal {name} is NaN or infinite.")] = ~jnp.isfinite(total)
        for name, held in learner.signal_states.items():
            found = [
                jnp.isnan(array).any() for array in jax.tree.leaves(held) if jnp.issubdtype(array.dtype, jnp.floating)
            ]
            flags[Rule(group, f"the state of the signal {name} holds a NaN.")] = jnp.array(found, bool).any()
    return flags
