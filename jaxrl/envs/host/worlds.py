"""Many worlds of one Python environment, in this process or in workers.

The worlds are split into lanes. The collector writes a lane's actions into `exchange`, calls `send`, and
later `receive`. With workers there are two lanes, so one can step while the policy runs on the other.
"""

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from typing import Any

from jaxrl.arrays.packed import transplant
from jaxrl.config.schema import Config
from jaxrl.envs.adapters.making import Maker
from jaxrl.envs.adapters.world import WorldBatch
from jaxrl.envs.host.arrays import runner_for
from jaxrl.envs.host.exchange import Block, exchange_size, map_exchange, new_block
from jaxrl.envs.host.guest import GuestBatch
from jaxrl.envs.host.layout import Need, first_spec, largest_in_cluster, with_room
from jaxrl.envs.host.recipe import Recipe
from jaxrl.envs.host.remote import Remote, WorkerLost
from jaxrl.envs.host.runner import Runner
from jaxrl.envs.infos import InfoLog, LastInfo
from jaxrl.envs.naming import check_group_names
from jaxrl.envs.params import ParamTable
from jaxrl.envs.worlds import Worlds
from jaxrl.errors import ConfigError, JaxrlError, users_code, warn
from jaxrl.slots.spec import Spaces, WorldSpec

_RESTART_WINDOW_SECONDS = 3600


class HostWorlds(Worlds, ABC):
    """`spec` and `exchange` are replaced, with their contents kept, whenever the worlds need more room."""

    lanes: list[range]
    runner: Runner  # unless workers step them

    def __init__(self, spec: WorldSpec, count: int, config: Config) -> None:
        self.spec, self.count, self._config = spec, count, config
        self.exchange: Any = None
        self.check_room: Callable[[WorldSpec], None] = lambda spec: None  # a run sets its memory check here
        self._lessons: list[int] = ParamTable(config.env.params).last.tolist()
        self._restarts: list[float] = []
        self._warned: set[str] = set()
        self.summed: dict[str, None] = {}
        self.infos = InfoLog(self.warn, config.limits)
        self.stat_names = self.infos.names

    @property
    def is_replaying(self) -> bool:
        """True after `rewind`. `send` then overwrites the actions in `exchange` with the recorded ones."""
        return False

    def configure(self, config: Config) -> None:
        self._config = config

    def note(self, info: LastInfo) -> None:
        self.infos.note(info)

    def warn(self, message: str, where: str = "") -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(where + message)

    def make_room(self, *needs: Need) -> None:
        self.check_room(spec := with_room(self.spec, needs, self._config))
        self._allocate(spec)

    def set_lessons(self, lessons: list[int]) -> None:
        """Call this before `start`, or between rollouts."""
        changed, self._lessons = lessons != self._lessons, lessons
        if changed and self.exchange is not None:
            self._send_lessons()

    def grow_with_cluster(self) -> None:
        """Grow to the largest sizes of any process, as an update needs equal shapes. No lane may be stepping."""
        if (spec := largest_in_cluster(self.spec)) is not self.spec:
            self._allocate(spec)

    @abstractmethod
    def start(self, stream: Sequence[int]) -> None:
        """Build and reset the worlds, with seeds drawn from `stream`."""

    def start_cases(self, stream: Sequence[int], cases: list[int]) -> None:
        """Replaces `start` if `has_cases`, and may be called repeatedly. Each world plays one episode, or none."""
        raise NotImplementedError

    @abstractmethod
    def send(self, lane: int) -> None: ...

    @abstractmethod
    def receive(self, lane: int) -> list[int]:
        """Wait for the lane's tick. Returns the worlds whose process was lost meanwhile, and which have restarted."""

    @abstractmethod
    def _send_lessons(self) -> None: ...

    def _allocate(self, spec: WorldSpec) -> None:
        """For a `runner` in this process. Workers need shared memory instead."""
        self._move_to(spec, bytearray(exchange_size(spec, self.count)))
        self.runner.bind(spec, self.exchange)

    def _move_to(self, spec: WorldSpec, memory: Any) -> None:
        self.spec, self.exchange = spec, transplant(self.exchange, map_exchange(spec, self.count, memory))

    def _allow_restart(self, what: str, advice: str) -> None:
        limit = self._config.env.max_restarts
        self._restarts.append(time.monotonic())
        if sum(self._restarts[-1] - then < _RESTART_WINDOW_SECONDS for then in self._restarts) > limit:
            raise JaxrlError(f"{what}, after {limit} restarts within an hour (env.max_restarts). {advice}")
        print(f"{what}. It is restarted, and its lives are truncated.", file=sys.stderr, flush=True)


