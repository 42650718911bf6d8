"""Whole runs, through the public API."""

import re

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl.config.load import load_config
from jaxrl.envs.builtin.arena import Arena
from jaxrl.envs.jax.worlds import JaxWorlds
from jaxrl.ppo.learner import Learner
from jaxrl.ppo.optimizer import init_optimizer
from jaxrl.rollout.collector import PLAIN
from jaxrl.runtime.backend import ACCELERATOR, using
from jaxrl.training.best import Best
from jaxrl.training.setup import Setup
from jaxrl.training.state import TrainState
from jaxrl.training.trainer import Trainer
from tests.support.runs import SMALL, assert_all_finite, strict_lines
from tests.support.worlds import Clock, Recall

PROMISED = """update env_steps decisions births deaths truncations reward_total wall_seconds devices compilations
    decisions_per_second occupancy life_return life_length episode_return value_mean entropy approx_kl clip_fraction
    explained_variance success_rate"""


def test_the_run_folder_and_its_metrics(finished_run):
    lines = strict_lines(finished_run.dir)
    assert lines == finished_run.metrics and [line["update"] for line in lines] == list(range(1, 11))
    assert all(line.keys() >= set(PROMISED.split()) and line["compilations"] == 1 for line in lines)
    last = lines[-1]
    assert last["env_steps"] == last["decisions"] == 910
    assert 0 <= last["births"] - last["deaths"] - last["truncations"] <= 7
    assert len(list(finished_run.dir.glob("checkpoints/*"))) == 3 and list(finished_run.dir.glob("events.out.*"))


@pytest.mark.long
def test_a_memory_task_with_nan_in_its_empty_slots_is_learnt_on_the_defaults():
    run = jaxrl.train(env=Recall(), total_steps=150_000)
    assert run.metrics[0]["life_return"] < 0.45 and run.metrics[-1]["life_return"] > 0.95
    assert run.metrics[-1]["episode_return"] is None
    assert_all_finite(run.dir)

    with pytest.raises(jaxrl.ConfigError, match="env="):
        jaxrl.evaluate(run.dir)
    result = jaxrl.evaluate(run.dir, env=Recall, episodes=3, deterministic=True, **{"env.max_episode_ticks": 400})
    assert result["capped"] == result["episodes"] == 3 and result["life_return"] > 0.97

    policy = jaxrl.load_policy(run.dir, best=True)
    for shift in range(3):  # the same ids come back with other cues, and do not all act together
        cues = {name: (number + shift) % 3 for number, name in enumerate("abc")}
        policy.act({name: np.eye(4)[cue] for name, cue in cues.items()})
        for waiting in "abc":
            policy.act({name: np.zeros(4) for name in cues if name != waiting})
        assert policy.act({name: np.eye(4)[3] for name in cues}, deterministic=True) == cues
        for name in cues:
            policy.forget(name)


class Zoo(jaxrl.SlotEnv):
    """Two groups in one team, with nested spaces. Episodes last 66 or 67 ticks.

    A fox may only take the action `5 + tick % 3`, and loses 1 if it does not. A hare earns its team the
    product of its continuous action and the sign that it sees.
    """

    capacity = {"[fox]": 1, "härë/1": 2}
    observation_space = {
        "[fox]": spaces.Discrete(3),
        "härë/1": spaces.Dict({"sign": spaces.Box(-1, 1, ()), "rest": spaces.Tuple([spaces.MultiBinary(2)])}),
    }
    action_space = {
        "[fox]": spaces.Discrete(3, start=5),
        "härë/1": spaces.Dict({"push": spaces.Box(0, 10, (1,)), "flags": spaces.MultiBinary(2)}),
    }

    def reset(self, key, params):
        state = {"tick": 0, "length": 66 + jax.random.bernoulli(key), "key": key, "lost": 0}
        return state, self._timestep(state, 0.0, 0.0)

    def step(self, key, state, action, params):
        disobeyed = action["[fox]"][0] != 5 + state["tick"] % 3
        earned = ((action["härë/1"]["push"][:, 0] - 5) / 5 * self._sign(state)).mean()
        state = state | {"tick": state["tick"] + 1, "key": key, "lost": state["lost"] + 0.5 * disobeyed}
        return state, self._timestep(state, -1.0 * disobeyed, earned)

    def _sign(self, state):
        return jax.random.rademacher(state["key"], (2,))

    def _timestep(self, state, fox_reward, team_reward):
        return jaxrl.TimeStep(
            obs={"härë/1": {"rest": (jnp.ones((2, 2)),), "sign": self._sign(state)}, "[fox]": jnp.array([0])},
            reward={"[fox]": jnp.array([fox_reward]), "härë/1": jnp.zeros(2)},
            alive={"[fox]": jnp.ones(1, bool), "härë/1": jnp.ones(2, bool)},
            done=state["tick"] == state["length"],
            action_mask={"[fox]": (jnp.arange(3) == state["tick"] % 3)[None]},
            team_reward=team_reward,
            world_state=state["tick"],
            stats={"lost": state["lost"], "entropy": 7},
        )


