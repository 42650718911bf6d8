"""The batched path: it writes what slot tables write, and counts what the world counts."""

import chex
import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import jaxrl
from jaxrl.envs.host import worlds as host_worlds
from jaxrl.envs.host.arrays import ArrayRunner
from jaxrl.envs.host.runner import TableRunner
from tests.support.host import drive, started, totals

ENTITY = spaces.Box(-9, 9, (2,))
SPACES = [
    ENTITY,
    spaces.Discrete(7, start=2),
    spaces.Box(0, 255, (2, 3), np.uint8),
    spaces.Dict({"a": ENTITY, "b": spaces.Tuple([spaces.MultiBinary(2), spaces.Discrete(3)])}),
    spaces.Dict({"list": spaces.Sequence(ENTITY), "own": ENTITY}),
]


class Dice(gymnasium.Env):
    """Random observations, masks, rewards, durations and endings. It keeps its own books."""

    action_space = spaces.Discrete(3)

    def __init__(self, space=ENTITY, ending=0.2, has_masks=True):
        self.observation_space, self.ending, self.has_masks = space, ending, has_masks
        self.books = {"decisions": 0, "reward": 0, "deaths": 0, "truncations": 0, "episodes": 0}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.show()

    def step(self, action):
        assert self.mask[action]
        reward, (died, cut) = int(self.np_random.integers(9)), self.np_random.random(2) < self.ending / 2
        for key, gain in zip(self.books, (1, reward, died, cut and not died, died or cut), strict=True):
            self.books[key] += gain
        obs, info = self.show()
        return obs, reward, died, cut, info | {"hours": self.np_random.random()} | ({"won": {"by": 2}} if died else {})

    def show(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        obs, is_masked = self.observation_space.sample(), self.has_masks and self.np_random.random() < 0.7
        if isinstance(obs, dict) and "list" in obs:
            obs["list"] = (obs["own"],) * int(self.np_random.integers(20))
        self.mask = (np.arange(3) != self.np_random.integers(3)) | (not is_masked)
        return obs, {"action_mask": self.mask} if is_masked else {}


def what_is_read(tick):
    """Observations and masks count only where an agent acts, and final ones where it is truncated."""

    def where(flags, tree):
        return jax.tree.map(lambda array: array[flags], tree)

    view, cut = tick.views["agent"], tick.outcomes["agent"].truncated
    seen = where(view.presence.acting, (view.obs, view.mask))
    return seen, view.presence, view.unblocked, tick.outcomes, tick.world, where(cut, tick.final_obs)


def played(monkeypatch, runner, make, ticks, **settings):
    monkeypatch.setattr(host_worlds, "runner_for", runner)
    with started(make, **settings) as worlds:
        seen = drive(worlds, ticks)
        worlds.infos.file(0, range(worlds.count), None)
        return list(map(what_is_read, seen)), worlds.last_infos()


@pytest.mark.parametrize("space", SPACES, ids=range(len(SPACES)))
@pytest.mark.parametrize("keys", [{}, {"max_episode_ticks": 3, "duration": "hours", "shared_reward": True}])
def test_stacked_worlds_give_the_ticks_of_slot_tables(monkeypatch, space, keys):
    (ours, our_infos), (theirs, their_infos) = (
        played(monkeypatch, runner, lambda: Dice(space), 40, env_keys={"num_envs": 5} | keys)
        for runner in (ArrayRunner, TableRunner)
    )
    chex.assert_trees_all_equal(ours, theirs)
    assert our_infos == their_infos and any("won/by" in info.numbers for info in our_infos)


def test_stacked_worlds_rest_as_slot_tables_do(monkeypatch):
    settings = {"env_keys": {"num_envs": 3, "max_episode_ticks": 101}}
    ours, theirs = (
        played(monkeypatch, one, lambda: Dice(ending=0), 280, **settings)[0] for one in (ArrayRunner, TableRunner)
    )
    chex.assert_trees_all_equal(ours, theirs)
    assert not ours[210][1].alive.all() and ours[-1][1].alive.all()


@pytest.mark.parametrize("space", SPACES, ids=range(len(SPACES)))
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_vectorised_environment_counts_as_its_worlds_do(space, mode):
    env = SyncVectorEnv([lambda: Dice(space)] * 4, autoreset_mode=mode)
    assert totals(env, 40) == {key: sum(world.books[key] for world in env.envs) for key in env.envs[0].books}


def test_a_native_vector_gives_the_lives_of_its_own_loop():
    def make():
        return gymnasium.make_vec("CartPole-v1", 64, "vector_entry_point", max_episode_steps=20)

    with started(make) as worlds:
        worlds.exchange.actions["agent"][:] = 1
        seen = []
        for _ in range(30):
            worlds.send(0)
            seen.append(jax.tree.map(np.array, worlds.exchange.tick))
    env = make()
    env.reset(seed=int(np.random.SeedSequence([0, 0, 0]).generate_state(1)[0]) >> 1)
    for tick in seen:
        obs, reward, died, cut, _ = env.step(np.ones(64, int))
        outcome, view = jax.tree.map(lambda array: array[:, 0], (tick.outcomes["agent"], tick.views["agent"]))
        chex.assert_trees_all_equal((outcome.reward, outcome.ended), (reward.astype(float), died | cut))
        np.testing.assert_array_equal(view.obs["obs"][view.presence.acting], obs[~(died | cut)])


@pytest.mark.parametrize(
    ("broken", "named"),
    [
        ({0: np.zeros(3)}, r"agent 'agent', tick 1 of its episode: obs has shape \(3,\)"),
        ({1: np.nan}, "agent 'agent', tick 1 of its episode: reward is NaN"),
        ({1: "much"}, "agent 'agent', tick 1 of its episode: reward must be one number"),
        ({4: {"action_mask": [1, 1]}}, r"agent 'agent', tick 1 of its episode: action_mask has shape \(2,\)"),
        ({0: np.float32([0, np.inf]), 3: True}, "agent 'agent', tick 1 of its episode: the final obs is NaN"),
        ({5: None}, "tick 1 of its episode: step must return"),
    ],
)
def test_a_fault_names_the_one_world_that_has_it(broken, named):
    class Broken(Dice):
        def step(self, action):
            return tuple((dict(enumerate(super().step(action))) | broken).values())

    kinds = iter([Dice, Dice, Dice, Broken, Dice])  # the first is the probe
    with pytest.raises(jaxrl.ContractError, match=f"World 2, {named}"):
        totals(lambda: next(kinds)(ending=0), 1, env_keys={"num_envs": 4})


def test_envpool_follows_the_seed_and_the_number_of_worlds():
    pytest.importorskip("envpool")
    runs = []
    for _ in range(2):
        with started("envpool:CartPole-v1", env_keys={"num_envs": 5, "kwargs": {"max_episode_steps": 4}}) as worlds:
            runs.append(drive(worlds, 10))
    chex.assert_trees_all_equal(*runs)
    assert sum(tick.outcomes["agent"].reward.sum() for tick in runs[0]) == 5 * 8
    assert sum(tick.outcomes["agent"].truncated.sum() for tick in runs[0]) == 5 * 2


@pytest.mark.parametrize("backend", ["Serial", "Multiprocessing"])
def test_pufferlibs_agents_count_as_their_worlds_do(backend):
    pufferlib = pytest.importorskip("pufferlib")

    class Pair:
        """One agent dies on the second tick, and the other is truncated on the fourth."""

        possible_agents, render_mode = ("a", "b"), None

        def observation_space(self, agent):
            return ENTITY

        def action_space(self, agent):
            return spaces.Discrete(2)

        def reset(self, seed=None):
            self.tick, self.agents = 0, ["a", "b"]
            return dict.fromkeys(self.agents, np.zeros(2, np.float32)), {}

        def step(self, actions):
            self.tick, agents = self.tick + 1, self.agents
            died, cut = (
                {agent: agent == "a" and self.tick == 2 for agent in agents},
                dict.fromkeys(agents, self.tick == 4),
            )
            self.agents = [agent for agent in agents if not (died[agent] or cut[agent])]
            return dict.fromkeys(agents, np.zeros(2, np.float32)), dict.fromkeys(agents, 1), died, cut, {}

        def close(self):
            pass

    class Native(pufferlib.PufferEnv):
        """Three agents, which start again at once after every second tick."""

        single_observation_space, single_action_space, num_agents = ENTITY, spaces.Discrete(2), 3

        def __init__(self, buf=None, seed=0):
            super().__init__(buf)

        def reset(self, seed=None):
            self.tick = 0
            return self.observations, []

        def step(self, actions):
            self.tick += 1
            self.rewards[:], self.terminals[:] = 1, self.tick % 2 == 0
            return self.observations, self.rewards, self.terminals, self.truncations, []

        def close(self):
            pass

    def emulated(buf=None, seed=0):
        return pufferlib.emulation.PettingZooPufferEnv(Pair(), buf=buf)

    def two(make):
        more = {"num_workers": 1} if backend == "Multiprocessing" else {}
        return totals(lambda: pufferlib.vector.make(make, backend=backend, num_envs=2, **more), 10)

    assert two(emulated) == {"decisions": 24, "reward": 24, "deaths": 4, "truncations": 4, "episodes": 8}
    assert two(Native) == {"decisions": 60, "reward": 60, "deaths": 30, "truncations": 0, "episodes": 30}
    assert totals(Native, 10)["decisions"] == 30


def test_a_truncation_without_an_observation_is_bootstrapped_from_the_last(monkeypatch):
    class Blind(Dice):
        def step(self, action):
            obs, reward, died, cut, info = super().step(action)
            return None if cut else obs, reward, died, cut, info

    runs = [
        played(monkeypatch, runner, Blind, 30, env_keys={"num_envs": 3})[0] for runner in (ArrayRunner, TableRunner)
    ]
    chex.assert_trees_all_equal(*runs)
