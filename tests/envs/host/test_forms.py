"""The many ways in which people write a Python environment."""

import importlib
import json
import pickle
import traceback

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv
from pettingzoo.utils import BaseWrapper

import jaxrl
from jaxrl.envs.host.arrays import ArrayRunner
from jaxrl.errors import is_from_users_code
from jaxrl.slots.plain import Index
from tests.support.host import Four, drive, started, totals
from tests.support.runs import SMALL

OBS, ACT = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
FOUR = {"decisions": 4, "reward": 4, "deaths": 1, "truncations": 0, "episodes": 1}
TWO_OF_FOUR = {"decisions": 8, "reward": 8, "deaths": 2, "truncations": 0, "episodes": 1}


class Game(gymnasium.Env):
    """As RLlib's MultiAgentEnv, which need not keep `agents` up to date."""

    agents = possible_agents = ["a", "b"]

    def __init__(self, config=None):
        self.ticks = (config or {}).get("ticks", 4)

    def reset(self, *, seed=None, options=None):
        self.tick = 0
        return dict.fromkeys("ab", np.float32([0])), {}

    def step(self, actions):
        self.tick += 1
        obs = dict.fromkeys(actions, np.float32([0]))
        return obs, dict.fromkeys(obs, 1.0), {"__all__": self.tick == self.ticks}, {"__all__": False}, {}


class Plural(Game):
    observation_space = action_space = None
    observation_spaces, action_spaces = {"a": OBS, "b": OBS}, {"a": ACT, "b": ACT}


class OneForAll(Game):
    observation_space, action_space = OBS, ACT


class ByAgent(Game):
    observation_space, action_space = spaces.Dict(a=OBS, b=OBS), spaces.Dict(a=ACT, b=ACT)


class MultiAgentEnv(OneForAll):
    agents = possible_agents = []

    def __init__(self, config=None):
        self.ticks = config.get("ticks", 4)


class Tupled(Four):
    observation_space, action_space = spaces.Tuple([OBS, OBS]), spaces.Tuple([ACT, ACT])

    def see(self):
        return np.zeros((2, 1), np.float32)

    def step(self, actions):
        assert self.action_space.contains(actions)
        obs, _, *rest = super().step(actions)
        return obs, [1, 1], *rest


class Numbered:
    possible_agents = np.arange(2)

    def observation_space(self, agent):
        return spaces.MultiDiscrete([5, 5])

    def action_space(self, agent):
        return ACT

    def see(self):
        return self.tick, 0

    def reset(self, seed=None, options=None):
        self.agents, self.tick = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, self.see()), {}

    def step(self, actions):
        self.tick += 1
        return *(dict.fromkeys(actions, value) for value in (self.see(), 1.0, self.tick == 4, False)), {}


class Tutorial(Numbered):
    def see(self):
        return {"observation": super().see(), "action_mask": [0, 1]}

    def step(self, actions):
        assert set(actions.values()) == {1}
        return super().step(actions)


@pytest.mark.parametrize("env", [Plural, OneForAll, ByAgent, MultiAgentEnv, Tupled, Numbered, Tutorial])
def test_each_form_of_two_agents_counts_as_the_world_does(env):
    assert totals(env, 4) == TWO_OF_FOUR


def test_rllibs_constructor_gets_the_kwargs_in_one_dict_with_its_worlds_number():
    numbers = []

    def make(env_config):
        numbers.append(env_config.vector_index)
        return Plural(env_config)

    assert totals(make, 6, env_keys={"kwargs": {"ticks": 3}, "num_envs": 2})["episodes"] == 4
    assert numbers == [0, 0, 1]
    assert totals(make, 4) == TWO_OF_FOUR
    assert totals(Plural, 6, env_keys={"kwargs": {"config": {"ticks": 2}}})["episodes"] == 3


def test_rllibs_agents_take_turns_and_die_by_their_observations_and_flags():
    class Turns(OneForAll):
        def step(self, actions):
            assert list(actions) == [["a", "b"], ["a"], ["b"], ["b"]][self.tick]
            self.tick += 1
            obs = {"a" if self.tick == 1 else "b": np.float32([0])}
            return obs, {"b": 1}, {"a": self.tick == 2, "__all__": False}, {"__all__": self.tick == 4}, {}

    assert totals(Turns, 4) == {"decisions": 5, "reward": 4, "deaths": 1, "truncations": 1, "episodes": 1}


def test_an_rllib_episode_ends_once_all_its_agents_have_whatever_all_says():
    class Mixed(OneForAll):
        def step(self, actions):
            obs, rewards, *_ = super().step(actions)
            died, cut = {"a": self.tick == 2, "__all__": False}, {"b": self.tick == 3, "__all__": False}
            return obs, rewards | {"__all__": 9}, died, cut, {}

    assert totals(Mixed, 6) == {"decisions": 10, "reward": 10, "deaths": 2, "truncations": 2, "episodes": 2}


