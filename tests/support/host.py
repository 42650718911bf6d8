"""Python environments for the tests, and a way to drive them without a policy."""

import json
import os
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

from jaxrl.config.load import load_config
from jaxrl.envs.registry import open_worlds

PAIR = spaces.Box(-np.inf, np.inf, (2,))
CHOICES = spaces.MultiDiscrete([3, 2])


@contextmanager
def started(env, start=True, is_only_played=False, **settings):
    config = load_config(
        {"env": {"num_envs": 1} | settings.pop("env_keys", {}) | ({"id": env} if isinstance(env, str) else {})},
        settings,
    )
    config = config.for_playing(config.env.num_envs) if is_only_played else config
    with open_worlds(config, None if isinstance(env, str) else env) as worlds:
        if start:
            worlds.start([0])
        yield worlds


def drive(worlds, ticks):
    """Copies of the exchange's tick: after the reset, and after each step. A Discrete action is an allowed one."""
    rng, seen = np.random.default_rng(0), []
    for _ in range(ticks + 1):
        if seen:
            for name, view in worlds.exchange.tick.views.items():
                if isinstance(worlds.spec.groups[name].action_space, spaces.Discrete):
                    worlds.exchange.actions[name][:] = (view.mask * (1 + rng.random(view.mask.shape))).argmax(-1)
            for lane in range(len(worlds.lanes)):
                worlds.send(lane)
                worlds.receive(lane)
        seen.append(jax.tree.map(np.array, worlds.exchange.tick))
    return seen


class Parallel:
    """Shaped like a PettingZoo parallel environment, with no `possible_agents`."""

    def observation_space(self, agent):
        return PAIR

    def action_space(self, agent):
        return CHOICES


class Replay(Parallel):
    """Gives back `ticks`: each is `agents`, then the five dicts, of which later ones may be left out."""

    def __init__(self, *ticks):
        self.ticks = ticks

    def reset(self, seed=None, options=None):
        self.now, self.given = -1, []
        obs, *_, infos = self.step(None)
        return obs, infos

    def step(self, actions):
        self.now += 1
        self.given.append(actions)
        self.agents, *dicts = self.ticks[self.now]
        return (*dicts, *[{}] * (5 - len(dicts)))


class Ledger(Parallel):
    """Random births, deaths, revivals, waits, truncations and resets, all written down in `folder` at `close`.

    An observation is the world's tag and a number that is never used again. `crowd` bounds the population.
    """

    def __init__(self, folder=None, crowd=9, fresh_ids=False, pays_graves=True):
        self.folder, self.crowd, self.fresh_ids, self.pays_graves = folder, crowd, fresh_ids, pays_graves
        self.serial = self.steps = self.births = 0
        self.has_paid_a_grave = False  # until then a table may let its dead go, so only the truncated are paid
        self.decisions = {}  # by number: which decision of its life it was, and the reward that followed
        self.totals = defaultdict(float)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng, self.tag = np.random.default_rng(seed), seed % 2**20
        self.agents, self.lives, self.graves, self.owed = [], {}, [], {}
        self._spawn()
        return self._observe(self.agents), {}

    def step(self, actions):
        assert actions.keys() == self.shown.keys() and all(CHOICES.contains(action) for action in actions.values())
        self.steps += 1
        for agent in actions:
            self.decisions[self.shown[agent]] = [len(self.lives[agent]), 0]
            self.lives[agent].append(self.shown[agent])
        before, chance = list(self.agents), self.rng.random
        over = chance() < 0.03
        died = {agent: chance() < 0.15 for agent in before}
        cut = {agent: over or chance() < 0.05 for agent in before}
        while not over and len(self.agents) < self.crowd and chance() < 0.6:
            self._spawn()
        graves = [agent for agent in self.graves if agent in self.owed and self.pays_graves][:1]
        rewards = {agent: int(self.rng.integers(1, 9)) for agent in self.agents + graves}
        for agent, reward in rewards.items():
            self.totals["reward"] += reward
            if decided := self.lives.get(agent, self.owed.get(agent)):
                self.decisions[decided[-1]][1] += reward
        ended = [agent for agent in before if died[agent] or cut[agent]]
        for agent in ended:
            self.totals["deaths" if died[agent] else "truncations"] += 1
            self.agents.remove(agent)
            self.graves.append(agent)
            decided = self.lives.pop(agent)
            self.owed.pop(agent, None)
            if self.has_paid_a_grave or not died[agent]:
                self.owed[agent] = decided if died[agent] else []
        self.has_paid_a_grave |= bool(graves)
        obs = self._observe([agent for agent in self.agents if chance() < 0.8])
        return obs | dict.fromkeys(ended, np.zeros(2)), rewards, died | {"__all__": False}, cut | {"__all__": over}, {}

    def close(self):
        if self.folder and self.steps:
            record = {"tag": self.tag, "decisions": list(self.decisions.items()), "totals": self.totals}
            Path(self.folder, f"{self.tag}.json").write_text(json.dumps(record))

    def _spawn(self):
        self.births += 1
        revived = self.graves and not self.fresh_ids and self.rng.random() < 0.7
        agent = self.graves.pop(0) if revived else ("unit", self.births)
        self.agents.append(agent)
        self.lives[agent] = []

    def _observe(self, agents):
        self.shown = {agent: self.serial + number for number, agent in enumerate(agents, start=1)}
        self.serial += len(agents)
        return {agent: np.float32([self.tag, number]) for agent, number in self.shown.items()}


