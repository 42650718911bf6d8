"""Flatland's trains as agents that enter, decide only at junctions, and leave when they arrive or are deadlocked."""

from __future__ import annotations

from typing import Any

import numpy as np
from flatland.core.env_observation_builder import DummyObservationBuilder
from flatland.env_generation.env_generator import env_generator
from flatland.envs.rail_env_action import RailEnvActions
from flatland.envs.step_utils.states import TrainState
from flatland.utils.rendertools import RenderTool
from gymnasium import spaces
from tracks import CONFLICT, ONCOMING, TRAIN_FEATURES, WAY_FEATURES, Tracks

FORWARD = 1
EPISODES_PER_MAP = 8


class Trains:
    """The actions are left, forward, right and stop. A train earns 1 for arriving, and -1 for a deadlock."""

    def __init__(self, trains: int = 5) -> None:
        self.possible_agents = list(range(trains))

    def observation_space(self, agent: int) -> spaces.Space:
        return spaces.Dict(ways=spaces.Box(-10, 10, (3, WAY_FEATURES)), train=spaces.Box(-10, 10, (TRAIN_FEATURES,)))

    def action_space(self, agent: int) -> spaces.Space:
        return spaces.Discrete(4)

    def reset(self, seed: int | None = None, options: object = None) -> tuple[dict, dict]:
        if seed is not None:  # its generators keep state that a reset leaves, so a seed needs a new environment
            size = {"n_agents": len(self.possible_agents), "x_dim": 25, "y_dim": 25, "max_rail_pairs_in_city": 2}
            no_observations = DummyObservationBuilder()
            self.rail, _, info = env_generator(**size, grid_mode=True, obs_builder_object=no_observations, seed=seed)
            self.rail.rail_generator = ReusedMaps(self.rail.rail_generator)
        else:
            _, info = self.rail.reset()
        self.agents: list[int] = []
        self.finished: set[int] = set()
        self.tracks = Tracks(self.rail)
        self.renderer: Any = None
        return self._observe(info["action_required"])

    def step(self, actions: dict[int, int]) -> tuple[dict, ...]:
        """Runs the simulator until a train has a choice, enters or leaves."""
        before, start = self.agents, self.rail._elapsed_steps
        while True:
            ways = dict.fromkeys(self.due, FORWARD) | actions  # a train that has no choice drives on
            _, _, done, info = self.rail.step({train: RailEnvActions(1 + way) for train, way in ways.items()})
            actions, outcomes = {}, self._outcomes(done["__all__"])
            self.finished.update(outcomes)
            obs, infos = self._observe(info["action_required"])
            if obs or outcomes or self.agents != before or done["__all__"]:
                break
        is_over = done["__all__"] or len(self.finished) == len(self.possible_agents)
        rewards = {train: outcome["is_success"] - outcome["deadlocked"] for train, outcome in outcomes.items()}
        duration = {"steps": self.rail._elapsed_steps - start}
        infos = {train: duration | (infos | outcomes).get(train, {}) for train in {*before, *self.agents}}
        return obs, rewards, {**dict.fromkeys(outcomes, True), "__all__": is_over}, {}, infos

    def render(self) -> np.ndarray:
        self.renderer = self.renderer or RenderTool(self.rail, gl="PILSVG", screen_width=500, screen_height=500)
        return self.renderer.render_env(show=False, show_observations=False, return_image=True)

    def _outcomes(self, is_time_up: bool) -> dict[int, dict]:
        """The last info of each train whose life ends."""
        deadlocked = self.tracks.deadlocked()
        arrived = {train.handle for train in self.rail.agents if train.state == TrainState.DONE}
        ended = [train for train in self.agents if is_time_up or train in arrived or train in deadlocked]
        return {train: {"is_success": train in arrived, "deadlocked": train in deadlocked} for train in ended}

    def _observe(self, needs_action: dict[int, bool]) -> tuple[dict, dict]:
        """Updates `agents`, and gives an observation and a mask to those that decide. The others wait."""
        started = [one for one in self.rail.agents if one.state != TrainState.WAITING or one.handle in self.agents]
        self.agents = [train.handle for train in started if train.handle not in self.finished]
        obs, infos = {}, {}
        self.due = [handle for handle in self.agents if needs_action[handle]]
        for handle in self.due:
            train = self.rail.agents[handle]
            is_departing = train.current_configuration is None
            if is_departing or self.tracks.is_decision_point(train.current_configuration):
                seen = self.tracks.observe(train)
                may_stop = is_departing or seen["ways"][:, [ONCOMING, CONFLICT]].any()
                mask = [*(row.any() for row in seen["ways"]), may_stop]
                if sum(mask) > 1:
                    obs[handle], infos[handle] = seen, {"action_mask": mask}
        return obs, infos


class ReusedMaps:
    """Keeps a map for several episodes, each with new trains, since making one takes about as long as playing it."""

    def __init__(self, generate: Any) -> None:
        self.generate, self.episodes = generate, 0

    def __call__(self, *args: Any) -> Any:
        if self.episodes % EPISODES_PER_MAP == 0:
            self.map = self.generate(*args)
        self.episodes += 1
        return self.map
