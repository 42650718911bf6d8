"""A researcher's use of a ward: what is counted, the test set, records, comparisons and scripted players."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

import jaxrl
from jaxrl.evaluation.records import as_text
from jaxrl.evaluation.statistics import Series, estimate, ratings
from jaxrl.metrics.table import comparison_table, evaluation_table
from tests.support import ward
from tests.support.runs import SMALL, TINY, assert_refused, run_cli, stored_arrays, without_clocks

WARD = SMALL | {"env": {"id": "tests.support.ward:Ward", "num_envs": 4, "capacity": 5}, "total_steps": 600}
RULES = "tests.support.ward"
SQUADS = SMALL | {"env": {"id": "arena", "kwargs": {"teams": 2}, "num_envs": 4, "max_episode_ticks": 20}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    ward.LEDGER.clear()
    run = jaxrl.train(WARD, run_dir=tmp_path_factory.mktemp("ward") / "run")
    return run, list(ward.LEDGER)


def table(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def figures(result):
    return {key: value for key, value in result.items() if key not in ("checkpoint", "policy_update")}


def test_training_counts_ended_and_cut_lives_apart(run):
    lines, ended = run[0].metrics, [well for well in run[1] if well is not None]
    deaths = np.diff([0, *(line["deaths"] for line in lines)])
    assert deaths.sum() == len(ended) and lines[-1]["truncations"] == run[1].count(None)
    assert deaths @ [line["ended_life_return"] for line in lines] == pytest.approx(sum(ended))
    assert all(line["cut_life_return"] == 0 < line["life_return"] < line["ended_life_return"] for line in lines)
    for kind in ("", "ended_", "cut_"):
        assert all(line[f"{kind}success_rate"] == pytest.approx(line[f"{kind}life_return"]) for line in lines)


@pytest.mark.parametrize("episodes", [1, 7])
def test_the_mean_over_ended_lives_is_the_ward_s_own(run, episodes):
    ward.LEDGER.clear()
    result = jaxrl.evaluate(run[0].dir, episodes=episodes)
    ended = [well for well in ward.LEDGER if well is not None]
    assert (result["ended_lives"], result["cut_lives"]) == (len(ended), ward.LEDGER.count(None))
    assert result["ended_life_return"] == pytest.approx(np.mean(ended)) == result["ended_success_rate"]
    assert result["success_rate"] == pytest.approx(sum(ended) / len(ward.LEDGER))
    assert Path(result["checkpoint"]).parent == run[0].dir / "checkpoints" and result["fixed_cases"]


def test_a_table_gives_means_by_ending_only_if_lives_stopped_in_both_ways(run):
    result = jaxrl.compare({"run": run[0].dir, "hasty": ward.hasty}, episodes=7)
    mixed, hasty = map(evaluation_table, result["players"].values())
    assert all("cut_success_rate" in text for text in (mixed, comparison_table(result)))
    assert "cut_lives" in hasty and "success_rate" in hasty and not re.search("(ended|cut)_(life_|success)", hasty)


def test_a_table_keeps_a_figure_of_the_world_s_that_is_named_like_a_mean_by_ending(run):
    result = jaxrl.compare({"run": run[0].dir, "hasty": ward.hasty}, episodes=2)["players"]["hasty"]
    result |= {"wood": 5.0, "wood_stderr": None, "cut_wood": 2.0, "cut_wood_stderr": None}
    assert "cut_wood" in evaluation_table(result)


def test_an_episode_depends_on_the_seed_and_its_number_alone(run):
    def lives(episodes, **keys):
        jaxrl.evaluate(run[0].dir, episodes=episodes, records="lives.csv", **keys)
        return table("lives.csv")

    few, many = lives(5, env={"num_envs": 2}), lives(11, env={"num_envs": 4, "workers": 2})
    assert few == [row for row in many if int(row["episode"]) < 5] != lives(5, seed=1, env={"num_envs": 2})
    assert {row["episode"] for row in many} == set(map(str, range(11)))


def test_a_jax_world_s_episodes_do_too(finished_run):
    few, many = (jaxrl.evaluate(finished_run.dir, episodes=9, env={"num_envs": count}) for count in (2, 9))
    assert few == pytest.approx(many)


def test_a_world_that_cannot_be_seeded_so_says_it(run, capsys):
    assert "not a fixed test set" in run_cli(capsys, "eval", run[0].dir, "--lives", 9, "--records", "lives.csv").out
    assert len(table("lives.csv")) == 9 and table("lives.csv")[0]["agent"] == "'007"


def test_players_meet_the_same_cases_and_are_compared_in_pairs(run, capsys):
    players = [run[0].dir, f"{RULES}:careful", f"{RULES}:hasty"]
    files = ["--records", "lives.csv", "--decisions", "decisions.csv", "-o", "picture.png"]
    result = json.loads(run_cli(capsys, "eval", *players, "--episodes", 30, "--json", *files).out)
    trained, careful, hasty = result["players"].values()
    assert careful["ended_life_return"] == 1 and hasty["life_length"] == 1 and Path("picture.png").is_file()
    assert figures(trained).items() <= alone(run).items()
    gap = result["differences"][2]
    assert (
        gap["ended_life_return"] == pytest.approx(1 - hasty["ended_life_return"]) and gap["ended_life_return_low"] > 0
    )

    lives, decisions = table("lives.csv"), table("decisions.csv")
    firsts = [row for row in decisions if row["decision"] == "0" and row["agent"] == "'007"]
    starts = [{row["episode"]: row["obs[0]"] for row in firsts[::-1] if row["player"] == str(one)} for one in players]
    assert starts[0] == starts[1] == starts[2] and len(set(starts[0].values())) == 30
    assert {row["agent"] for row in lives} == {"'007", "'=1+1", "'1e5", "'SEPT2", "Zoë"}
    assert (
        " ".join(lives[0])
        == "player episode life agent group return length ending health success_rate health_sum success_rate_sum"
    )
    by_life = {(row["player"], row["life"]): [] for row in lives}
    for row in decisions:
        by_life[row["player"], row["life"]].append(float(row["reward"]))
        assert "careful" not in row["player"] or int(row["action"]) == (float(row["obs[0]"]) > 0.5)
    assert [(sum(own), len(own)) for own in by_life.values()] == [
        (float(row["return"]), int(row["length"])) for row in lives
    ]
    assert "difference" in run_cli(capsys, "eval", run[0].dir, "random", "--episodes", 2).out


def alone(run):
    return figures(jaxrl.evaluate(run[0].dir, episodes=30))


@pytest.mark.parametrize(
    ("text", "is_safe"),
    [
        *((text, True) for text in ("7", "bed_1", "mary", "")),
        *((text, False) for text in ["1-2", "-x", "@a", "TRUE", "'a"]),
    ],
)
def test_text_stays_text(text, is_safe):
    assert as_text(text) == (text if is_safe else f"'{text}")


@pytest.mark.parametrize(
    ("player", "named"),
    [
        (f"{RULES}:forbidden", ["forbidden gave 2", "action_mask"]),
        (f"{RULES}:carefull", ["careful"]),
        ("a.py", [":rule"]),
    ],
)
def test_a_wrong_player_is_named(run, capsys, player, named):
    assert_refused(run_cli(capsys, "eval", run[0].dir, f"groups.agent.plays={player}"), *named)


@pytest.mark.parametrize("spread", [0, 0.3])
@pytest.mark.parametrize("episodes", [10, 32])
def test_intervals_cover_the_mean_also_where_an_episode_s_lives_are_alike(episodes, spread):
    rng, covered, paired = np.random.default_rng(0), 0, 0
    for _ in range(200):
        numbers = np.repeat(np.arange(episodes), rng.integers(1, 40, episodes))
        chance = 0.6 + spread * rng.uniform(-1, 1, episodes)[numbers]
        one, other = (Series(numbers, rng.random(len(numbers)) < chance - gap) for gap in (0, 0.1))
        covered += estimate(one).low < 0.6 < estimate(one).high
        paired += estimate(one, other).low < 0.1 < estimate(one, other).high
    assert 180 <= covered <= 198 and 180 <= paired <= 198


def test_ratings_are_those_behind_the_scores():
    true, numbers = np.array([1400, 1200, 1000]), np.arange(1000)
    chances = 1 / (1 + 10 ** ((true - true[:, None]) / 400))
    scores = {pair: Series(numbers, 1.0 * (numbers < 1000 * chances[pair])) for pair in [(0, 1), (0, 2), (1, 2)]}
    np.testing.assert_allclose([own.mean for own in ratings(scores, 3, 1000)], true, atol=2)
    rout = ratings({(0, 1): Series(numbers, np.ones(1000))}, 2, 1000)
    assert rout[0].mean == pytest.approx(1200 + 200 * np.log10(2001))


@pytest.mark.long
def test_two_sides_play_everyone_against_everyone(capsys):
    run = jaxrl.train(SQUADS, total_steps=1, self_play=True, eval={"every": 1, "episodes": 4})
    assert run.metrics[0]["eval/matches"] == 4
    export = jaxrl.export(run.dir, "squad.safetensors")
    result = jaxrl.compare({"run": run.dir, "export": export, "idle": lambda obs: [0, 0]}, episodes=6, output="a.png")
    itself, idle, again = result["matches"]
    assert itself["team_0/matches"] == itself["team_1/matches"] == 3
    assert idle | {"player": "export"} == again
    assert np.mean([own["rating"] for own in result["players"].values()]) == pytest.approx(1200)
    assert "against 2" in run_cli(capsys, "eval", run.dir, "random", "--episodes", 2).out


def test_a_group_is_played_in_training_by_a_run_or_a_function(run):
    groups = {"ours": {"agents": "007"}, "frozen": {"agents": "=*", "plays": run[0].dir}}
    groups["ruled"] = {"agents": "*", "plays": f"{RULES}:careful"}
    mixed = jaxrl.train(WARD, groups=groups, total_steps=50)
    line = mixed.metrics[-1]
    assert (
        line["ruled/ended_life_return"] == 1 and line["frozen/deaths"] and line["decisions"] == line["ours/decisions"]
    )
    assert {name.split("/")[1] for name in stored_arrays(mixed.dir) if name.startswith("policy/")} == {"ours"}


def test_a_function_that_fails_in_a_jax_world_raises_its_own_error(finished_run):
    with pytest.raises(KeyError, match="dose"):
        jaxrl.evaluate(finished_run.dir, episodes=2, groups={"agent": {"plays": ward.broken}})


@pytest.mark.parametrize("world", ["jax", "python"])
def test_evaluating_leaves_training_as_it_is(world, run, finished_run):
    config, plain = (TINY, finished_run) if world == "jax" else (WARD, run[0])
    kwargs = {} if world == "jax" else {"pay": 10}
    watched = jaxrl.train(config, eval={"every": 250, "episodes": 3, "seed": 5, "kwargs": kwargs})
    lines = [{key: value for key, value in line.items() if not key.startswith("eval/")} for line in watched.metrics]
    assert without_clocks(lines) == without_clocks(plain.metrics)
    np.testing.assert_equal(stored_arrays(watched.dir), stored_arrays(plain.dir))
    evaluated = [line for line in watched.metrics if "eval/episodes" in line]
    assert [line["decisions"] // 250 for line in evaluated[:2]] == [1, 2] and evaluated[-1] == watched.metrics[-1]
    afterwards = jaxrl.evaluate(watched.dir, episodes=3, seed=5, env={"kwargs": kwargs})
    assert evaluated[-1]["eval/episode_return"] == pytest.approx(afterwards["episode_return"])


def test_patience_stops_a_run_for_good_and_keeps_the_best():
    settings = {"every": 1, "episodes": 4, "patience": 2}
    run = jaxrl.train(WARD | {"env": {"num_envs": 4}}, env=ward.Ward(), total_steps=1e5, eval=settings)
    scores = [line["eval/episode_return"] for line in run.metrics]
    assert np.argmax(scores) == len(scores) - 3
    best = jaxrl.evaluate(run.dir, env=ward.Ward, episodes=4, best=True)
    assert (best["episode_return"], best["policy_update"]) == (max(scores), len(scores) - 2)
    assert len(jaxrl.train(env=ward.Ward(), run_dir=run.dir, resume=True).metrics) == len(scores)
    first, second = map(json.loads, (run.dir / "starts.jsonl").read_text().splitlines())
    assert (first["after_update"], second["after_update"]) == (0, len(scores))
    assert first["device"].startswith("CPU") and first["command"] and first["versions"]["jax"]


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (["eval.patience=2"], ["eval.every"]),
        (["eval.every=1", "eval.patience=2", "checkpoint.best_by=life_return"], ["eval/life_return"]),
        (["eval.every=1", "checkpoint.best_by=eval/life_retrun"], ["life_return"]),
        (["groups.agent.random=true", "groups.agent.plays=random"], ["either"]),
    ],
)
def test_keys_that_cannot_work_are_refused(capsys, keys, named):
    assert_refused(run_cli(capsys, "train", "walk", *keys), *named)
