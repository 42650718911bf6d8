"""Learning while Python worlds play the next rollout."""

import json
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.config.load import load_config
from jaxrl.launch.resolve import resolve
from jaxrl.training.trainer import Trainer
from tests.support.host import Counter, Four, Ledger
from tests.support.runs import SMALL

KEYS = SMALL | {"env.num_envs": 3, "ppo.overlap": True}


def test_each_rollout_is_played_by_weights_that_are_exactly_one_update_old(monkeypatch):
    played, learnt, play = [], [], Trainer.play

    class Watch(jaxrl.Hook):
        def on_update(self, run, metrics):
            learnt.append(jax.device_get(run.state.weights))

    monkeypatch.setattr(Trainer, "play", lambda *given: played.append(jax.device_get(given[1])) or play(*given))
    runs = [jaxrl.train(env=Four, run_dir=name, total_steps=190, hooks=[Watch()], **KEYS) for name in "ab"]
    assert len(played) == len(learnt) == 10  # none is played that is not learnt from
    chex.assert_trees_all_equal(played[0], played[1])
    chex.assert_trees_all_equal(played[2:5], learnt[:3])
    chex.assert_trees_all_equal(learnt[:5], learnt[5:])
    assert [line["decisions"] for line in runs[0].metrics] == [39, 78, 117, 156, 195]


@pytest.mark.long
def test_counts_equal_the_worlds_own_while_its_slots_grow():
    Path("books").mkdir()
    last = jaxrl.train(env=lambda: Ledger("books"), run_dir="run", total_steps=1500, **KEYS).metrics[-1]
    books = [json.loads(file.read_text()) for file in Path("books").iterdir()]
    assert last["decisions"] == sum(len(book["decisions"]) for book in books)
    unreported = sum(book["totals"].get("reward", 0) for book in books) - last["reward_total"]
    assert 0 <= unreported <= 3 * 8  # what the last tick paid to a newborn counts with the tick that it first plays


def test_an_update_counts_although_the_world_fails_while_it_is_learnt():
    with pytest.raises(KeyError, match="orc"):
        jaxrl.train(env=lambda: Counter(fail="raise", at=30), run_dir="run", **KEYS)
    run = jaxrl.train(env=Counter, run_dir="run", resume=True, total_steps=100, **KEYS)
    assert [line["update"] for line in run.metrics] == [1, 2, 3] and run.metrics[1]["decisions"] == 78


@pytest.mark.long
def test_exploration_starts_with_a_rollout_already_played(capsys):
    class Barren(Four):
        def step(self, action):
            obs, _, died, cut, info = super().step(action)
            return obs, 0, died, cut, info

    run = jaxrl.train(env=Barren, run_dir="run", total_steps=22_000, **{"ppo.overlap": True, "network.hidden": 8})
    assert "signals.rnd is turned on" in capsys.readouterr().out
    assert np.isfinite(run.metrics[-1]["signals/rnd/loss"])


def test_it_is_off_where_a_rollout_depends_on_the_update_before():
    for keys in ({"env.id": "walk"}, {"env.id": "pettingzoo:tictactoe_v3", "self_play": True}):
        with resolve(load_config(None, keys | {"ppo.overlap": True})) as (config, _):
            assert not config.ppo.overlap