class PythonWorlds(HostWorlds, ABC):
    """The worlds of a Gymnasium, PettingZoo or RLlib environment."""

    is_python = has_infos = True

    def last_infos(self) -> list[LastInfo]:
        return self.infos.of_rollout


class LocalWorlds(PythonWorlds):
    """Worlds in the trainer's process. An environment that the user built is not closed."""

    def __init__(self, spec: WorldSpec, config: Config, worlds: Recipe | WorldBatch, owns_envs: bool = True) -> None:
        super().__init__(spec, 1 if isinstance(worlds, Recipe) else worlds.vector_size or 1, config)
        self._worlds, self._owns_envs = worlds, owns_envs
        adapter = worlds.adapter if isinstance(worlds, Recipe) else worlds.worlds[0]
        self.is_resizable = isinstance(worlds, Recipe) or worlds.is_resizable
        self.kind, self.has_cases, self.is_vectorised = adapter.kind, adapter.can_rest, not adapter.can_rest
        self.configure(config)

    def configure(self, config: Config) -> None:
        super().configure(config)
        if isinstance(self._worlds, Recipe):
            self._worlds = replace(self._worlds, config=config)
        if self.is_resizable and self.exchange is None:
            self.count = config.env.num_envs
        self.lanes = [range(self.count)]

    def spare(self, config: Config) -> "LocalWorlds":
        return LocalWorlds(self.spec, config, self._worlds, owns_envs=isinstance(self._worlds, Recipe))

    @property
    def batch(self) -> WorldBatch:
        if isinstance(self._worlds, Recipe):
            self._worlds = self._worlds.build(range(self.count))
        return self._worlds

    def start(self, stream: Sequence[int]) -> None:
        self._build()
        self.runner.reset(0, [*stream, 0])

    def start_cases(self, stream: Sequence[int], cases: list[int]) -> None:
        self._build()
        self.runner.reset(0, stream, cases)

    def send(self, lane: int) -> None:
        self.runner.step(lane)

    def receive(self, lane: int) -> list[int]:
        return []

    def close(self) -> None:
        owns_envs, self._owns_envs = self._owns_envs, False
        if owns_envs and isinstance(self._worlds, WorldBatch):
            self._worlds.close()

    def _build(self) -> None:
        if self.exchange is None:
            self.runner = runner_for(self.batch, self.lanes, self._config, self)
            self._allocate(self.spec)
            self._send_lessons()

    def _send_lessons(self) -> None:
        self.runner.set_lessons(self._lessons)


