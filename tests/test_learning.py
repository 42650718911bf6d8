"""Learning runs on JAX worlds, each for three seeds. Run them with `pytest -m slow -rP`."""

import numpy as np
import pytest

import jaxrl
from tests.support.learning import SEEDS, first_reached, report

pytestmark = pytest.mark.slow


def test_memory_wins_the_arena():
    chance = jaxrl.check()["episode_return"]
    returns = {
        memory: [
            jaxrl.evaluate(jaxrl.train(seed=seed, network={"memory": memory}).dir, episodes=256)["episode_return"]
            for seed in SEEDS
        ]
        for memory in ("lstm", "none")
    }
    report("arena", random=chance, **returns)
    assert abs(chance) < 0.5 and min(returns["lstm"]) > 20
    assert min(returns["lstm"]) - max(returns["none"]) > max(np.ptp(own) for own in returns.values())


def test_bfloat16_learns_the_arena_as_well():
    runs = [jaxrl.train(seed=seed, network={"precision": "bfloat16"}) for seed in SEEDS]
    returns = [jaxrl.evaluate(run.dir, episodes=256)["episode_return"] for run in runs]
    report("arena bfloat16", episode_return=returns)
    assert min(returns) > 27


@pytest.mark.parametrize("seed", SEEDS)
def test_smax_wins_nine_in_ten_within_a_million_steps(seed):
    run = jaxrl.train("smax", seed=seed)
    reached = first_reached(run.metrics, "win_rate", 0.9)
    assert reached is not None
    report(f"smax {seed}", env_steps=reached["env_steps"], win_rate=jaxrl.evaluate(run.dir, episodes=256)["win_rate"])
    assert reached["env_steps"] <= 1_000_000


@pytest.mark.parametrize(("config", "target"), [("gymnax_cartpole", 475), ("gymnax_pendulum", -200)])
def test_gymnax(config, target):
    runs = [jaxrl.train(config, seed=seed) for seed in SEEDS]
    returns = [jaxrl.evaluate(run.dir, episodes=256)["episode_return"] for run in runs]
    report(config, episode_return=returns)
    assert min(returns) >= target