def test_an_entry_of_a_tuple_may_end_before_the_others():
    class Early(Tupled):
        def step(self, actions):
            obs, _, over, _, info = super().step(actions)
            return obs, [self.tick <= 2, 1], [self.tick >= 2, False], [False, over], info

    assert totals(Early, 4) == {"decisions": 6, "reward": 6, "deaths": 1, "truncations": 1, "episodes": 1}


def test_rware_counts_as_it_does_itself():
    earned = []

    def paid(rewards):
        earned.append(sum(rewards) + 2)
        return [reward + 1 for reward in rewards]

    def make():
        return gymnasium.wrappers.TransformReward(gymnasium.make("rware:rware-tiny-2ag-v2", max_steps=20), paid)

    counted = totals(make, 40)
    assert (counted["decisions"], counted["reward"], counted["episodes"]) == (80, sum(earned[-40:]), 2)


class OneWithParts(Tupled):
    step = Four.step


class OneAmongOthers(Four):
    agents = ["a", "b"]
    observation_space, action_space = ByAgent.observation_space, ByAgent.action_space

    def see(self):
        return dict.fromkeys("ab", np.float32([0]))


class MaskAttribute(Four):
    def see(self):
        self.action_masks = np.arange(2) == self.tick % 2
        return super().see()

    def step(self, action):
        assert action == self.tick % 2
        return super().step(action)


class JaxReward(Four):
    def step(self, action):
        obs, _, *rest = super().step(action.item())
        return obs, jax.numpy.ones(1), *rest


class NoBase:
    observation_space, action_space, see, step = Four.observation_space, ACT, Four.see, Four.step

    def reset(self, seed=None):
        self.tick = 0
        return self.see(), {}


@pytest.mark.parametrize("env", [OneWithParts, OneAmongOthers, MaskAttribute, JaxReward, NoBase])
def test_each_form_of_one_agent_counts_as_the_world_does(env):
    assert totals(env, 4) == FOUR


@pytest.mark.parametrize("has_five_values", [True, False])
def test_old_gym(has_five_values):
    gym = pytest.importorskip("gym")

    class Old(gym.Env, NoBase):
        observation_space, action_space = gym.spaces.Box(0, 4, (1,)), gym.spaces.Discrete(2)
        step, render = NoBase.step, None

        def reset(self, seed=None, options=None):
            return NoBase.reset(self)

    class Older(Old):
        def seed(self, seed):
            pass

        def reset(self):
            return super().reset()[0]

        def step(self, action):
            return *super().step(action)[:3], {}

    assert totals(Old if has_five_values else Older, 4) == FOUR


def test_gymnasiums_mask_of_bits_fixes_some_and_frees_others():
    class Bits(Four):
        action_space = spaces.MultiBinary(3)

        def action_masks(self):
            return np.int8([0, 1, 2])

    with started(Bits) as worlds:
        assert worlds.exchange.tick.views["agent"].mask.ravel().tolist() == [1, 0, 0, 1, 1, 1]


def test_a_discrete_action_serves_as_an_int_and_as_numpys():
    action = Index(np.int32(3))
    assert isinstance(action, int) and (action.item(), action.shape, action.astype(float)) == (3, (), 3.0)
    assert (json.dumps(action), str(action), type(pickle.loads(pickle.dumps(action)))) == ("3", "3", int)
    assert jax.jit(lambda a: a + 1)(action) == 4 and np.array([action]).dtype == int


def test_a_vectorised_environment_keeps_its_mode_when_another_is_built():
    first = gymnasium.vector.SyncVectorEnv([Four], autoreset_mode="SameStep")
    second = gymnasium.vector.SyncVectorEnv([Four], autoreset_mode="NextStep")
    assert (totals(first, 10)["decisions"], totals(second, 10)["decisions"]) == (10, 8)


@pytest.mark.parametrize(
    ("space", "value", "named"),
    [
        (spaces.Box(0, 255, (1,), np.uint8), np.float32([0.9]), "sent as float32 and declared as uint8"),
        (spaces.Box(0, 255, (1,), np.uint8), np.int64([256]), "sent as int64 and declared as uint8"),
        (spaces.Discrete(3), 1.5, "sent as float64 and declared as int64"),
    ],
)
def test_a_value_that_its_type_cannot_hold_is_refused(space, value, named):
    with pytest.raises(jaxrl.ContractError, match=f"World 0, agent 'agent', tick 0 .*{named}"):
        totals(type("Odd", (Four,), {"observation_space": space, "see": lambda self: value}), 0)


