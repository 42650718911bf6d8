"""Unity's scenes as host worlds: one tick is one message of each scene, and each party is a world."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.config.load import for_behaviours
from jaxrl.config.schema import Config
from jaxrl.config.unity import EDITOR
from jaxrl.config.validate import error_at
from jaxrl.envs.adapters.world import WorldBatch
from jaxrl.envs.host.layout import spaces_by_group
from jaxrl.envs.host.runner import TableRunner
from jaxrl.envs.host.worlds import HostWorlds
from jaxrl.envs.unity.behaviour import Behaviour
from jaxrl.envs.unity.episodes import PartyRule
from jaxrl.envs.unity.parties import Requests, Roster
from jaxrl.envs.unity.probe import Probe, ProbeTick, probe, without_padding
from jaxrl.envs.unity.scene import Fleet, Rows, Scene
from jaxrl.errors import ContractError, warn
from jaxrl.slots.spec import GroupSpec, Spaces, WorldSpec

_LONGEST_ROLLOUT = 16_384
_TURNS_PER_RUN = 10
_NOT_FOR_UNITY = {
    "kwargs": "Pass a build its arguments as unity.args.",
    "workers": "Each build is a process, and env.num_envs is their number.",
    "python": "A build needs no interpreter.",
    "mask": "Use WriteDiscreteActionMask.",
    "teams": "Set each agent's Team Id in its Behavior Parameters.",
    "shared_reward": "Register the agents in a SimpleMultiAgentGroup, and use AddGroupReward.",
}


class UnityWorlds(HostWorlds):
    is_fixed = False  # `count` grows when there are more parties

    kind = "a Unity scene"
    runner: TableRunner

    def __init__(self, spec: WorldSpec, fleet: Fleet, probed: Probe, config: Config) -> None:
        super().__init__(spec, probed.parties, config)
        self.lanes = [range(self.count)]
        self._fleet, self._probe, self._roster = fleet, probed, Roster(self._admit)
        self._sides = {team: side for side, team in enumerate(sorted(probed.teams))}
        self._spaces = spaces_by_group(spec.groups)
        self._admitted: set[Behaviour] = set()
        self._requests: dict[Scene, Requests] = {}
        self._to_reset: set[Scene] = set()
        self._to_replay: deque[ProbeTick] = deque()  # the probe's ticks that have yet to be replayed
        self._rng = np.random.default_rng(config.seed)

    def choose_keys(self, config: Config) -> Config:
        config = for_behaviours(config, self.spec.groups)
        config = config.with_keys({"unity.package_version": self._fleet.scenes[0].package_version})
        if config.unity.padded_to:
            config = without_padding(config, self._probe.fill(config.unity.padded_to))
        if config.self_play.enabled:
            config = _with_self_play_turns(config, self._probe)
        if config.unity.buffer_size:
            self_play = config.self_play
            learnt_from = self_play.both_sides * self_play.latest_share if self_play.enabled else 1
            ticks = math.ceil(config.unity.buffer_size / self._probe.decisions_per_tick(learnt_from))
            config = config.with_keys({"ppo.rollout_length": min(ticks, _LONGEST_ROLLOUT), "unity.buffer_size": None})
        return config

    def rewind(self, ticks: int) -> None:
        """A new policy draws discrete actions uniformly, as the probe did. Continuous ones differ, so they are not
        replayed.
        """
        if not any(behaviour.continuous for behaviour in self._probe.behaviours.values()):
            self._to_replay = deque(self._probe.played, maxlen=ticks)

    @property
    def is_replaying(self) -> bool:
        return bool(self._to_replay)

    def start(self, stream: Sequence[int]) -> None:
        """The scenes continue from the probe. A reset would give every agent an action of zeros, whatever its mask."""
        self._roster.reserve(self.count)
        for_tables = self._config.with_keys({"env.params": {}, "env.max_episode_ticks": None})  # the scenes apply both
        self.runner = TableRunner(WorldBatch(self._roster.parties), self.lanes, for_tables, self)
        self._allocate(self.spec)
        if list(self._lessons) != list(self._fleet.lessons):
            self._send_lessons()
        for scene in self._fleet.scenes:
            scene.was_reset, scene.ticks = False, 0
        if not self._to_replay:
            self._fleet.statistics.take()
        self._probe.played.clear()
        self._record_probe()

    def send(self, lane: int) -> None:
        if self._to_replay:
            self._replay_actions()
            return
        actions: dict[Any, Any] = {}
        for index in self._reported:
            actions |= self.runner.tables[index].actions()
        for scene, requests in self._requests.items():
            if scene in self._to_reset or scene.ticks >= (self._config.env.max_episode_ticks or math.inf):
                self._to_reset.discard(scene)
                scene.reset()
            else:
                scene.act(
                    (behaviour, actions[member] if member else behaviour.random_action(row, self._rng))
                    for behaviour, row, member in requests
                )

    def receive(self, lane: int) -> list[int]:
        if self._to_replay:
            self._to_replay.popleft()
            self._record_probe()
            return []
        messages = self._fleet.gather(allow_restart=self._allow_restart)
        lost = []
        for scene in self._fleet.scenes:
            if scene.was_reset:
                lost += self._roster.drop(scene)
                scene.was_reset = False
        self._record(messages)
        return lost

    def take_stats(self) -> dict[str, float]:
        return self._fleet.statistics.take()

    def close(self) -> None:
        self._fleet.close()

    def _record_probe(self) -> None:
        self._record(self._to_replay[0].messages if self._to_replay else self._probe.unanswered)

    def _replay_actions(self) -> None:
        for scene, actions in self._to_replay[0].actions.items():
            for (_, _, member), (_, (action,)) in zip(self._requests[scene], actions, strict=True):
                if member:
                    place = self.runner.tables[member.party.index].living[member]
                    place.slots.actions[place.slot] = action

    def _record(self, messages: dict[Scene, Rows]) -> None:
        self._requests = {scene: self._roster.read(scene, rows) for scene, rows in messages.items()}
        if len(self._roster.parties) > self.count:
            self.count = max(len(self._roster.parties), 2 * self.count)
            self.lanes = [range(self.count)]
            self._roster.reserve(self.count)
            self.runner.assign(self.lanes)
            self._allocate(replace(self.spec))  # the collector notices growth by a new spec object
        self._reported = self._roster.take_reports()
        self.runner.record(0, self._reported.items())

    def _admit(self, behaviour: Behaviour) -> int:
        name = behaviour.name
        if behaviour not in self._admitted:
            self._admitted.add(behaviour)
            if self._spaces.setdefault(name, behaviour.spaces) != behaviour.spaces:
                raise ContractError(
                    f"'{behaviour.full_name}' has the spaces {behaviour.spaces}, but the policy of '{name}' has "
                    f"{self._spaces[name]}. Agents with other sensors or actions need another Behavior Name."
                )
            if self._config.groups and name not in self._config.groups:
                listed = ", ".join(self._config.groups)
                self.warn(f"The behaviour '{name}' is not among the config's ({listed}). It gets the shared settings.")
            if behaviour.team not in self._sides and self._config.self_play.enabled:
                raise ContractError(
                    f"'{behaviour.full_name}' is of team {behaviour.team}, which was not there at the start. Self-play "
                    "has to know all teams: let an agent of each request a decision when the scene begins."
                )
        return self._sides.get(behaviour.team, len(self._sides) - 1)

    def _send_lessons(self) -> None:
        self._fleet.set_lessons(self._lessons)
        if self._config.unity.reset_on_lesson:
            self._to_reset.update(self._fleet.scenes)


def _with_self_play_turns(config: Config, probed: Probe) -> Config:
    """The two parties of a match cannot draw their sides together, so the teams take turns to learn."""
    turn_length = config.self_play.turn_length or math.ceil(config.total_steps / _TURNS_PER_RUN)
    config = config.with_keys({"self_play.turn_length": turn_length})
    return config.with_defaults({"self_play.both_sides": probed.is_symmetric()})


def open_scenes(config: Config, known: Mapping[str, Spaces], run_dir: Path | None) -> UnityWorlds:
    """`known` holds the groups of a stored run, whose behaviours may not be in the scene yet."""
    _check_config(config)
    fleet = Fleet(config, run_dir)
    with ExitStack() as on_failure:
        on_failure.callback(fleet.close)
        fleet.open()
        probed = probe(fleet, config)
        worlds = UnityWorlds(_first_spec(probed, known), fleet, probed, for_behaviours(config, probed.behaviours))
        on_failure.pop_all()
    for name in config.groups.keys() - worlds.spec.groups.keys():
        warn(f"The scene has no behaviour '{name}' so far. It has {', '.join(probed.behaviours)}.")
    return worlds


def _first_spec(probed: Probe, known: Mapping[str, Spaces]) -> WorldSpec:
    present = {name: behaviour.spaces for name, behaviour in probed.behaviours.items()}
    if known.keys() & present.keys():  # other behaviours get their groups later, like those that appear in mid-run
        present = {name: present.get(name, stored) for name, stored in known.items()}
    groups = {name: GroupSpec(name, max(probed.slots[name], 1), *spaces) for name, spaces in sorted(present.items())}
    return WorldSpec(groups, len(probed.teams), PartyRule())


def _check_config(config: Config) -> None:
    if config.env.wrappers:
        raise error_at(config, ("env", "wrappers"), "a Unity scene cannot take env.wrappers.")
    for key, advice in _NOT_FOR_UNITY.items():
        if getattr(config.env, key):
            raise error_at(config, ("env", key), f"env.{key} is not for Unity. {advice}")
    if config.limits:
        raise error_at(config, ("limits",), "a Unity scene sends no costs for each agent, so it cannot take limits.")
    if config.env.id.lower() == EDITOR and config.env.num_envs > 1:
        raise error_at(config, ("env", "num_envs"), "there is only one Editor. For more scenes, make a build.")
    for name, lessons in config.env.params.items():
        if not name.isascii() or any(lesson.choice for lesson in lessons):
            message = f"Unity cannot take the parameter '{name}': names must be ASCII, and it has no `choice` sampler."
            raise error_at(config, ("env", "params", name), message)
    for name, group in config.groups.items():
        if group.agents:
            raise error_at(config, ("groups", name, "agents"), "in Unity, a group is named by its Behavior Name.")
    if any(network.critic == "world_state" for network in config.networks):
        raise error_at(config, ("network", "critic"), "Unity sends no world state. Try network.critic=team.")
