"""What `signals.auto` turns on: the floor under the use of each action, and how long it lasts."""

from itertools import pairwise
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl.policy.distribution import FORBIDDEN
from jaxrl.ppo.returns import reward_correlation
from jaxrl.runtime.collectives import DEVICES
from jaxrl.signals.exploration import floor_loss
from jaxrl.training.hooks.builtin import AutoExploration


def gradient(probs, floor, valid=None):
    """With respect to one branch's logits, for rows of `probs` in which 0 is forbidden."""
    probs = jnp.array(probs)
    valid = jnp.ones(len(probs), bool) if valid is None else jnp.array(valid)

    def loss(logits):
        losses = floor_loss([jax.nn.softmax(jnp.where(probs > 0, logits, FORBIDDEN))], probs > 0, valid, floor)
        return jnp.where(valid, losses, 0).sum()

    return jax.grad(loss)(jnp.log(probs))


def test_a_varied_policy_is_left_alone_however_few_actions_its_mask_allows():
    assert not gradient([[0.5, 0.5, 0, 0, 0], [0, 0, 1, 0, 0]] * 20, 0.99).any()


@pytest.mark.parametrize("rare", [0.1, 1e-4])
def test_a_neglected_action_is_drawn_back_however_rare_it_has_become(rare):
    found = gradient([[1 - rare, rare]] * 100, 0.5)
    np.testing.assert_allclose(found, [[0.5 * (1 - rare), -0.5 * (1 - rare)]] * 100, rtol=1e-3)


def test_usage_is_judged_over_all_states_and_not_from_a_few():
    assert not gradient([[0.999, 0.001], [0.001, 0.999]] * 20, 0.5).any()
    assert not gradient([[0.999, 0.001]] * 7, 0.5).any()


class Costs(jaxrl.SlotEnv):
    """Every step costs 1, and action 1 costs `extra` more."""

    capacity, observation_space, action_space = 1, spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, extra):
        self.extra = extra

    def reset(self, key, params):
        return 0, self.step(key, 0, jnp.zeros(1), params)[1].replace(reward=jnp.zeros(1))

    def step(self, key, state, action, params):
        return 0, jaxrl.TimeStep(jax.random.uniform(key, (1, 1)), -1.0 - self.extra * action, jnp.ones(1, bool), False)


class Distance(Costs):
    """Each `every` ticks, the agent or its team pays its distance from home. It is hidden, so no critic explains it."""

    num_teams = 1

    def __init__(self, every, is_shared):
        self.every, self.is_shared = every, is_shared

    def reset(self, key, params):
        return (0, 0.0), self.step(key, (0, 0.0), jnp.zeros(1), params)[1]

    def step(self, key, state, action, params):
        tick, place = state[0] + 1, 0.95 * state[1] + jax.random.normal(key)
        paid, nothing = jnp.where(tick % self.every, 0, -jnp.abs(place))[None], jnp.zeros(1)
        own, shared = (nothing, paid) if self.is_shared else (paid, nothing)
        return (tick, place), jaxrl.TimeStep(jnp.zeros((1, 1)), own, jnp.ones(1, bool), False, team_reward=shared)


def explore(monkeypatch, world, budget, until):
    """The run's metrics, and after each update the decision count at which exploration is to end."""
    ends, on_update = [], AutoExploration.on_update

    def recording(self, run, metrics):
        on_update(self, run, metrics)
        ends.append(run.trainer.setup.exploration_steps)

    monkeypatch.setattr(AutoExploration, "on_update", recording)
    settings = {"network": {"hidden": 8, "memory": "none"}, "ppo.learning_rate": 0.02, "devices": 1}
    run = jaxrl.train(env=world, total_steps=budget, callback=lambda m: m["decisions"] >= until, **settings)
    return run.metrics, ends


@pytest.mark.long
@pytest.mark.parametrize("budget", ["1M", "100M"])
def test_a_larger_budget_keeps_a_bad_action_in_use_no_longer(monkeypatch, budget):
    metrics, ends = explore(monkeypatch, Costs(1), budget, 280_000)
    assert set(ends) == {None, 232_768}
    used = np.diff([-line["reward_total"] - line["decisions"] for line in metrics]) / 4096
    assert used[10:20].mean() == pytest.approx(0.18, abs=0.05) and used[-3:].mean() < 0.02


@pytest.mark.long
def test_exploration_goes_on_while_every_decision_earns_the_same(monkeypatch):
    metrics, ends = explore(monkeypatch, Costs(0), "100M", 400_000)
    assert all(end > 1.5 * line["decisions"] for line, end in zip(metrics[7:], ends[7:], strict=True))
    assert len(set(ends)) < 10 and metrics[-1]["compilations"] == 2


@pytest.mark.long
@pytest.mark.parametrize(("every", "is_shared"), [(1, False), (3, True)])
def test_a_penalty_on_distance_needs_no_exploration(monkeypatch, every, is_shared):
    metrics, ends = explore(monkeypatch, Distance(every, is_shared), "1M", 40_000)
    assert metrics[7]["explained_variance"] < 0.3 and metrics[7]["reward_total"] < 0
    assert len(ends) > 8 and set(ends) == {None}


@pytest.mark.parametrize("seed", range(3))
def test_the_correlation_is_of_successive_rewards_whatever_lies_between_them(seed):
    random = np.random.default_rng(seed)
    own = (random.normal(size=(200, 4, 3)).cumsum(0) + 5 * random.normal(size=(200, 4, 3)) - 1000).astype(np.float32)
    own *= random.random(own.shape) < 0.3
    presence = SimpleNamespace(alive=np.ones(own.shape, bool), team=np.zeros(own.shape, int))
    world = SimpleNamespace(team_reward=np.zeros((200, 4, 1)))

    def correlation(reward):
        return reward_correlation(SimpleNamespace(presence=presence, outcome=SimpleNamespace(reward=reward)), world)

    pairs = [pair for slot in own.reshape(200, -1).T for pair in pairwise(slot[slot != 0])]
    assert correlation(own) == pytest.approx(np.corrcoef(np.transpose(pairs))[0, 1], abs=0.01)
    assert correlation(0 * own) == correlation(np.float32(-0.1) * (own != 0)) == 0


@pytest.mark.parametrize("seed", range(3))
def test_neither_padding_nor_the_split_over_devices_changes_anything(seed):
    random = np.random.default_rng(seed)
    probs, valid = random.dirichlet([2, 0.3, 0.1], 64), random.random(64) < 0.7
    expected = np.zeros_like(probs)
    expected[valid] = gradient(probs[valid], 0.9)
    split = jax.vmap(lambda probs, valid: gradient(probs, 0.9, valid), axis_name=DEVICES)
    found = split(probs.reshape(2, 32, 3), valid.reshape(2, 32)).reshape(64, 3)
    assert expected.any()
    np.testing.assert_allclose(found, expected, atol=1e-5)
