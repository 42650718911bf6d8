"""Statistics from the infos of Python environments."""

import csv
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import jaxrl
from jaxrl.envs.infos import LastInfo, by_name, numbers_in, with_sums
from tests.support.host import Four, Replay, Scored, drive, started
from tests.support.runs import SMALL


def filed(env, ticks, **settings):
    with started(env, **settings) as worlds:
        drive(worlds, ticks)
        worlds.infos.file(0, range(worlds.count), None)
        return by_name(with_sums(worlds.last_infos()), worlds.spec.groups.keys() - {"agent"})


def test_numbers_are_kept_and_all_else_is_skipped():
    info = {"a": np.float32(2), "b": {"c": np.ones(1, int), 4: False}, "is_success": np.True_, "action_mask": [1]}
    info |= {"text": "3", "array": np.ones(2), "nan": np.nan, "none": None, "object": object()}
    assert numbers_in(info) == {"a": 2, "b/c": 1, "b/4": 0, "success_rate": 1}


def test_each_life_gives_its_last_info_and_the_episode_its_own():
    obs = dict.fromkeys(["red_0", "blue_0"], np.zeros(2))
    env = Replay(
        (list(obs), obs),
        (["blue_0"], obs, {}, {"red_0": True}, {}, {"red_0": {"kills": 1}, "blue_0": {"kills": 9}}),
        ([], obs, {}, {}, {"blue_0": True}, {"blue_0": {"kills": 3}, "__common__": {"rounds": 2}}),
    )
    found = filed(env, 2, groups={"red": {"agents": "red_*"}, "blue": {"agents": "blue_*"}})
    apart = {"ended_kills": [1], "cut_kills": [3], "red/ended_kills": [1], "blue/cut_kills": [3]}
    assert (found["kills_sum"], found["blue/cut_kills_sum"]) == ([12, 1], [12])
    assert {name: found[name] for name in found if not name.endswith("_sum")} == {
        "rounds": [2],
        "kills": [3, 1],
        "blue/kills": [3],
        "red/kills": [1],
    } | apart


def test_a_name_from_the_world_is_not_taken_for_a_mean_by_ending():
    info = LastInfo({"wood": 1, "cut_wood": 2}, world=0, group="agent", is_cut=True)
    assert by_name([info], []) == {"wood": [1], "cut_wood": [2], "cut_cut_wood": [2]}


def test_a_turn_based_game_gives_the_infos_of_the_agents_that_it_removes():
    from pettingzoo.classic.rps import rps

    class Counting(rps.raw_env):
        def step(self, action):
            super().step(action)
            self.infos = {agent: {"moves": self.num_moves} for agent in self.agents}

    sums = {"moves_sum": [6, 6], "cut_moves_sum": [6, 6]}  # each agent is handed 1, 2 and 3, on its own turns
    assert filed(lambda: Counting(max_cycles=3), 6) == {"moves": [3, 3], "cut_moves": [3, 3]} | sums


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vectorised_environment_gives_infos_in_every_mode(mode):
    env = gymnasium.vector.SyncVectorEnv(
        [lambda: gymnasium.wrappers.RecordEpisodeStatistics(Four())] * 2, autoreset_mode=mode
    )
    found = filed(env, 5)
    assert found["episode/r"] == found["episode/ended_r"] == [4, 4]


def test_a_life_that_the_trainer_cuts_gives_its_info_too():
    found = filed(Scored, 1, env_keys={"max_episode_ticks": 1})
    assert found["stage/ticks"] == found["stage/cut_ticks"] == [1]


def test_names_beyond_the_limit_are_dropped_with_a_warning(capsys):
    class Wordy(Four):
        def step(self, action):
            return *super().step(action)[:4], dict.fromkeys(range(70), 1)

    forms = ("{}", "ended_{}", "{}_sum", "ended_{}_sum")
    assert set(filed(Wordy, 8)) == {form.format(number) for form in forms for number in range(64)}
    assert capsys.readouterr().err.count("more than 64 names") == 1


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.long)])
def test_info_statistics_are_logged_evaluated_plotted_and_steer_the_run(workers, capsys):
    lessons = [{"value": 1, "until": {"success_rate": 0.9}, "window": 5}, {"value": 2, "until": {"sucess": 1}}, 3]
    env = {"id": Scored, "num_envs": 6, "workers": workers, "params": {"level": lessons}}
    run = jaxrl.train(SMALL, env=env, total_steps=1500, checkpoint={"best_by": "stage/ticks"})
    for line in run.metrics:
        assert line["stage/ticks"] == pytest.approx(line["life_length"]) and line["stats/decisions"] == 7
    assert run.metrics[-1]["lesson/level"] == 2 and run.metrics[-1]["compilations"] == 1
    warnings = [line for line in capsys.readouterr().err.splitlines() if "waits for" in line]
    assert len(warnings) == 1 and "'sucess'" in warnings[0] and "Did you mean 'success_rate'?" in warnings[0]
    result = jaxrl.evaluate(run.dir, env=Scored, episodes=12, best=True)
    assert 2 < result["stage/ticks"] == pytest.approx(result["life_length"]), "short lives are not favoured"
    assert result["stage/ticks_stderr"] == pytest.approx(result["life_length_stderr"]) and result["success_rate"] == 1
    assert jaxrl.plot(run.dir, metrics=["success_rate"], output="rate.png")