@pytest.mark.parametrize(
    ("space", "value", "warning"),
    [
        (OBS, np.float32([2]), "World 0, agent 'agent', tick 0 of its episode: obs has values outside the bounds"),
        (spaces.Box(0, 255, (1,), np.uint8), np.float32([7]), None),
        (spaces.Box(0, 0.1, (1,), np.float64), np.float64([0.1]), None),
    ],
)
def test_a_value_outside_its_box_is_warned_of_once(space, value, warning, capsys):
    totals(type("Odd", (Four,), {"observation_space": space, "see": lambda self: value}), 6)
    lines = capsys.readouterr().err.splitlines()
    assert [warning in line for line in lines] == [True] if warning else not lines


class Late(AECEnv, Numbered):
    """It pays straight into what `last` hands out."""

    possible_agents = ["a", "b"]
    observation_space, action_space = Numbered.observation_space, Numbered.action_space

    def observe(self, agent):
        return 0, 0

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.infos = ["a", "b"], "a", {"a": {}, "b": {}}
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys("ab", 0) for _ in range(4)
        )

    def step(self, action):
        self.agent_selection = "b" if self.agent_selection == "a" else "a"
        self._cumulative_rewards[self.agent_selection] = 1


class NeverAccumulates(Late):
    def step(self, action):
        self.rewards = {"a": 0, "b": 0, self.agent_selection: 1}
        self.agent_selection = "b" if self.agent_selection == "a" else "a"


class NeverZeroes(NeverAccumulates):
    def step(self, action):
        super().step(action)
        self._accumulate_rewards()


class NeverClears(Late):
    """`rewards` still holds earlier moves' rewards."""

    def step(self, action):
        super().step(action)
        self.rewards[self.agent_selection] = 1


@pytest.mark.parametrize(
    ("game", "paid"), [(Late, [3, 3]), (NeverAccumulates, [3, 3]), (NeverZeroes, [3, 3]), (NeverClears, [3, 4])]
)
def test_each_way_of_paying_in_a_turn_based_game(game, paid, capsys):
    """On each move one agent earns 1. The last move's stale entry is taken back only on that agent's next turn."""
    with started(game) as worlds:
        assert sum(tick.outcomes["agent"].reward[0] for tick in drive(worlds, 6)).tolist() == paid
    assert not capsys.readouterr().err


def test_an_agent_that_awaits_its_dead_step_is_not_truncated_by_the_time_limit():
    class Skipped(Late):
        def step(self, action):
            self.terminations["a"], self.agent_selection = True, "b"

    counted = totals(Skipped, 3, env_keys={"max_episode_ticks": 3})
    assert counted == {"decisions": 3, "reward": 0, "deaths": 1, "truncations": 1, "episodes": 1}


class Handed(BaseWrapper):
    """Adds up what PettingZoo's own loop would get from `last()`, over finished episodes."""

    total = in_episode = 0

    def step(self, action):
        self.in_episode += self.last(observe=False)[1]
        super().step(action)
        if not self.agents:
            self.total, self.in_episode = self.total + self.in_episode, 0


@pytest.mark.parametrize(
    "env",
    [
        "pettingzoo.classic.tictactoe.tictactoe",
        "pettingzoo.classic.rps.rps",
        "mpe2.simple_tag_v4",
        "pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies",
    ],
)
def test_stock_turn_based_games_earn_what_last_hands_out(env, capsys):
    game = Handed(importlib.import_module(env).env())
    with started(game) as worlds:
        seen = drive(worlds, 700)
    last = max(time for time, tick in enumerate(seen) if tick.world.done)
    earned = sum(outcome.reward.sum() for tick in seen[: last + 1] for outcome in tick.outcomes.values())
    assert earned == pytest.approx(game.total) and "reward" not in capsys.readouterr().err


def test_a_world_that_stays_empty_is_warned_of(capsys):
    class Empty(Numbered):
        def step(self, actions):
            obs, rewards, over, _, infos = super().step(actions)
            return obs, rewards, {"__all__": False}, over, infos

    jaxrl.train(SMALL, env={"id": Empty, "num_envs": 1}, callback=lambda line: line["update"] == 25)
    assert capsys.readouterr().err.count("No agent has acted in any world for 20 rollouts") == 1


def test_a_reset_that_takes_no_seed_is_told_so():
    with pytest.raises(jaxrl.ContractError, match=r"Seedless\.reset must take a seed"):
        totals(type("Seedless", (Four,), {"reset": lambda self: None}), 1)


def test_only_what_comes_through_the_users_code_is_shown_as_theirs(monkeypatch):
    with pytest.raises(KeyError) as theirs:
        totals(type("Broken", (Four,), {"step": lambda self, action: {}["orc"]}), 1)
    with started(Four) as worlds:
        monkeypatch.delattr(ArrayRunner, "_write_rewards")
        with pytest.raises(AttributeError) as ours:
            drive(worlds, 1)
    assert "arrays.py" in traceback.extract_tb(ours.tb)[-1].filename
    assert is_from_users_code(theirs.value) and not is_from_users_code(ours.value)
