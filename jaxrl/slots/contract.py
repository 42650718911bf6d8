"""The two classes that a JAX environment is written against."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import gymnasium
import jax
from flax import struct


class TimeStep(struct.PyTreeNode):
    """What a `SlotEnv` reports about one world on one tick. Only the first four fields are required.

    `[slot]` marks an array with an entry for each slot. With several groups, such a field is a dict by group name.

    Attributes:
        obs: `[slot, ...]` Each agent's observation. The values in an empty slot have no effect, even if they are NaN.
        reward: `[slot]` Each agent's own reward since the last tick. It is credited to that life's latest decision.
        alive: `[slot]` Whether the slot holds an agent. A change to true is a birth. A change to false ends the life,
            and this tick's `reward` is its last.
        done: A scalar that is true when the episode is over. Every life then ends, and the trainer resets the world.
        truncated: Whether a life that ends on this tick was cut short, so that its value is bootstrapped from its final
            observation. It is `[slot]`, or a scalar that applies to the agents still alive at `done`.
        acting: `[slot]` Whether the agent decides on this tick. The default is `alive`. An agent that waits keeps its
            memory and goes on collecting reward.
        born: `[slot]` Whether a new life starts in a slot that was occupied on the last tick. `reward` then belongs to
            the old life, and `obs` to the new one.
        final_obs: The old life's last observation, shaped like `obs`. It is read where `born` and `truncated` are true.
        action_mask: `[slot, action]` The actions that are allowed (true) in the decision taken on this `obs`. The masks
            of several action branches are concatenated.
        team: `[slot]` Each slot's team, from 0 to `num_teams - 1`. The default is 0.
        team_reward: `[team]` The reward that a team shares. A member's last decision goes on earning it after death.
        team_done: `[team]` Whether the team's return ends on this tick. `done` ends the return of every team.
        team_result: `[team]` The result when a team ends: 1 for a win, 0.5 for a draw and 0 for a loss.
        world_state: Arrays that a centralised critic may read. The actor never sees them.
        stats: A dict of scalars. Their values at `done` are averaged over episodes and logged as metrics.
        duration: A scalar: how long the step to this tick took, in any unit, for discounting. The default is 1.
        costs: A dict of `[slot]` arrays, timed like `reward`. Each cost is logged as its sum over a life, which the
            config's `limits` can bound. With several groups, each cost is a dict by group name.
    """

    obs: Any
    reward: Any
    alive: Any
    done: Any
    truncated: Any = None
    acting: Any = None
    born: Any = None
    final_obs: Any = None
    action_mask: Any = None
    team: Any = None
    team_reward: Any = None
    team_done: Any = None
    team_result: Any = None
    world_state: Any = None
    stats: Any = None
    duration: Any = None
    costs: Any = None


class SlotEnv(ABC):
    """The base class of a JAX world. Write one world as pure functions, and the trainer vectorises and resets it.

    `params` holds the current values of `env.params`, by name. For `jaxrl play`, add a method `render(state)` that
    returns an RGB array. It gets NumPy arrays and is not compiled.

    Attributes:
        capacity: The number of slots, or a dict of such numbers by group name.
        observation_space: The Gymnasium space of one agent's observation, or a dict of spaces by group name.
        action_space: The Gymnasium space of one agent's action, or a dict of spaces by group name.
        num_teams: The number of teams. The default is 1.
    """

    capacity: int | Mapping[str, int]
    observation_space: gymnasium.Space | Mapping[str, gymnasium.Space]
    action_space: gymnasium.Space | Mapping[str, gymnasium.Space]
    num_teams: int = 1

    @abstractmethod
    def reset(self, key: jax.Array, params: Mapping[str, jax.Array]) -> tuple[Any, TimeStep]:
        """Start an episode. Return the world's state, which is any pytree of arrays, and the first `TimeStep`."""

    @abstractmethod
    def step(self, key: jax.Array, state: Any, action: Any, params: Mapping[str, jax.Array]) -> tuple[Any, TimeStep]:
        """Return the next state and `TimeStep`. `action` covers every slot: ignore those that were not acting."""
