"""From the command to a solved world, each trainer on its own best published settings."""

import tempfile
from contextlib import closing

import numpy as np

from benchmarks import puffer, sb3
from benchmarks.commands import follow_run
from benchmarks.peers import is_installed, theirs
from benchmarks.timing import Findings

_WORLDS = {"CartPole-v1": (475, "300k"), "LunarLander-v3": (200, "1M")}  # the return that solves it, and our budget
_OURS = ("network.memory=none", "network.hidden=64")  # for a world whose observation tells all, as the peers' are
_PEERS = {"stable_baselines3": sb3, "pufferlib": puffer}
_SEEDS, _PATIENCE = 3, 3


def time_to_solve(found: Findings) -> None:
    """With warm caches. A peer is stopped once it has had `_PATIENCE` times our time, and is counted at that."""
    peers = {name: module for name, module in _PEERS.items() if is_installed(found, name)}
    for world, (goal, budget) in _WORLDS.items():
        arguments = [f"env.id=gymnasium:{world}", f"total_steps={budget}", *_OURS]
        seconds: dict[str, list[float]] = {name: [] for name in ("jaxrl", *peers)}
        with tempfile.TemporaryDirectory() as cache:
            _our_seconds(arguments, cache, -np.inf)
            for seed in range(_SEEDS):
                seconds["jaxrl"].append(ours := _our_seconds([*arguments, f"seed={seed}"], cache, goal))
                found.notes.append(f"{world}, seed {seed}: jaxrl solved it after {ours:.1f} s.")
                for name, module in peers.items():
                    with closing(theirs(module, "published", world, seed)) as run:
                        taken, _, recent = next(now for now in run if now[2] >= goal or now[0] > _PATIENCE * ours)
                    seconds[name].append(taken)
                    found.notes.append(f"{world}, seed {seed}: {name} was at {recent:.0f} after {taken:.1f} s.")
        for name in peers:
            found.ratio(f"{world} to {goal}, against {name}", np.median(seconds[name]) / np.median(seconds["jaxrl"]), 2)


def _our_seconds(arguments: list[str], cache: str, goal: float) -> float:
    returns: list[float] = []
    with closing(follow_run(arguments, cache)) as lines:
        for seconds, line in lines:
            returns += [line["episode_return"]] * (line["episodes"] - len(returns))
            if sum(returns[-sb3.EPISODES :]) / sb3.EPISODES >= goal:
                return seconds
    raise RuntimeError(f"jaxrl did not reach {goal} with {arguments}.")
