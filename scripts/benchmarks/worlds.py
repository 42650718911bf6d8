"""Python worlds that cost next to nothing, so that the trainer's own time shows."""

from typing import Any

import gymnasium
import numpy as np


def vector_cartpole(count: int) -> Any:
    return gymnasium.make_vec("CartPole-v1", count, vectorization_mode="vector_entry_point")


class Idle:
    """Agents with ids, who always see and earn the same."""

    def __init__(self, count: int = 16) -> None:
        self.agents = self.possible_agents = [f"agent_{number}" for number in range(count)]
        self._spaces: Any = gymnasium.spaces.Box(-1, 1, (4,)), gymnasium.spaces.Discrete(2)
        values: list[object] = [np.zeros(4, np.float32), 0.0, False, False, {}]
        self._result = tuple(dict.fromkeys(self.agents, value) for value in values)

    def observation_space(self, agent: str) -> gymnasium.Space:
        return self._spaces[0]

    def action_space(self, agent: str) -> gymnasium.Space:
        return self._spaces[1]

    def reset(self, seed: int | None = None) -> tuple[object, object]:
        return self._result[0], self._result[4]

    def step(self, actions: object) -> tuple[object, ...]:
        return self._result
