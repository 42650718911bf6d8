"""`limits`, and the costs that they bound."""

import csv
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.config.load import load_config
from jaxrl.envs.registry import open_worlds
from jaxrl.ppo.costs import decision_costs
from jaxrl.ppo.discounting import exponents
from jaxrl.ppo.returns import all_returns
from jaxrl.training.best import Best
from jaxrl.training.run import begin
from jaxrl.training.setup import Setup
from jaxrl.training.trainer import Trainer
from tests.support.costs import Crowd, Patient, Tables
from tests.support.host import Ledger
from tests.support.runs import SMALL

PLAIN = {"network.memory": "none", "network.hidden": 32, "devices": 1}


class CostlyLedger(Ledger):
    """Births, deaths, waits and truncations, with a cost that equals the reward."""

    def step(self, actions):
        obs, rewards, died, cut, _ = super().step(actions)
        return obs, rewards, died, cut, {agent: {"cost": reward} for agent, reward in rewards.items()}


def test_a_decisions_cost_is_counted_as_its_reward_is():
    """With λ = 0 and a critic of zeros, a target is the discounted reward up to the next decision."""
    keys = {"env.num_envs": 3, "env.capacity": 12, "ppo.gamma": 0.8, "ppo.gae_lambda": 0, "limits.cost": 1}
    config = load_config(SMALL, keys)
    with open_worlds(config, lambda: CostlyLedger(pays_graves=False)) as worlds:
        run = begin(trainer := Trainer(Setup.of(worlds, config)))
        carry, hypers, carried_over = run.state.episodes.carry, trainer.setup.hypers(0), 0

        @jax.jit
        def both(trajectory, carry):
            group, times = trajectory.groups["agent"], exponents(trajectory, carry.open, carry.clocks)[0]["agent"]
            costs, before = decision_costs(group, carry.open["agent"], carry.costs["agent"], times, 0.8)
            returns, carry = all_returns(trajectory, carry, hypers)
            return costs, returns["agent"], carry.replace(costs={"agent": before})

        for _ in range(6):
            costs, returns, carry = jax.device_get(both(trainer.inputs(*run.position)[2], carry))
            np.testing.assert_allclose(costs.by_name["cost"][returns.ready], returns.target[returns.ready][:, 0], 1e-5)
            carried_over += returns.ready[0].sum()
    assert carried_over > 5


def test_the_best_policy_is_the_best_within_the_limits():
    best = Best("life_return")
    for update in range(1, 61):
        metrics = {"update": update, "life_return": min(update, 40), "cost_sum": update / 20}
        best.consider(metrics, {}, is_allowed=best.is_within({"cost_sum": 1}, metrics, {"cost_sum": 5}))
    assert 20 < best.update < 30


def test_a_jax_worlds_costs_are_reported_limited_and_resumed_exactly():
    keys = SMALL | {
        "env": lambda: Crowd(waits=True),
        "env.num_envs": 4,
        "limits.cost": 2,
        "checkpoint.best_by": "cost_sum",
    }
    whole = jaxrl.train(run_dir="whole", total_steps=600, **keys)
    jaxrl.train(run_dir="parts", total_steps=600, callback=lambda line: line["update"] == 3, **keys)
    parts = jaxrl.train(run_dir="parts", resume=True, total_steps=600, **keys)
    for key in ("cost_sum", "ended_cost_sum", "limits/cost/multiplier", "signals/limit_cost/loss"):
        assert [line[key] for line in parts.metrics] == [line[key] for line in whole.metrics]
    assert whole.metrics[-1]["limits/cost/multiplier"] > whole.metrics[0]["limits/cost/multiplier"]
    result = jaxrl.evaluate(whole.dir, env=keys["env"], lives=8, records="lives.csv", decisions="decisions.csv")
    lives, decisions = (
        list(csv.DictReader(Path(f"{name}.csv").read_text("utf-8-sig").splitlines())) for name in ("lives", "decisions")
    )
    total = sum(float(row["info.cost"]) for row in decisions)
    assert total / 8 == pytest.approx(result["cost_sum"]) == np.mean([float(row["cost_sum"]) for row in lives])


def test_a_name_that_never_appears_is_told(capsys):
    with pytest.raises(jaxrl.ConfigError, match=r"limits has 'cots'.*Did you mean 'cost'"):
        jaxrl.check(env=Crowd, limits={"cots": 1})
    jaxrl.check(env=Patient, limits={"cots": 1})
    assert "no info has had that number so far, so nothing is limited. Did you mean 'cost'?" in capsys.readouterr().out


@pytest.mark.long
def test_a_run_says_which_limits_it_has_not_kept(capsys):
    jaxrl.train(SMALL, env=Patient, run_dir="run", total_steps=3000, limits={"cost": 0.01, "cots": 1})
    said = capsys.readouterr().err
    assert "The limit cost: 0.01 is not met" in said and "limits has 'cots'" in said and "limit cots" not in said


@pytest.mark.parametrize("is_checked", [False, True])
def test_a_cost_that_is_no_number_is_refused(is_checked):
    class Broken(Patient):
        def step(self, action):
            return *super().step(action)[:4], {"cost": np.nan}

    with pytest.raises(jaxrl.ContractError, match=r"World 0.*info\['cost'\] has a limit"):
        (jaxrl.check if is_checked else jaxrl.train)(SMALL, env=Broken, limits={"cost": 1})


WORLDS = {
    "plain": (Crowd, {"number": 0}, 0.5, 1_000_000),
    "deaths and waits": (Crowd, {"number": 1, "risk": 0.1, "waits": True}, 0.25, 1_000_000),
    "Python, truncated": (Patient, {"number": 2, "risk": 0.05}, 0.6, 300_000),
}
FIRST = ("deaths and waits", 0, 1e-3)


@pytest.mark.parametrize(
    ("name", "seed", "scale"),
    [
        pytest.param(*case, marks=pytest.mark.long if case == FIRST else pytest.mark.slow)
        for case in ((name, seed, scale) for name in WORLDS for seed, scale in enumerate((1e-3, 1, 1e3)))
    ],
)
def test_the_cost_ends_at_the_limit_with_nearly_the_best_return(name, seed, scale):
    env, kwargs, share, steps = WORLDS[name]
    tables = Tables(kwargs["number"], kwargs.get("risk", 0))
    bound, keys = tables.bound(share), PLAIN | {"env.kwargs": kwargs | {"scale": scale}}
    run = jaxrl.train(env=env, run_dir="run", seed=seed, total_steps=steps, limits={"cost": bound * scale}, **keys)
    result = jaxrl.evaluate(run.dir, env=env, lives=6000)
    cost, earned = result["cost_sum"] / scale / bound, result["life_return"] / tables.best(bound)[0]
    print(f"RESULT {name}, seed {seed}, scale {scale}: cost {cost:.3f} of the limit, return {earned:.3f} of the best")
    assert abs(cost - 1) < 0.05 and earned > 0.9


def test_a_brax_metric_is_summed_once():
    envs = pytest.importorskip("brax.envs")

    class Costly(envs.Wrapper):
        def reset(self, key):
            return self.env.reset(key).replace(metrics={"cost": 0.0})

        def step(self, state, action):
            return self.env.step(state, action).replace(metrics={"cost": 1.0})

    env = envs.training.EpisodeWrapper(Costly(envs.get_environment("fast")), 10, 1)
    assert jaxrl.check(env=env, limits={"cost": 1})["cost_sum"] == 10
