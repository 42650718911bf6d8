"""A long run with constant respawning and forced resets. Run it with `pytest -m slow -rP`."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support.builds import build, ledgers
from tests.support.learning import report
from tests.support.runs import start_script, strict_lines

pytestmark = pytest.mark.slow

WORLD = """
import random
import numpy as np
from gymnasium import spaces

class Brawl:
    '''Up to 32 fighters. The dead come back a few ticks later, under their old id or a new one.'''

    SEEN, MOVES = spaces.Box(0, 1, (2,)), spaces.Discrete(2)
    CUES = np.eye(2, dtype=np.float32)

    def observation_space(self, agent):
        return self.SEEN

    def action_space(self, agent):
        return self.MOVES

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random, self.born = random.Random(seed), 32
        self.agents, self.graves, self.cue = list(range(32)), [], 0
        return dict.fromkeys(self.agents, self.CUES[0]), {}

    def step(self, actions):
        rewards = {agent: float(action == self.cue) for agent, action in actions.items()}
        died = dict.fromkeys(self.random.sample(self.agents, 1), True)
        self.agents = [agent for agent in self.agents if agent not in died]
        if len(self.graves) > 3:
            self.born += 1
            self.agents.append(self.random.choice([self.graves.pop(0), self.born]))
        self.graves += died
        self.cue = self.random.getrandbits(1)
        return dict.fromkeys(self.agents, self.CUES[self.cue]), rewards, died, {}, {}
"""


def test_twenty_million_decisions_with_flat_memory_and_one_compilation():
    Path("brawl.py").write_text(WORLD)
    settings = ["env.num_envs=16", "env.workers=1", "env.max_episode_ticks=333", "network.hidden=16", "ppo.epochs=1"]
    last = soak("soak", "env.id=brawl.py:Brawl", "total_steps=20M", *settings)
    assert last["births"] > 500_000


def test_twenty_million_decisions_of_self_play_in_unity():
    """Half of them are the frozen opponents', which `total_steps` does not count."""
    scene = ["--env", build("--scene", "duel", "--size", 512), "env.max_episode_ticks=333", "self_play=true"]
    soak("unity soak", *scene, "total_steps=10.1M", "network.hidden=16", "ppo.epochs=1")
    (ledger,) = ledgers()
    report("unity soak", **{key: ledger[key] for key in ("decisions", "births", "resets")})
    assert ledger["decisions"] > 20_000_000 and ledger["births"] > 500_000 and ledger["resets"] > 100


def soak(name, *arguments):
    process = start_script(*arguments, "--run-dir", "run", stdout=subprocess.DEVNULL)
    trainer, megabytes = psutil.Process(process.pid), []
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            megabytes.append(sum(own.memory_info().rss for own in [trainer, *trainer.children()]) / 1e6)
        time.sleep(1)
    assert process.returncode == 0, process.stderr.read()
    last = strict_lines("run")[-1]
    quarters = [np.median(part) for part in np.array_split(megabytes, 4)]
    counts = {key: last[key] for key in ("decisions", "births", "episodes", "compilations", "wall_seconds")}
    report(name, megabytes=quarters, **counts)
    assert last["compilations"] == 1
    assert quarters[3] < 1.02 * min(quarters[1:3])  # the first holds the compilation
    return last
