"""What a Python world may offer beside its observations and rewards: durations, parameters and its state."""

from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np

from jaxrl.config.schema import Config
from jaxrl.config.validate import error_at
from jaxrl.envs.adapters.world import LARGEST_REWARD, Agent, TickReport, World
from jaxrl.envs.infos import numbers_in
from jaxrl.envs.params import ParamTable
from jaxrl.errors import ConfigError, ContractError, suggest
from jaxrl.slots.faults import BAD_DURATION, NOT_FINITE
from jaxrl.slots.spec import WORLD_STATE

NO_DURATION = "env.duration is '{name}', but no info of this step has that as a number. {advice}"


def read_duration(name: str, report: TickReport, movers: Iterable[Agent]) -> float:
    """The entry `name` in the infos of those who moved, or else in any info. Where they differ it is the largest."""
    everyone = [report.episode_info, *report.infos.values()]
    for infos in (map(report.infos.get, movers), everyone):
        if found := [info[name] for info in infos if isinstance(info, Mapping) and name in info]:
            durations = [numbers_in({"duration": given}).get("duration", -1) for given in found]
            if not all(0 <= duration <= LARGEST_REWARD for duration in durations):
                raise ContractError(BAD_DURATION.format(field=f"info[{name!r}] is {found[0]!r:.40}, and"))
            return max(durations)
    keys = {key for info in everyone if isinstance(info, Mapping) for key in info}
    raise ContractError(NO_DURATION.format(name=name, advice=suggest(name, keys)))


class ParamsSender:
    """Calls a world's `set_params` with its `env.params` before each reset, and whenever a lesson changes."""

    def __init__(self, world: World, config: Config) -> None:
        self._table = ParamTable(config.env.params)
        self._set_params = world.method("set_params") if config.env.params else None
        if config.env.params and self._set_params is None:
            message = f"env.params is set, but {config.env.id} has no method set_params(params) to take it."
            raise error_at(config, ("env", "params"), message)
        self._lessons: Sequence[int] = self._table.last.tolist()
        self._draws: tuple[np.ndarray, np.ndarray] | None = None

    def new_episode(self, seed: int | None) -> None:
        if self._set_params is None:
            return
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])  # the environment may use the plain seed
        self._draws = self._rng.random(len(self._lessons)), self._rng.normal(size=len(self._lessons))
        self._send()

    def set_lessons(self, lessons: Sequence[int]) -> None:
        self._lessons = lessons
        self._send()

    def _send(self) -> None:
        if self._set_params and self._draws:
            values = self._table.values(self._lessons, *self._draws, np)
            self._set_params({name: float(value) for name, value in values.items()})


def world_state(world: World, size: int | None = None) -> np.ndarray:
    """The result of the environment's `state()`, flattened. `size` is the size that it had at first."""
    try:
        state = method() if (method := world.method("state")) else None
    except NotImplementedError:
        state = None
    if not (parts := jax.tree.leaves(state)):
        raise ConfigError("network.critic is world_state, but the environment has no state(). Try critic=team.")
    flat = np.concatenate([np.ravel(part) for part in parts], dtype=np.float32, casting="unsafe")
    if size not in (None, len(flat)):
        raise ContractError(f"state() gave {len(flat)} numbers, and {size} at first. Pad it, or use critic=team.")
    if not np.isfinite(flat).all():
        raise ContractError(NOT_FINITE.format(field=WORLD_STATE))
    return flat
