"""Flatland's trains as agents that enter, decide only where they have a choice, and leave when they arrive."""

from __future__ import annotations

from typing import Any

import numpy as np
from flatland.core.env_observation_builder import DummyObservationBuilder
from flatland.env_generation.env_generator import env_generator
from flatland.envs.rail_env_action import RailEnvActions
from flatland.envs.step_utils.states import TrainState
from flatland.utils.rendertools import RenderTool
from gymnasium import spaces

LOOKAHEAD = 30  # cells
FAR = 500


class Trains:
    """The actions are left, forward, right and stop. A train earns 1 for arriving, less Flatland's own penalties.

    For each of the three ways it sees whether that is the shortest, how much longer it is, and how near the first
    train on it is, if that comes towards it and if it goes the same way. Then come whether it is waiting to depart,
    its distance from its target, the time that it has left, and its speed.
    """

    def __init__(self, trains: int = 5) -> None:
        self.possible_agents = list(range(trains))

    def observation_space(self, agent: int) -> spaces.Space:
        return spaces.Box(-10, 10, (16,))

    def action_space(self, agent: int) -> spaces.Space:
        return spaces.Discrete(4)

    def reset(self, seed: int | None = None, options: object = None) -> tuple[dict, dict]:
        if seed is not None:  # its generators keep state that a reset leaves, so a seed needs a new environment
            size = {"n_agents": len(self.possible_agents), "x_dim": 25, "y_dim": 25, "max_rail_pairs_in_city": 2}
            self.rail = env_generator(**size, grid_mode=True, obs_builder_object=DummyObservationBuilder(), seed=1)[0]
        _, info = self.rail.reset(random_seed=seed)
        self.agents: list[int] = []
        self.distances, self.renderer = self.rail.distance_map.get(), None
        return self._show(info["action_required"])

    def step(self, actions: dict[int, int]) -> tuple[dict, ...]:
        _, penalties, done, info = self.rail.step({train: RailEnvActions(1 + way) for train, way in actions.items()})
        before, is_over = self.agents, done["__all__"]
        obs, infos = self._show(info["action_required"])
        arrived = {train: self.rail.agents[train].state == TrainState.DONE for train in before}
        ended = {train: arrived[train] or is_over for train in before}
        infos.update({train: {"is_success": arrived[train]} for train in before if ended[train]})
        rewards = {train: arrived[train] + penalties[train] / 100 for train in before}
        return obs, rewards, {**ended, "__all__": is_over}, {}, infos

    def render(self) -> np.ndarray:
        self.renderer = self.renderer or RenderTool(self.rail, gl="PILSVG", screen_width=500, screen_height=500)
        return self.renderer.render_env(show=False, show_observations=False, return_image=True)

    def _show(self, has_choice: dict[int, bool]) -> tuple[dict, dict]:
        started = [one for one in self.rail.agents if one.state != TrainState.WAITING or one.handle in self.agents]
        on_duty = [train for train in started if train.state != TrainState.DONE]
        self.agents = [train.handle for train in on_duty]
        views = {train.handle: self._look(train) for train in on_duty if has_choice[train.handle]}
        obs = {handle: seen for handle, (seen, _) in views.items()}
        return obs, {handle: {"action_mask": mask} for handle, (_, mask) in views.items()}

    def _look(self, train: Any) -> tuple[np.ndarray, list[bool]]:
        def distance(place: Any) -> float:
            return min(self.distances[train.handle][(*place[0], place[1])], FAR)

        onward = self.rail.rail.get_successor_configurations
        here = train.current_configuration or train.initial_configuration
        others = dict(
            one.current_configuration for one in self.rail.agents if one.current_configuration and one is not train
        )
        exits = list(onward(here))
        ways = {1: exits[0]} if len(exits) == 1 else {(place[1] - here[1] + 1) % 4: place for place in exits}
        shortest, seen = min(map(distance, exits)), np.zeros((4, 4), np.float32)
        for way, place in ways.items():
            seen[way, :2] = distance(place) == shortest, (distance(place) - shortest) / 100
            for cells in range(LOOKAHEAD):
                if place[0] in others:
                    seen[way, 2 + (others[place[0]] == place[1])] = 1 - cells / LOOKAHEAD
                if place[0] in others or not distance(place):
                    break
                place = min(onward(place), key=distance)
        time_left = train.latest_arrival - self.rail._elapsed_steps
        is_ready = train.state == TrainState.READY_TO_DEPART
        seen[3] = is_ready, shortest / 100, time_left / 100, float(train.speed_counter.max_speed)
        return seen.ravel(), [way in ways for way in range(3)] + [True]