@pytest.mark.long
def test_groups_nested_spaces_and_sizes_that_divide_nothing(capsys):
    groups = {
        "[fox]": {"network": {"memory": "none"}},
        "härë/1": {"network": {"memory": "gru", "critic": "world_state"}},
    }
    ppo = {"minibatch_size": 211, "gamma": 0.5}
    run = jaxrl.train(SMALL, env=Zoo(), total_steps=70_000, groups=groups, ppo=ppo, **{"env.num_envs": 60})
    assert "[fox]/life_return" in capsys.readouterr().out
    last = [line for line in run.metrics if line["episode_return"] is not None][-1]
    assert last["episode_return"] > 40 and 66 <= last["life_length"] <= 67
    assert last["decisions"] == 3 * last["[fox]/decisions"] == 3 * last["env_steps"]
    assert last["stats/entropy"] == 7
    assert all(
        line["lost"] in (0, None) and line["[fox]/entropy"] == 0 == line["[fox]/approx_kl"] for line in run.metrics
    )

    result = jaxrl.evaluate(run.dir, env=Zoo(), episodes=5, deterministic=True)
    assert result["lost"] == 0 and result["härë/1/lives"] == 10 and result["episode_return"] > 40
    with pytest.raises(jaxrl.ConfigError, match="group="):
        jaxrl.load_policy(run.dir)
    hares = jaxrl.load_policy(run.dir, group="härë/1")
    actions = hares.act({0: {"sign": 1, "rest": ([1, 1],)}, 1: {"rest": ([1, 1],), "sign": -1}}, deterministic=True)
    assert actions[0]["push"] > 7 and actions[1]["push"] < 3 and hares.action_space.contains(actions[0])


def test_a_nan_late_in_a_run_stops_it_with_all_that_was_learnt_saved():
    env = Clock(lambda step, tick, action: step.replace(obs=jnp.where(tick == 30, jnp.nan, step.obs)))
    with pytest.raises(jaxrl.ContractError, match="tick 30"):
        jaxrl.train(SMALL, env=env, run_dir="run")
    assert len(strict_lines("run")) == 2
    assert_all_finite("run")


def test_a_loss_that_keeps_overflowing_ends_the_run_with_advice():
    env = Clock(lambda step, tick, action: step.replace(reward=step.reward * 1e37))
    with pytest.raises(jaxrl.JaxrlError, match="Scale down") as error:
        jaxrl.train(SMALL, env=env, run_dir="run", **{"env.num_envs": 3})
    assert error.value.exit_status == 1 and strict_lines("run")[-1]["skipped_steps"] > 100
    assert_all_finite("run")


def test_the_best_policy_follows_the_smoothed_score():
    best = Best("score")
    for update, score in enumerate([50, None, *[0] * 30, *[9] * 20, *[1] * 20], start=1):
        best.consider({"update": update, "score": score}, {"agent": update})
    assert (best.update, best.weights) == (52, {"agent": 52})


def learner_types(trainer):
    weights = {name: model.weight_types() for name, model in trainer.setup.learning.items()}
    return {name: Learner(own, jax.eval_shape(init_optimizer, own.params)) for name, own in weights.items()}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerators_step_lowers_with_no_callback_no_float64_and_no_bfloat16_product(platform):
    config = load_config()
    with using(ACCELERATOR), jax.default_matmul_precision(None):
        trainer = Trainer(Setup.of(JaxWorlds(Arena(), config), config))
        state = TrainState(jax.random.key(0), learner_types(trainer), trainer.episode_types(PLAIN))
        module = jax.export.export(trainer.step, platforms=[platform])(state, trainer.setup.hypers(0)).mlir_module()
    code = "\n".join(line for line in module.splitlines() if not line.startswith("#loc"))
    assert "stablehlo.while" in code and "xf16>" in code
    assert not re.search(r"callback|infeed|outfeed|stablehlo\.(send|recv)|f64>", code)
    assert {"[HIGH, HIGH]" in line for line in code.splitlines() if "stablehlo.dot_general" in line} == {True}


def test_the_step_traces_in_64_bit_mode():
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64():  # the second is for JAX 0.7
        config = load_config(SMALL)
        trainer = Trainer(Setup.of(JaxWorlds(Zoo(), config), config))
        state = TrainState(jax.random.key(0), learner_types(trainer), trainer.episode_types(PLAIN))
        stepped = jax.eval_shape(trainer.step, state, trainer.setup.hypers(0))[0]
    assert [leaf.dtype for leaf in jax.tree.leaves(stepped)] == [leaf.dtype for leaf in jax.tree.leaves(state)]
