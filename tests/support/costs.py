"""Small worlds whose best return under a limit is known exactly, from a linear program."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from scipy.optimize import linprog

import jaxrl

STATES, ACTIONS, DECISIONS = 4, 3, 12
OBSERVATIONS = spaces.Box(0, 1, (STATES + 1,))


class Tables:
    """A life has at most 12 decisions. The actions that pay more cost more, and may kill."""

    def __init__(self, number, risk):
        rng = np.random.default_rng(number)
        self.reward, self.cost = np.sort(rng.random((2, STATES, ACTIONS)), -1)
        self.cost -= self.cost[:, :1] * 0.8
        self.death = risk * rng.random((STATES, ACTIONS))
        self.moves = rng.dirichlet(np.ones(STATES), (STATES, ACTIONS))

    def best(self, bound=1e9, objective=None):
        """The best return of any policy whose mean cost is within `bound`, and that cost."""
        onward = (self.moves * (1 - self.death[..., None])).reshape(-1, STATES).T
        flow = np.kron(np.eye(DECISIONS), np.kron(np.eye(STATES), np.ones(ACTIONS))) - np.kron(
            np.eye(DECISIONS, k=-1), onward
        )
        gain, cost = (
            np.tile(table.ravel(), DECISIONS) for table in (self.reward if objective is None else objective, self.cost)
        )
        visits = linprog(-gain, [cost], [bound], flow, np.eye(len(flow))[0]).x
        return gain @ visits, cost @ visits

    def bound(self, share):
        """That share of the way from the cheapest policy's cost to that of the best."""
        least, most = self.best(objective=-self.cost)[1], self.best()[1]
        return least + share * (most - least)


class Crowd(jaxrl.SlotEnv):
    """Lives follow each other in three slots. With `waits`, a cost comes some ticks after its decision."""

    capacity, observation_space, action_space = 3, OBSERVATIONS, spaces.Discrete(ACTIONS)

    def __init__(self, number=0, risk=0.0, scale=1.0, waits=False):
        self.tables, self.scale, self.waits = Tables(number, risk), scale, waits

    def reset(self, key, params):
        zeros, nobody = jnp.zeros(3, int), jnp.zeros(3, bool)
        return self.show(zeros, zeros, zeros, nobody, nobody, jnp.zeros(3), jnp.zeros(3))

    def step(self, key, state, action, params):
        (place, age, chosen, waiting), draws = state, jax.random.split(key, 3)
        chosen = jnp.where(waiting, chosen, action)
        waiting = self.waits & (jax.random.uniform(draws[0], (3,)) < 0.5)
        reward, cost, death, moves = (
            jnp.asarray(getattr(self.tables, name))[place, chosen] for name in ("reward", "cost", "death", "moves")
        )
        ends = ~waiting & ((jax.random.uniform(draws[1], (3,)) < death) | (age == DECISIONS - 1))
        place = jnp.where(waiting, place, jax.random.categorical(draws[2], jnp.log(moves)) * ~ends)
        return self.show(place, (age + ~waiting) * ~ends, chosen, waiting, ends, reward * ~waiting, cost * ~waiting)

    def show(self, place, age, chosen, waiting, born, reward, cost):
        obs = jnp.concatenate([jax.nn.one_hot(place, STATES), age[:, None] / DECISIONS], -1)
        step = jaxrl.TimeStep(obs, reward, jnp.ones(3, bool), False, acting=~waiting, born=born)
        return (place, age, chosen, waiting), step.replace(costs={"cost": self.scale * cost})


class Patient(gymnasium.Env):
    """The same as a Python world, whose lives are truncated. Its info has a cost only when there is one."""

    observation_space, action_space = OBSERVATIONS, spaces.Discrete(ACTIONS)

    def __init__(self, number=0, risk=0.0, scale=1.0):
        self.tables, self.scale = Tables(number, risk), scale

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.age = 0
        return self.see(), {}

    def step(self, action):
        tables, at, draw = self.tables, (self.place, action), self.np_random.random
        info = {"cost": self.scale} if draw() < tables.cost[at] else {}
        self.place, self.age = min(np.searchsorted(tables.moves[at].cumsum(), draw()), STATES - 1), self.age + 1
        return self.see(), tables.reward[at], draw() < tables.death[at], self.age == DECISIONS, info

    def see(self):
        return np.float32([*(np.arange(STATES) == self.place), self.age / DECISIONS])
