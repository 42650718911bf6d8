"""Learning from demonstrations, each for three seeds. Run them with `pytest -m slow -rP`."""

import pytest

import jaxrl
from tests.support.learning import SEEDS, report
from tests.support.runs import ROOT
from tests.support.teachers import Lock, balance, swing_up

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("seed", SEEDS)]


def score(run):
    return jaxrl.evaluate(run.dir, episodes=64)["episode_return"]


@pytest.mark.parametrize("way", ["clone", "gail"])
@pytest.mark.parametrize(
    ("world", "expert", "steps", "target"),
    [("CartPole-v1", balance, 100_000, 450), ("Pendulum-v1", swing_up, 200_000, -700)],
)
def test_twenty_episodes_teach_without_a_reward(world, expert, steps, target, way, seed):
    """Pendulum's lives have one length, so GAIL gains nothing there by paying for survival. Its target is half way."""
    config = {"env": f"gymnasium:{world}", "seed": seed}
    jaxrl.record(expert, "d.csv", config, episodes=20)
    signals = {"gail": {"demos": "d.csv"}, "world_reward": False}
    run = jaxrl.clone("d.csv", config) if way == "clone" else jaxrl.train(config, signals=signals, total_steps=steps)
    report(f"{world} {way} {seed}", episode_return=(result := score(run)))
    assert result >= target


@pytest.mark.parametrize("signal", [None, "cloning", "gail"])
def test_a_sparse_task_needs_the_demonstrations(signal, seed):
    """A signal turns automatic exploration off, so the control has none either. With it, PPO can open this lock."""
    config = {"env": f"{ROOT}/tests/support/teachers.py:Lock", "seed": seed, "total_steps": 50_000}
    jaxrl.record(lambda obs: Lock.CODE[obs], "d.csv", config, episodes=1)
    run = jaxrl.train(config, signals={signal: {"demos": "d.csv"}} if signal else {"auto": False})
    report(f"lock {signal} {seed}", episode_return=(result := score(run)))
    assert result >= {"cloning": 0.9, "gail": 0.2}[signal] if signal else result < 0.1
