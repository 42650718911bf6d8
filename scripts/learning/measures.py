"""A task's result: a separate evaluation of the final policy, with actions drawn, in worlds that it has not met."""

from pathlib import Path
from typing import Any

import numpy as np

import jaxrl
from jaxrl.deploy.replay import replaying
from jaxrl.rollout.play import play
from learning.tasks import Task

_SEED = 1_000_000


def measure(task: Task, run_dir: Path, at_random: bool = False) -> float:
    overrides: dict[str, Any] = {"seed": _SEED}
    if at_random:
        overrides["groups"] = {name: {"random": True} for name in task.groups or ["agent"]}
    if task.metrics == ("red/outlives",):
        return _share_outlived(task, run_dir, overrides)
    figures = jaxrl.evaluate(run_dir, episodes=task.episodes, against=task.against, **overrides)
    return min(figures[metric] for metric in task.metrics)


def _share_outlived(task: Task, run_dir: Path, overrides: dict[str, Any]) -> float:
    """Of the battles in which blue loses more agents than red. The returns would let a side win by standing still."""
    with replaying(run_dir, None, overrides | {"env.num_envs": task.episodes}, task.episodes) as replay:
        lead, is_over = np.zeros(task.episodes), np.zeros(task.episodes, bool)
        for trajectory, _ in play(replay.worlds, replay.players_for, _SEED, 32):
            outcomes = (trajectory.groups[side].outcome for side in ("red", "blue"))
            red, blue = (np.asarray(side.ended & ~side.truncated).sum(-1) for side in outcomes)
            for gain, done in zip(blue - red, np.asarray(trajectory.world.done), strict=True):
                lead += gain * ~is_over
                is_over |= done
            if is_over.all():
                break
    return float(np.mean(lead > 0))
