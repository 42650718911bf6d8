"""The worked examples. The slow tests install each simulator as its README says.

JAXRL_TEST_FLATLAND and JAXRL_TEST_GLUCOSE may name interpreters that have the simulator already.
"""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxrl
from jaxrl.config.load import load_config
from tests.support.runs import ROOT, run_cli

EXAMPLES = ROOT / "examples"
TARGETS = EXAMPLES / "targets/config.yaml"
SMALL = {
    "flatland": ["total_steps=500", "env.num_envs=2", "env.workers=1"],
    "glucose": ["total_steps=96", "env.num_envs=2"],
    "targets": ["total_steps=256", "env.num_envs=4"],
}


def readme_commands(name):
    blocks = re.findall(r"```sh\n(.*?)```", (EXAMPLES / name / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    return [shlex.split(line, comments=True) for line in "".join(blocks).replace("\\\n", "").splitlines()]


def follow_readme(name, capsys):
    """Runs its commands at a small size, and returns what the last evaluation reported."""
    Path("examples").symlink_to(EXAMPLES)
    python = os.environ.get(f"JAXRL_TEST_{name.upper()}")
    for program, *arguments in readme_commands(name):
        if program != "jaxrl":
            if not python:
                subprocess.run([sys.executable if program == "python3" else program, *arguments], check=True)
            continue
        if arguments[0] == "train":
            arguments = [f"env.python={python}" if python and "env.python=" in word else word for word in arguments]
            arguments += SMALL[name]
        if arguments[0] == "eval":
            arguments[arguments.index("--episodes") + 1] = "2"
            arguments.append("--json")
        result = run_cli(capsys, *arguments)
        assert result.status == 0, result.err
        if arguments[0] == "eval":
            report = json.loads(result.out)
    return report


@pytest.mark.parametrize("folder", sorted(path.parent for path in EXAMPLES.glob("*/config.yaml")), ids=lambda f: f.name)
def test_an_example_has_a_valid_config_one_training_command_and_a_small_picture(folder):
    load_config(folder / "config.yaml")
    commands = readme_commands(folder.name)
    assert [words[2] for words in commands if words[:2] == ["jaxrl", "train"]] == [
        f"examples/{folder.name}/config.yaml"
    ]
    links = re.findall(r"\]\(([^)#]+)", (folder / "README.md").read_text(encoding="utf-8"))
    assert all((folder / link).exists() for link in links if not link.startswith("https:"))
    pictures = [folder / link for link in links if link.endswith((".png", ".gif"))]
    assert pictures and all(picture.stat().st_size < 300_000 for picture in pictures)


def test_check_says_which_branch_points(capsys):
    assert "action.target chooses a row of obs.prey" in run_cli(capsys, "check", TARGETS).out
    assert "can learn to choose a row" in run_cli(capsys, "check", TARGETS, "network.pointers=null").out
    assert "a row of" not in run_cli(capsys, "check", TARGETS, "network.pointers={}").out


@pytest.mark.long
@pytest.mark.parametrize("keys", [{}, {"network.pointers": None}])
def test_what_is_learnt_on_eight_entities_holds_for_32(keys):
    run = jaxrl.train(TARGETS, run_dir="run", total_steps=100_000, **keys)
    few, many = (jaxrl.evaluate(run.dir, deterministic=True, **{"env.kwargs.most": most}) for most in (8, 32))
    assert min(few["episode_return"], many["episode_return"]) > 19


@pytest.mark.long
def test_the_targets_readme_runs(capsys):
    assert all(player["episode_return"] <= 20 for player in follow_readme("targets", capsys)["players"].values())


@pytest.mark.parametrize(
    ("oncoming", "mask", "is_departing", "action"),
    [
        ([0, 0, 0], [1, 1, 0, 0], 0, 1),
        ([0, 1, 0], [1, 1, 0, 1], 0, 0),
        ([1, 1, 0], [1, 1, 0, 1], 0, 3),
        ([0, 1, 0], [0, 1, 0, 1], 1, 3),
        ([0, 1, 0], [0, 1, 0, 1], 0, 1),
    ],
)
def test_the_flatland_rule_takes_the_shortest_free_way_or_waits(oncoming, mask, is_departing, action):
    careful = runpy.run_path(str(EXAMPLES / "flatland/rule.py"))["careful"]
    ways = np.float32([[0, 1, 0], [0.1, 0, 0], oncoming]).T
    assert careful({"ways": ways, "train": np.float32([is_departing])}, np.array(mask, bool)) == action


@pytest.mark.slow
def test_the_flatland_readme_runs_and_counts_every_train(capsys):
    report = follow_readme("flatland", capsys)
    assert report["fixed_cases"] and len(report["players"]) == 3
    for player in report["players"].values():
        assert player["ended_lives"] == 5 * player["episodes"]
        assert player["life_return"] == pytest.approx(player["success_rate"] - player["deadlocked"])


@pytest.mark.slow
def test_the_glucose_readme_runs_and_measures_percentages_of_a_day(capsys):
    report = follow_readme("glucose", capsys)
    assert report["fixed_cases"] and len(report["players"]) == 3
    for player in report["players"].values():
        assert 0 <= player["life_return"] + player["below_70_sum"] <= 100.001
