"""The learning suite's script. Its results are in docs/results.md."""

import json
import subprocess
import sys

import pytest

from jaxrl.config.load import load_config
from tests.support.runs import ROOT

sys.path.insert(0, str(ROOT / "scripts"))
from learning.report import meets_target
from learning.score import interquartile_mean
from learning.tasks import TASKS


def suite(*words):
    return subprocess.run([sys.executable, ROOT / "scripts" / "suite.py", *words], capture_output=True, text=True)


def test_the_score_leaves_out_the_best_and_the_worst_quarter():
    assert interquartile_mean([[-50], [0.5], [1.5], [900]]) == (1, 1, 1)
    score, low, high = interquartile_mean([[0, 1, 1], [0.5, 0.5, 1], [1, 1, 1]])
    assert score == pytest.approx(0.9) and 0.5 <= low < score < high <= 1


def test_a_target_is_met_by_the_median_with_no_seed_at_random_play():
    assert meets_target("acrobot", [-80, -84, -200])
    assert not meets_target("acrobot", [-80, -84, -500]) and not meets_target("acrobot", [-80, -86, -86])


def test_a_task_sets_nothing_about_learning():
    for task in TASKS.values():
        assert task.env.keys() <= {"id", "kwargs", "teams"}
        config = load_config(task.config, {"env": task.env, "groups": task.groups})
        assert task.config == "smax" or (config.ppo, config.network) == (load_config().ppo, load_config().network)


@pytest.mark.long
def test_the_suite_trains_reports_and_goes_on_where_it_stopped(tmp_path):
    words = ["pendulum", "total_steps=200", "env.num_envs=8", "network.hidden=8", "--seeds", "1", "--out", "out"]
    first = suite(*words)
    assert first.returncode == 0, first.stdout + first.stderr
    result = json.loads((tmp_path / "out/pendulum/seed-0/result.json").read_text())["result"]
    assert result == pytest.approx(TASKS["pendulum"].random, rel=0.2)
    assert f"{result:,.0f}" in (tmp_path / "out/results.md").read_text() and (tmp_path / "out/results.png").exists()
    again = suite(*words)
    assert "seed 0" in first.stdout and "seed 0" not in again.stdout and again.stdout in first.stdout
    assert "another --out" in suite(*words, "ppo.epochs=1").stderr
