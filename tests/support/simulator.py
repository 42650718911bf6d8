"""Worlds for `env.python`. They need only NumPy and Gymnasium, and run on Python 3.8 and the oldest of those."""

import enum
import os
import random
import sys
import time

import gymnasium
import numpy as np
from gymnasium import spaces

print("A banner, as simulators print them.")


class Patient:
    """An object that the trainer's interpreter could not unpickle."""


class Corridor(gymnasium.Env):
    """The only allowed action is the time mod 3. It draws from its own generator and from both global ones."""

    observation_space = spaces.Dict({"seen": spaces.Box(-9, 9, (3,)), "time": spaces.Discrete(9)})
    action_space = spaces.Discrete(3)

    def __init__(self, length=4, fail=None, once=None, render_mode=None):
        self.length, self.fail, self.once, self.render_mode = length, fail, once, render_mode
        self.pay, self.steps = 1.0, 0

    def set_params(self, params):
        self.pay = params["pay"]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show()

    def step(self, action):
        assert action == self.time % 3 and action.item() == action
        self.time, self.steps = self.time + 1, self.steps + 1
        os.write(1, b"Noise from C.\n") if self.steps == 1 else None
        if self.fail and self.steps == 5 and not (self.once and os.path.exists(self.once)):  # noqa: PTH110
            if self.once:
                os.mkdir(self.once)  # noqa: PTH102
            {"exit": lambda: os._exit(3), "hang": lambda: time.sleep(600), "raise": lambda: {}["orc"]}[self.fail]()
        obs, info = self.show()
        is_over, is_cut = self.time == self.length, self.np_random.random() < 0.5
        return obs, np.float32(self.pay), is_over and not is_cut, is_over and is_cut, info

    def show(self):
        seen = np.float32([self.np_random.random(), np.random.random(), random.random()])
        info = {"action_mask": np.arange(3) == self.time % 3, "patient": Patient(), "ticks": np.int64(self.time)}
        return {"seen": seen, "time": self.time}, dict(info, has_jax="jax" in sys.modules)

    def render(self):
        return np.full((8, 8, 3), 50 * self.time, np.uint8) if self.render_mode == "rgb_array" else None


class Doubled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Duel:
    """Its ids are objects. Blue dies on the second tick and is paid on the third; red lasts four."""

    possible_agents = tuple(Colour)

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1 if agent is Colour.RED else 2,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (2,), np.float64)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(Colour)
        return self.show(), {}

    def step(self, actions):
        assert list(actions) == self.agents and all(action.dtype == np.float64 for action in actions.values())
        self.time += 1
        obs, rewards = self.show(), dict.fromkeys(Colour if self.time < 4 else self.agents, 1)
        died, cut = {Colour.BLUE: self.time == 2}, {Colour.RED: self.time == 4}
        self.agents = [agent for agent in self.agents if not (died.get(agent) or cut.get(agent))]
        return obs, rewards, died, cut, {agent: {"who": agent, "time": self.time} for agent in obs}

    def show(self):
        return {agent: np.full(self.observation_space(agent).shape, self.time, np.float32) for agent in self.agents}


def vector():
    return gymnasium.vector.SyncVectorEnv([Corridor] * 3)


def old_gym():
    """Four steps, and then the time limit, in the API of gym 0.21."""
    import gym

    class Old(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.MultiDiscrete([2, 3])

        def seed(self, seed):
            self.is_seeded = True

        def reset(self):
            self.time = 0
            return np.zeros(1)

        def step(self, action):
            assert self.is_seeded
            self.time += 1
            return np.full(1, self.time), 1, self.time == 4, {"TimeLimit.truncated": self.time == 4}

    return Old()


def old_pettingzoo(takes_turns):
    """Two agents for three ticks, in the API of PettingZoo 1.22, whose `reset` gives no infos."""
    import pettingzoo.utils

    class Pair(pettingzoo.ParallelEnv):
        possible_agents, metadata, render_mode = ["a", "b"], {}, None

        def observation_space(self, agent):
            return spaces.Discrete(2)

        action_space = observation_space

        def reset(self, seed=None, return_info=False, options=None):
            self.time, self.agents = 0, ["a", "b"]
            return dict.fromkeys("ab", 0)

        def step(self, actions):
            self.time += 1
            self.agents = ["a", "b"] * (self.time < 3)
            return tuple(dict.fromkeys("ab", value) for value in (0, 1, self.time == 3, False, {}))

    return pettingzoo.utils.parallel_to_aec(Pair()) if takes_turns else Pair()


def needs_old_numpy():
    return np.float_
