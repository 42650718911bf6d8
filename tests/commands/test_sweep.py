from pathlib import Path

import pytest

import jaxrl
from jaxrl.commands.grid import results_table
from tests.support.runs import PER_UPDATE, TINY, assert_refused, run_cli, strict_lines, without_clocks, words

RATES = "ppo.learning_rate=2e-3,1e30"


def test_members_match_their_runs_alone_outlive_a_failure_and_resume(finished_run, capsys):
    keys = words(TINY | {"total_steps": 2 * PER_UPDATE, "checkpoint": {"every_seconds": 60}})
    first = run_cli(capsys, "sweep", *keys, "--seeds", 2, "--grid", RATES)
    assert first.status == 0 and "1e+30_seed-1 has stopped" in first.err
    good, bad = (line.split() for line in first.out.splitlines()[-2:])
    assert (
        good[:2] == ["0.002", "2"] and float(good[3]) < float(good[2]) < float(good[5]) and bad[1:] == ["0", "-", "-"]
    )

    assert_refused(run_cli(capsys, "train", "--run-dir", "runs/walk-sweep-1", "--resume"), "jaxrl sweep")
    runs = jaxrl.sweep(run_dir="runs/walk-sweep-1", resume=True, total_steps=4 * PER_UPDATE)
    assert [run.dir.name for run in runs[:2]] == ["ppo.learning_rate-0.002_seed-0", "ppo.learning_rate-0.002_seed-1"]
    same, other = (without_clocks(strict_lines(run.dir)) for run in runs[:2])
    assert len(same) == 4 and same != other
    for line, alone in zip(same, without_clocks(finished_run.metrics), strict=False):
        assert line == {key: own and pytest.approx(own, rel=1e-3, abs=1e-5) for key, own in alone.items()}
    assert jaxrl.load_policy(runs[1].dir).act({0: [0.5, 0.0]})[0] in range(4)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--grid", "network.hidden=8,16"], ["network.hidden", "learning_rate"]),
        (["--grid", "ppo.learning_rat=1,2"], ["Did you mean"]),
        (["--grid", "ppo.gamma=0.5,2"], ["ppo.gamma"]),
        (["--grid", "ppo.gamma"], ["list of values"]),
        (["--grid", "ppo.gamma=0.5", "--grid", "ppo.gamma=0.6"], ["twice"]),
        (["--seeds", 0], ["at least 1"]),
        (["env.id=gymnasium:CartPole-v1"], ["JAX world"]),
    ],
)
def test_what_cannot_be_swept_is_named(capsys, tmp_path, arguments, named):
    assert_refused(run_cli(capsys, "sweep", *arguments), *named)
    assert not list(tmp_path.iterdir())


def test_a_sweep_of_which_nothing_is_left_fails():
    with pytest.raises(jaxrl.JaxrlError, match="Every run"):
        jaxrl.sweep(TINY | {"env": {}}, env=TINY["env"], seeds=1, grid={"ppo.learning_rate": [1e30]})
    assert "id: walk" in next(Path("runs").glob("*/*/config.yaml")).read_text()


def test_the_interval_is_students():
    table = results_table("score", [({}, score) for score in (1.0, 2.0, 3.0)])
    assert table.split()[-5:] == ["3", "2", "-0.484", "to", "4.48"]
