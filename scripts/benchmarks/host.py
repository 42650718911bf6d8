"""Python worlds: what the trainer adds to a tick, and what a second interpreter and the overlap change."""

import sys
from functools import partial
from typing import Any

import numpy as np

from benchmarks import worlds
from benchmarks.peers import in_turns, jaxrl_with
from benchmarks.timing import Findings, race
from jaxrl.config.load import load_config
from jaxrl.envs.host.worlds import HostWorlds
from jaxrl.envs.registry import open_worlds

_TICKS = 50


def tick_costs(found: Findings) -> None:
    """The trainer's share is a tick's time, less that of the environment by itself."""
    vector, rng = worlds.vector_cartpole(1024), np.random.default_rng(0)
    vector.reset(seed=0)
    pushes = rng.integers(2, size=(_TICKS, 1024))
    cases: dict[str, Any] = {
        "native vector CartPole of 1,024": (partial(worlds.vector_cartpole, 1024), 1024, 1, vector.step, 0.5),
        "16 worlds of 16 ids that do nothing": (worlds.Idle, 16, 16, None, 4),
        "64 worlds of 4 ids that do nothing": (partial(worlds.Idle, 4), 64, 4, None, 4),
        "64 worlds of 1 id that does nothing": (partial(worlds.Idle, 1), 64, 1, None, None),
    }
    for name, (make, count, agents, by_itself, target) in cases.items():
        with open_worlds(load_config({"env.num_envs": count}), make) as opened:
            assert isinstance(opened, HostWorlds)
            opened.start([0])

            def ours(opened: HostWorlds = opened, count: int = count) -> None:
                for actions in pushes:
                    opened.exchange.actions["agent"][:] = actions[:count, None]
                    opened.send(0)

            seconds = race({"ours": ours, "own": lambda step=by_itself: step and list(map(step, pushes))}, 9)
        cost = (seconds["ours"] - seconds["own"]) / (_TICKS * count * agents)
        found.ratio(f"Our cost for each agent and tick, {name}", 1e6 * cost, target, " µs", most=True)


def loops(found: Findings) -> None:
    """Whole loops, with the default network and sizes."""
    for name, env in {
        "CartPole-v1": "gymnasium:CartPole-v1",
        "simple_spread": "mpe2.simple_spread_v4:parallel_env",
    }.items():
        worker = {"env.id": env, "env.workers": 1, "ppo.overlap": False}
        seconds = in_turns({"worker": jaxrl_with(worker), "guest": jaxrl_with(worker | {"env.python": sys.executable})})
        found.ratio(f"env.python against an ordinary worker, {name}", seconds["worker"] / seconds["guest"], 0.9)
    for name in ("LunarLander-v3", "Hopper-v5"):
        seconds = in_turns({on: jaxrl_with({"env.id": f"gymnasium:{name}", "ppo.overlap": on}) for on in (True, False)})
        found.ratio(f"With ppo.overlap against without, {name}", seconds[False] / seconds[True])
