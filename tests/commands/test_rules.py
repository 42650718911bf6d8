from pathlib import Path

import gymnasium
import pytest

import jaxrl
from jaxrl.commands.rules import ruled_keys
from jaxrl.config.load import load_config
from jaxrl.envs.registry import open_worlds

CARTPOLE = {"env.id": "gymnasium:CartPole-v1"}
PYTHON = {"env.num_envs": 16, "ppo.minibatch_size": 512, "ppo.epochs": 4, "ppo.optimizer": "muon"}


def ruled(keys, env=None, processes=1):
    config = load_config(keys)
    with open_worlds(config, env) as worlds:
        return ruled_keys(config, worlds, processes)


@pytest.mark.parametrize(("steps", "growth"), [("10k", 1), ("1.9M", 1), ("2M", 2), ("5M", 4), ("1B", 4)])
def test_python_worlds_grow_with_the_budget(steps, growth):
    sizes = {"env.num_envs": 16 * growth, "ppo.minibatch_size": 512 * growth}
    assert ruled(CARTPOLE | {"total_steps": steps}) == PYTHON | sizes


@pytest.mark.parametrize(
    "given", [{"env.num_envs": 64}, {"ppo.minibatch_size": 1024}, {"ppo.epochs": 2}, {"ppo.optimizer": "adam"}], ids=str
)
def test_a_key_that_is_set_is_obeyed_even_at_the_schemas_default(given):
    assert ruled(CARTPOLE | given) == {key: value for key, value in PYTHON.items() if key not in given}


def test_crowded_worlds_are_fewer_but_every_worker_has_two():
    assert ruled({"env.id": "mpe2.simple_spread_v4:parallel_env", "env.kwargs.N": 8})["env.num_envs"] == 8
    assert ruled({"env.id": "mpe2.simple_spread_v4:parallel_env", "env.kwargs.N": 30})["env.num_envs"] == 8
    assert ruled(CARTPOLE | {"env.workers": 7}, processes=3)["env.num_envs"] == 42


def test_agents_that_take_turns_each_get_a_whole_rollout():
    assert ruled({"env.id": "mpe2.simple_spread_v4:env"}) == PYTHON | {"ppo.rollout_length": 3 * 64}
    assert ruled({"env.id": "mpe2.simple_spread_v4:parallel_env"}) == PYTHON


def test_a_vectorised_environment_keeps_its_number():
    assert "env.num_envs" not in ruled({}, gymnasium.make_vec("CartPole-v1", 3))


def test_a_jax_world_gets_muon_only_for_images():
    assert ruled({"env.id": "arena"}) == {}
    assert ruled({"env.id": "gymnax:Breakout-MinAtar"}) == {"ppo.optimizer": "muon"}
    assert ruled({"env.id": "gymnax:Breakout-MinAtar", "network.encoders.obs": "mlp"}) == {}


@pytest.mark.parametrize(("world", "std"), [("Pendulum-v1", None), ("HalfCheetah-v5", 0.35), ("Humanoid-v5", 0.21)])
def test_many_continuous_actions_each_start_with_less_noise(world, std):
    assert ruled({"env.id": f"gymnasium:{world}"}).get("network.initial_std") == std


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_says_what_was_chosen_writes_it_down_and_keeps_it_under_another_budget(workers, capsys):
    config = CARTPOLE | {"env.workers": workers, "network": {"hidden": 8, "memory": "none"}, "ppo.rollout_length": 4}
    jaxrl.train(config, run_dir="run", total_steps=1)
    assert "env.num_envs=16 ppo.minibatch_size=512 ppo.epochs=4 ppo.optimizer=muon" in capsys.readouterr().out
    run = jaxrl.train(config, run_dir="run", total_steps="8M", resume=True, callback=lambda line: True)
    stored = load_config(Path("run/config.yaml"))
    assert (stored.env.num_envs, stored.ppo.minibatch_size, stored.ppo.optimizer) == (16, 512, "muon")
    assert [line["env_steps"] for line in run.metrics] == [16 * 4, 2 * 16 * 4]
