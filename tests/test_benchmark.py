"""The benchmark's baseline has to do the trainer's work, or its ratios mean nothing. Nothing here is timed."""

import importlib

import chex
import jax
import pytest

from jaxrl.training.run import begin
from tests.support.runs import ROOT


@pytest.fixture
def rigs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("benchmarks.rigs")


@pytest.mark.long
def test_the_dense_baseline_learns_what_the_trainer_does_when_all_are_alive(rigs):
    ppo = {"rollout_length": 8, "sequence_length": 8, "minibatch_size": 2 * 24 * 8}
    trainer = rigs.crowd_trainer([1.0, 0.25], 2, network={"hidden": 8}, ppo=ppo)
    state = begin(trainer).state
    rollout = rigs.rollout_program(trainer, state)
    assert rollout(rigs.at_lesson(trainer, state, 1)).groups["agent"].trained.mean() == pytest.approx(0.25)
    played = rollout(state)
    packed, dense = (rigs.update_program(trainer, state, played, length)(state, played)[0] for length in (None, 8))
    assert packed["agent"].optimizer.steps == 2
    chex.assert_trees_all_close(*jax.device_get((packed, dense)), atol=1e-4, rtol=1e-3)