def test_a_typo_for_one_of_the_trainers_own_metrics_is_still_refused_at_once():
    with pytest.raises(jaxrl.ConfigError, match="Did you mean 'episode_return'"):
        jaxrl.train(SMALL, env=Scored, checkpoint={"best_by": "episode_retrun"})


class Dosed(Four):
    """A dose on the second tick of every other life, and a result on each last tick."""

    lives = 0

    def step(self, action):
        *rest, _ = super().step(action)
        self.lives += self.tick == 1
        info = {"dose": 2.5} if self.tick == 2 and self.lives % 2 else {}
        return *rest, info | ({"cured": 1, "patient": "007"} if self.tick == 4 else {})


@pytest.mark.parametrize("form", ["stacked", "table", "vector"])
def test_a_number_from_along_the_way_is_summed_over_every_life(form):
    env = gymnasium.vector.SyncVectorEnv([Dosed], autoreset_mode="SameStep") if form == "vector" else Dosed
    found = filed(env, 16, is_only_played=form == "table")
    assert found["dose_sum"] == found["ended_dose_sum"] == [2.5, 0, 2.5, 0]
    assert found["cured"] == [1] * 4 and "cured_sum" not in found and "dose" not in found


def test_records_carry_text_and_each_decisions_tick_and_info():
    run = jaxrl.train(SMALL, env=Dosed, run_dir="run", total_steps=20, **{"env.num_envs": 1})
    result = jaxrl.evaluate(run.dir, env=Dosed, episodes=2, records="lives.csv", decisions="decisions.csv")
    lives, decisions = (
        list(csv.DictReader(Path(name).read_text("utf-8-sig").splitlines())) for name in ("lives.csv", "decisions.csv")
    )
    assert result["dose_sum"] == 1.25 and [(row["patient"], row["dose_sum"]) for row in lives] == [
        ("'007", "2.5"),
        ("'007", "0.0"),
    ]
    assert [row["tick"] for row in decisions] == list("01230123")
    assert [row["info.dose"] for row in decisions[:4]] == ["", "2.5", "", ""] and decisions[3]["info.patient"] == "'007"


def test_a_life_without_numbers_counts_as_0_before_any_has_had_one():
    class Rare(Dosed):
        def step(self, action):
            *rest, _ = super().step(action)
            return *rest, {"hit": 1} if (self.lives, self.tick) == (3, 1) else {}

    assert sorted(filed(Rare, 16)["hit_sum"]) == sorted(filed(Rare, 16, is_only_played=True)["hit_sum"]) == [0, 0, 0, 1]


def test_a_shared_info_counts_for_every_life():
    obs, info = dict.fromkeys("ab", np.zeros(2)), {"__common__": {"cost": 1}, "b": {"cost": 5}}
    env = Replay(
        (["a", "b"], obs), (["a", "b"], obs, {}, {}, {}, info), ([], obs, {}, dict.fromkeys("ab", True), {}, info)
    )
    assert filed(env, 2)["cost_sum"] == [2, 10]


@pytest.mark.parametrize("style", ["cleared", "kept", "in place"])
def test_a_movers_cost_counts_once_however_long_the_game_shows_it(style):
    from pettingzoo.classic.rps import rps

    class Charging(rps.raw_env):
        def step(self, action):
            mover = self.agent_selection
            super().step(action)
            if action is not None and style == "in place":
                self.infos[mover]["cost"] = 1
            elif action is not None:
                self.infos = ({agent: {} for agent in self.agents} if style == "cleared" else self.infos) | {
                    mover: {"cost": 1}
                }

    assert filed(lambda: Charging(max_cycles=3), 6)["cost_sum"] == [3, 3]
