"""What happened in a rollout: summed on the device, then named on the host."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.envs.infos import SUM, LastInfo, by_name, with_sums
from jaxrl.rollout.episode_stats import EpisodeStats
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.runtime import cluster, collectives
from jaxrl.slots.events import NO_GROUP
from jaxrl.slots.spec import SOLE_GROUP

T = TypeVar("T")
Metrics = dict[str, Any]
_LIFE_METRICS = ("life_return", "life_length")
ENDINGS = {"": ("deaths", "truncations"), "ended_": ("deaths",), "cut_": ("truncations",)}
LIFE_MEANS = {kind + key: ends for kind, ends in ENDINGS.items() for key in _LIFE_METRICS}  # each with its counters
COUNTERS = ("decisions", "births", "deaths", "truncations", "reward_total", "empty_masks")


class Summary(struct.PyTreeNode):
    groups: dict[str, dict[str, jax.Array]]
    world: dict[str, jax.Array]
    stats: dict[str, jax.Array]


def summarize(trajectory: Trajectory, sums: EpisodeStats, real_worlds: int | None = None) -> Summary:
    """`sums` is the tick-by-tick output of `accumulate`. `real_worlds` is over all devices, and without padding."""
    ours, groups = trajectory.learner_side(), {}
    world = ours.world
    env_steps = len(world.done) * (real_worlds or world.done.shape[1])
    for name, group in ours.groups.items():
        presence, outcome, so_far = group.presence, group.outcome, sums.groups[name]
        died = outcome.counted & ~outcome.truncated
        groups[name] = {
            "decisions": group.trained.sum(),
            "births": presence.born.sum(),
            "deaths": died.sum(),
            "truncations": outcome.truncated.sum(),
            "empty_masks": group.unblocked.sum(),
            "own_reward": (presence.birth_reward + outcome.reward).sum() + world.stray_by_group[name].sum(),
            "other_reward": (world.team_reward * so_far.teams).sum(),
            "alive": trajectory.groups[name].presence.alive.sum(),
            "episodes": trajectory.episodes_of(so_far.teams).sum(),
            "episode_return": jnp.where(world.done, sums.episode_return(name), 0).sum(),
        }
        costs = {} if trajectory.exact_rewards else so_far.costs  # a Python world's are among the numbers of its infos
        of_lives = {"life_return": so_far.life_return, "life_length": so_far.life_length}
        for key, values in (of_lives | {cost + SUM: values for cost, values in costs.items()}).items():
            groups[name][f"ended_{key}"] = jnp.where(died, values, 0).sum()
            groups[name][f"cut_{key}"] = jnp.where(outcome.truncated, values, 0).sum()
    totals = {
        "episodes": trajectory.episodes(group.teams for group in sums.groups.values()).sum(),
        "other_reward": world.team_reward.sum() + jnp.sum(world.stray_by_group.get(NO_GROUP, 0)),
        "episode_return": jnp.where(world.done, sums.episode_return(), 0).sum(),
    }
    groups, totals, stats = collectives.total(
        (groups, totals, {name: stat.sum() for name, stat in world.stats.items()})
    )
    for name, group in ours.groups.items():
        groups[name]["slots"] = jnp.float32(env_steps * group.trained.shape[-1])
    return Summary(groups, totals | {"env_steps": jnp.int32(env_steps)}, stats)


def name_summary(summary: Summary) -> tuple[Metrics, Metrics]:
    """Counts to be added up over a run, and this rollout's means.

    `summary` holds Python numbers. A mean of nothing is None.
    """
    counts = {"env_steps": summary.world["env_steps"], "episodes": summary.world["episodes"]}
    means: Metrics = {}
    views = {"": add_up(summary.groups.values()) | summary.world}
    views |= {f"{name}/": summary.groups[name] for name in named_groups(summary.groups)}
    for prefix, sums in views.items():
        sums = sums | {"reward_total": sums["own_reward"] + sums["other_reward"]}
        lives = sums["deaths"] + sums["truncations"]
        of_lives = [
            *_LIFE_METRICS,
            *(key.removeprefix("cut_") for key in sums if key[:4] == "cut_" and key.endswith(SUM)),
        ]
        counts |= {prefix + key: sums[key] for key in COUNTERS}
        means |= {
            f"{prefix}episode_return": ratio(sums["episode_return"], sums["episodes"]),
            **{prefix + key: ratio(sums[f"ended_{key}"] + sums[f"cut_{key}"], lives) for key in of_lives},
            **{f"{prefix}ended_{key}": ratio(sums[f"ended_{key}"], sums["deaths"]) for key in of_lives},
            **{f"{prefix}cut_{key}": ratio(sums[f"cut_{key}"], sums["truncations"]) for key in of_lives},
            f"{prefix}occupancy": ratio(sums["alive"], sums["slots"]),
        }
    return counts, means


def mean_stats(summary: Summary) -> Metrics:
    """The means of the environment's own stats, over the episodes that ended."""
    return {name: ratio(total, summary.world["episodes"]) for name, total in summary.stats.items()}


def mean_infos(infos: Sequence[LastInfo], groups: Iterable[str]) -> Metrics:
    """The means of the numbers in a Python environment's last infos, over the lives that ended in any process."""
    local = {
        name: (sum(values), len(values)) for name, values in by_name(with_sums(infos), named_groups(groups)).items()
    }
    totals: dict[str, np.ndarray] = {}
    for sums in cluster.from_all(local):
        totals |= {name: np.add(totals.get(name, 0), pair) for name, pair in sums.items()}
    return {name: float(total / count) for name, (total, count) in totals.items()}


def with_stats(metrics: Metrics, stats: Metrics) -> Metrics:
    """A stat keeps its own name, unless that is taken."""
    return metrics | {f"stats/{name}" if name in metrics else name: value for name, value in stats.items()}


def look_up(metrics: Metrics, key: str) -> Any:
    """`stats/NAME` always names the stat."""
    return metrics.get(key, metrics.get(key.removeprefix("stats/")))


def named_groups(groups: Iterable[str]) -> list[str]:
    """The groups that get metrics of their own, beside the totals."""
    return [] if list(groups) == [SOLE_GROUP] else list(groups)


def add_up(trees: Iterable[T]) -> T:
    return jax.tree.map(lambda *parts: sum(parts), *trees)


def to_python(tree: T) -> T:
    """Scalars fetched in one transfer, as Python numbers, whose sums cannot overflow."""
    return jax.tree.map(lambda value: value.tolist(), jax.device_get(tree))


def ratio(total: float | jax.Array, count: float | jax.Array) -> float | None:
    return float(total / count) if count else None
