"""The two classes that a JAX environment is written against."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import gymnasium
import jax
from flax import struct


class TimeStep(struct.PyTreeNode):
    """One world on one tick. Per-slot fields lead with the slot axis; only the first four are required.

    With several groups, each per-slot field is a dict by group name.

    Attributes:
        obs: What each slot sees. Whatever an empty slot holds, NaN included, has no effect.
        reward: `[slot]` The slot's own reward since the last tick. It goes to that life's latest decision.
        alive: `[slot]` The slot holds an agent. False to true is a birth. True to false ends the life,
            and this tick's `reward` is its last.
        done: Scalar. The episode is over: every life ends, and the trainer resets the world.
        truncated: A life that ends on this tick was cut short, so its value is bootstrapped from its final
            observation. `[slot]`, or a scalar that applies to those still alive at `done`.
        acting: `[slot]` The agent decides on this tick (default: `alive`). One that waits keeps its
            memory and collects reward.
        born: `[slot]` A new life starts although the slot was not seen empty. `reward` is the old life's
            and `obs` the new one's.
        final_obs: Like `obs`: the old life's last observation, where `born` and `truncated` are both set.
        action_mask: `[slot, action]` True = allowed, for the decision taken on this same `obs`. The widths
            of several branches are laid end to end.
        team: `[slot]` Each slot's team, from 0 to `num_teams - 1` (default 0).
        team_reward: `[team]` The shared reward. A member's last decision goes on earning it after death.
        team_done: `[team]` The team's return ends here. `done` ends every team's.
        team_result: `[team]` At the team's end: 1, 0.5 or 0 for a win, a draw or a loss.
        world_state: Arrays that the critic may read and the actor never does.
        stats: Named scalars. Their values at `done` are averaged over episodes in the metrics.
        duration: Scalar. How long the step that led here took, in any unit (default 1). Returns are discounted by time.
        costs: Named `[slot]` arrays, which are timed like `reward`. Each is reported as its sum over a life, and
            `limits` can bound that. With several groups, each name has a dict by group.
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
    """One world with a fixed number of slots, as pure JAX functions. The trainer vmaps and resets it.

    Attributes:
        capacity: The number of slots, or a dict of them by group name.
        observation_space: What one agent sees, or a dict of that by group name.
        action_space: What one agent does, or a dict of that by group name.
        num_teams: How many teams there are.

    For `jaxrl play`, add a method `render(state)` that returns an RGB array. It gets NumPy arrays and is not
    compiled. `params` holds the numbers in `env.params`, by name.
    """

    capacity: int | Mapping[str, int]
    observation_space: gymnasium.Space | Mapping[str, gymnasium.Space]
    action_space: gymnasium.Space | Mapping[str, gymnasium.Space]
    num_teams: int = 1

    @abstractmethod
    def reset(self, key: jax.Array, params: Mapping[str, jax.Array]) -> tuple[Any, TimeStep]:
        """Start an episode, and return its state (any tree of arrays) and first `TimeStep`."""

    @abstractmethod
    def step(self, key: jax.Array, state: Any, action: Any, params: Mapping[str, jax.Array]) -> tuple[Any, TimeStep]:
        """Advance one tick. `action` has an entry for every slot; ignore those that were not acting."""
