"""`jaxrl play`, `jaxrl plot`, and the built-in worlds' own pictures."""

import json
import threading
from itertools import islice
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
from PIL import Image, ImageSequence

import jaxrl
from jaxrl.config.load import load_config, to_yaml
from jaxrl.envs.registry import open_worlds
from jaxrl.evaluation.video import frames_of
from jaxrl.metrics.plots.curves import draw_curves, seed_sets
from jaxrl.metrics.plots.timeline import slot_events
from jaxrl.metrics.table import evaluation_table
from jaxrl.rollout.play import play
from jaxrl.rollout.players import random_players
from tests.support import host
from tests.support.runs import assert_refused, run_cli
from tests.support.worlds import Clock

A = np.zeros(2, np.float32)


def test_a_gif_shows_whole_episodes(finished_run, capsys):
    arguments = ("play", finished_run.dir, "-o", "walk.gif", "--episodes", 2, "--fps", 20, "env.kwargs.time_limit=3")
    assert run_cli(capsys, *arguments).status == 0
    durations = [frame.info["duration"] for frame in ImageSequence.Iterator(Image.open("walk.gif"))]
    assert set(durations) == {50, 800} and durations.count(800) == 2 and durations[-1] == 800 and len(durations) <= 8
    assert_refused(run_cli(capsys, "play", finished_run.dir, "-o", "walk.mp4"), ".gif")


def film(env, count):
    config = load_config({"env": {"num_envs": 1} | (env if isinstance(env, dict) else {})})
    with open_worlds(config, None if isinstance(env, dict) else env, rendered=True) as worlds:
        frames = frames_of(config, worlds, random_players)
        return [next(frames) for _ in range(count)]


def test_a_python_world_is_asked_to_draw_and_its_last_move_is_seen(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    frames = film({"id": "pettingzoo:tictactoe_v3"}, 11)
    last = [is_last for _, is_last in frames].index(True)
    assert last >= 5 and len({image.tobytes() for image, _ in frames[: last + 1]}) == last + 1
    assert frames[last + 1][0].tobytes() == frames[0][0].tobytes()


class Timed(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return A, {}

    def step(self, action):
        return A, 0.0, True, False, {"hours": 2, "lock": threading.Lock()}

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)


def test_a_world_whose_infos_give_the_duration_is_filmed():
    config = load_config({"env": {"num_envs": 1, "duration": "hours"}})
    with open_worlds(config, Timed, rendered=True) as worlds:
        assert [is_last for _, is_last in islice(frames_of(config, worlds, random_players), 4)] == [False, True] * 2


def test_a_world_that_cannot_draw_is_told_so():
    with pytest.raises(jaxrl.ConfigError, match=r"no method render\(state\)"):
        film(Clock(), 1)
    with pytest.raises(jaxrl.ContractError, match="RGB array"):
        film(Clock(render=lambda state: None), 1)


def fake_run(name, returns, **config):
    Path(name).mkdir()
    Path(name, "config.yaml").write_text(to_yaml(load_config(config)))
    lines = (json.dumps({"decisions": 10 * n, "episode_return": own, "$a_$": 1}) for n, own in enumerate(returns, 1))
    Path(name, "metrics.jsonl").write_text("\n".join(lines) + "\n")
    return Path(name)


def test_seeds_share_a_line_with_a_band(capsys):
    runs = [
        fake_run("a", [0, 2, 4], seed=0),
        fake_run("b", [2, None, 8], seed=1),
        fake_run("c", [1], ppo={"epochs": 9}),
    ]
    figure = draw_curves(runs, None, "decisions")
    (axes,) = figure.axes
    assert [line.get_ydata().tolist() for line in axes.lines] == [[1, 3.5, 6], [1]]
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {0, 2, 4, 5, 8}
    assert [text.get_text().split()[0] for text in figure.legends[0].texts] == ["ppo.epochs=2", "ppo.epochs=9"]
    assert run_cli(capsys, "plot", *runs, "-o", "c.png", "--metric", "$a_$").status == 0 and Image.open("c.png").width
    assert_refused(run_cli(capsys, "plot", "a", "-o", "c.png", "--metric", "episode_retrun"), "'episode_return'")
    assert_refused(run_cli(capsys, "plot", "nowhere", "-o", "c.png"), "not a run folder")


def test_a_run_that_lacks_a_key_is_named_for_that():
    fake_run("with", [1], env={"kwargs": {"teams": 2}})
    fake_run("without", [1])
    assert list(seed_sets([Path("with"), Path("without")])) == ["env.kwargs.teams=2", "no env.kwargs.teams"]


def test_the_timeline_tells_deciding_waiting_death_and_truncation_apart():
    env = host.Replay(
        (["a", "b"], {"a": A, "b": A}),
        (["a", "b"], {"a": A}),
        (["b"], {"a": A, "b": A}, {}, {"a": True}),
        ([], {"b": A}, {}, {}, {"b": True}),
    )
    with host.started(env, start=False) as worlds:
        events = jax.tree.map(np.int32, slot_events(next(play(worlds, random_players, 0, 3))[0])["agent"])
    assert events["state"].tolist() == [[2, 2, 0], [2, 1, 2]] and events["birth"].tolist() == [[1, 0, 0]] * 2
    assert (np.argwhere(events["death"]).tolist(), np.argwhere(events["truncation"]).tolist()) == ([[0, 1]], [[1, 2]])
    assert Image.open(jaxrl.plot(None, "slots.png", timeline=True, ticks=3, env=env)).width > 1000


def test_the_table_has_a_column_for_each_group():
    result = {"capped": 0, "lives": 5, "score": 0.5, "score_stderr": 0.123, "a/b/lives": 2, "a/b/score": None}
    result |= {"score_low": 0.25, "score_high": 0.75}
    rows = [line.split() for line in evaluation_table(result).splitlines()]
    assert rows[:2] == [["all", "a/b", "95%", "interval"], ["lives", "5", "2"]]
    assert rows[2] == ["score", "0.50", "±", "0.12", "-", "0.25", "to", "0.75"]


def test_seeds_that_end_a_little_apart_draw_no_spike():
    runs = [fake_run(str(seed), [5 * seed] * (30 + seed), seed=seed) for seed in range(3)]
    assert set(draw_curves(runs, None, "decisions").axes[0].lines[0].get_ydata()) == {5}