class Counter(gymnasium.Env):
    """It shows its seed and the time, and allows only the action `time % 3`. It ends after `length` or one more ticks.

    All copies write into the same arrays. `fail` goes wrong in one world, on the `at`-th step since it was built.
    """

    observation_space, action_space = PAIR, spaces.Discrete(3)
    _obs, _mask = np.zeros(2, np.float32), np.zeros(3, np.int8)

    def __init__(self, length=3, mask_in="info", shared=True, fail=None, at=5, once=None):
        self.length, self.mask_in, self.shared, self.fail, self.at, self.once = length, mask_in, shared, fail, at, once
        self.steps = self.episodes = 0
        if mask_in == "obs":
            self.observation_space = spaces.Dict({"seen": PAIR, "action_mask": spaces.MultiBinary(3)})
        if mask_in == "method":
            self.action_masks = lambda: np.arange(3) == self.time % 3

    def reset(self, seed=None, options=None):
        self.tag = self.tag if seed is None else seed % 2**20
        self.time, self.episodes = 0, 0 if seed is not None else self.episodes + 1
        return self._show()

    def step(self, action):
        assert action == self.time % 3
        self.time, self.steps = self.time + 1, self.steps + 1
        if self.fail and self.steps == self.at and self._first_to_fail():
            {"exit": lambda: os._exit(3), "hang": lambda: time.sleep(600), "raise": lambda: {}["orc"]}[self.fail]()
        obs, info = self._show()
        longer = self.episodes % 2
        ended = self.time == self.length + longer
        return obs, np.float64(1), ended and not longer, ended and bool(longer), info

    def _first_to_fail(self):
        try:
            return not self.once or os.open(self.once, os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            return False

    def _show(self):
        obs, mask = (self._obs, self._mask) if self.shared else (self._obs.copy(), self._mask.copy())
        obs[:], mask[:] = (self.tag, self.time), np.arange(3) == self.time % 3
        if self.mask_in == "obs":
            return {"action_mask": mask, "seen": obs}, {}
        return obs, {"action_mask": mask} if self.mask_in == "info" else {}


class Four(gymnasium.Env):
    """Four ticks, and a reward of 1 on each."""

    observation_space, action_space = spaces.Box(0, 4, (1,)), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.tick = 0
        return self.see(), {}

    def step(self, action):
        self.tick += 1
        return self.see(), 1.0, self.tick == 4, False, {}

    def see(self):
        return np.float32([self.tick])


class Scored(Four):
    """Its episodes take 2 ticks in some worlds and 40 in others."""

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.length = 2 if seed % 2 else 40
        return super().reset(seed=seed)

    def step(self, action):
        self.tick += 1
        info = {"is_success": True, "stage": {"ticks": self.tick}, "note": "text", "decisions": 7}
        return np.float32([0]), 1.0, self.tick == self.length, False, info

    def set_params(self, params):
        pass


def totals(env, ticks, **settings):
    """What the slot tables count in so many ticks of random play."""
    with started(env, **settings) as worlds:
        seen = drive(worlds, ticks)
    outcomes = [outcome for tick in seen for outcome in tick.outcomes.values()]
    return {
        "decisions": sum(view.presence.acting.sum() for tick in seen[:-1] for view in tick.views.values()),
        "reward": sum(outcome.reward.sum() for outcome in outcomes),
        "deaths": sum((outcome.ended & ~outcome.truncated).sum() for outcome in outcomes),
        "truncations": sum(outcome.truncated.sum() for outcome in outcomes),
        "episodes": sum(tick.world.done.sum() for tick in seen),
    }