class PooledWorlds(PythonWorlds):
    """Each worker has a share of each lane. One that dies or hangs is replaced."""

    has_cases = is_resizable = True

    def __init__(self, spec: WorldSpec, recipe: Recipe) -> None:
        super().__init__(spec, recipe.config.env.num_envs, recipe.config)
        self._recipe, self.kind = recipe, recipe.adapter.kind
        self._remotes: list[Remote] = []
        self._blocks: list[Block] = []  # kept until the end: a worker may be about to open an old one
        self.configure(recipe.config)

    def configure(self, config: Config) -> None:
        super().configure(config)
        self._recipe = replace(self._recipe, config=config)
        self._pickled, count = self._recipe.pickle_for_workers(), config.env.num_envs
        workers = min(config.env.workers or 1, count)
        self.count, self.lanes = count, _split(range(count), min(2, count // workers))
        self._shares = [list(share) for share in zip(*(_split(lane, workers) for lane in self.lanes), strict=True)]
        self._unstarted = [set(range(len(self.lanes))) for _ in range(workers)]  # lanes that await their reset
        self._lost: list[set[int]] = [set() for _ in range(workers)]  # lanes whose tick will never come

    def spare(self, config: Config) -> "PooledWorlds":
        return PooledWorlds(self.spec, replace(self._recipe, config=config))

    def start(self, stream: Sequence[int]) -> None:
        self._build(stream)
        for lane in range(len(self.lanes)):
            self.send(lane)
            self.receive(lane)

    def start_cases(self, stream: Sequence[int], cases: list[int]) -> None:
        self._build(stream)
        for lane in range(len(self.lanes)):
            for remote, unstarted in zip(self._remotes, self._unstarted, strict=True):
                unstarted.discard(lane)
                remote.reset(lane, list(stream), cases)
            self.receive(lane)

    def send(self, lane: int) -> None:
        for index, remote in enumerate(self._remotes):
            if lane in self._unstarted[index]:
                self._lost[index].add(lane)
            else:
                remote.step(lane)

    def receive(self, lane: int) -> list[int]:
        lost: set[int] = set()
        while waiting := [i for i, remote in enumerate(self._remotes) if lane in remote.owed or lane in self._lost[i]]:
            for index in waiting:
                if lane in self._lost[index]:
                    self._lost[index].remove(lane)
                    self._unstarted[index].remove(lane)
                    self._remotes[index].reset(lane, [*self._stream, len(self._restarts)])
                    lost.update(self._shares[index][lane])
            self._listen(waiting[0])
            if self._remotes[waiting[0]].need:
                self._grow_for_workers()
        return sorted(lost)

    def close(self) -> None:
        remotes, blocks, self._remotes, self._blocks = self._remotes, self._blocks, [], []
        for remote in remotes:
            remote.send("close")
        for remote in remotes:
            remote.end(wait=True)
        self.exchange = None
        for block in blocks:
            block.unlink()

    def _send_lessons(self) -> None:
        for remote in self._remotes:
            remote.send("lessons", self._lessons)

    def _build(self, stream: Sequence[int]) -> None:
        self._stream = list(stream)
        if self.exchange is None:
            self._allocate(self.spec)
            self._remotes.extend(map(self._spawn, range(len(self._shares))))

    def _listen(self, index: int) -> None:
        try:
            self._remotes[index].listen(self._config.env.worker_timeout, self)
        except WorkerLost as how:
            self._restart(index, str(how))

    def _grow_for_workers(self) -> None:
        """The exchange can move only once no worker is writing to it."""
        for index in range(len(self._remotes)):
            while self._remotes[index].owed and not self._remotes[index].need:
                self._listen(index)
        self.make_room(*(remote.need for remote in self._remotes if remote.need))

    def _allocate(self, spec: WorldSpec) -> None:
        self._blocks.append(new_block(exchange_size(spec, self.count)))
        self._move_to(spec, self._blocks[-1].buf)
        for remote in self._remotes:
            remote.bind(spec, self._blocks[-1].name)

    def _spawn(self, index: int) -> Remote:
        remote = Remote(self._pickled, self._shares[index], self.count)
        remote.bind(self.spec, self._blocks[-1].name)
        remote.send("lessons", self._lessons)
        return remote

    def _restart(self, index: int, how: str) -> None:
        self._remotes[index].end(wait=False)
        worlds = ", ".join(f"{lane[0]}-{lane[-1]}" if len(lane) > 1 else str(lane[0]) for lane in self._shares[index])
        advice = "To see what goes wrong in the environment, run it with env.workers=0."
        advice = "What the simulator printed is above." if self._config.env.python else advice
        self._allow_restart(f"Worker {index} (worlds {worlds}) {how}", advice)
        self._lost[index].update(self._remotes[index].owed)
        self._unstarted[index] = set(range(len(self.lanes)))
        self._remotes[index] = self._spawn(index)


def _split(numbers: range, parts: int) -> list[range]:
    cuts = [numbers.start + len(numbers) * part // parts for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(cuts)]


def open_host_worlds(
    batch: WorldBatch, make: Maker, config: Config, is_given: bool, known: Mapping[str, Spaces]
) -> HostWorlds:
    """`batch` has one environment, which is the user's own if it `is_given`. No other is built until `start`."""
    env = config.env
    with ExitStack() as stack:
        if not is_given:
            stack.callback(batch.close)
        if batch.vector_size:
            _check_vectorised(config)
        spec = _probe_spec(batch, config, known)
        # A simulator in its own interpreter has a worker, so that it can be restarted, unless it is only watched.
        has_workers = env.workers or (env.python and not (config.is_only_played and env.num_envs == 1))
        # With one world, the probe's environment is used again: some simulators load only once per process.
        if batch.vector_size or (env.num_envs == 1 and not has_workers):
            stack.pop_all()
            return LocalWorlds(spec, config, batch, owns_envs=not is_given)
    recipe = Recipe(make, batch.adapter if isinstance(batch, GuestBatch) else type(batch.worlds[0]), config)
    return PooledWorlds(spec, recipe) if has_workers else LocalWorlds(spec, config, recipe)


def _check_vectorised(config: Config) -> None:
    if config.env.workers:
        raise ConfigError("A vectorised environment runs its own worlds. Set env.workers=0, or give a single one.")
    if config.env.params:
        raise ConfigError("A vectorised environment resets itself, so it cannot take env.params. Give a single one.")
    if any(network.critic == "world_state" for network in config.networks):
        raise ConfigError("A vectorised environment has no state() for each world. Try network.critic=separate.")


def _probe_spec(batch: WorldBatch, config: Config, known: Mapping[str, Spaces]) -> WorldSpec:
    with users_code():
        spec = first_spec(batch.worlds[0], config, known)
    unseen = [name for name, group in config.groups.items() if group.agents and name not in spec.groups]
    check_group_names(config, [*spec.groups, *unseen])
    for name in unseen:  # the world declares no ids, so its first agent may come later
        warn(f"No agent so far matches groups.{name}.agents: {', '.join(config.groups[name].agents)}")
    return spec
