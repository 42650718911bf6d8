"""One of a scene's behaviours on one team: its spaces, and its rows and actions as the slot table has them."""

from typing import Any

import numpy as np
from gymnasium import spaces

from jaxrl.config.unity import UnityConfig
from jaxrl.envs.naming import Spaces
from jaxrl.envs.unity.sensors import Sensor
from jaxrl.envs.unity.wire import malformed
from jaxrl.errors import ContractError

_USUAL = UnityConfig()
_WHERE = "In Unity, select the agent and open its Behavior Parameters."


class Behaviour:
    """`full_name` is `Name?team=N`. All teams of one `name` are one group, and share its policy."""

    def __init__(self, brain: Any, first_row: Any, package_version: str, unity: UnityConfig = _USUAL) -> None:
        self.full_name = brain.name
        self.name, _, team = brain.name.partition("?team=")
        self.team = int(team) if team.removeprefix("-").isdecimal() else 0
        self.continuous, self.branches = brain.spec.continuous, tuple(brain.spec.branches)
        self._is_old = bool(brain.old_sizes) and not brain.HasField("spec")  # before API 1.3
        if self._is_old and brain.old_is_continuous:
            self.continuous = brain.old_sizes[0]
        elif self._is_old:
            self.branches = tuple(brain.old_sizes)
        self._sensors: list[Sensor] = []
        for reading in first_row.observations:
            try:
                self._sensors.append(Sensor(reading, package_version, unity.float_images == "declared"))
            except ValueError as error:
                raise self._unreadable(first_row, reading, error) from None
        self._check()
        self.spaces: Spaces = (
            _one_or_tuple([sensor.space for sensor in self._sensors]),
            _one_or_tuple(self._action_parts()),
        )

    def observation(self, row: Any) -> Any:
        readings, parts = row.observations, []
        if len(readings) != len(self._sensors):
            raise ContractError(
                f"Agent {row.id} of '{self.name}' has {len(readings)} sensors, and the first had {len(self._sensors)}. "
                "Agents with other sensors need another Behavior Name."
            )
        for sensor, reading in zip(self._sensors, readings, strict=False):
            try:
                parts.append(sensor.read(reading))
            except ValueError as error:
                raise self._unreadable(row, reading, error) from None
        return parts[0] if len(parts) == 1 else parts

    def mask(self, row: Any) -> np.ndarray | None:
        """True is allowed here, and forbidden on the wire."""
        if not (forbidden := row.forbidden):
            return None
        if len(forbidden) != sum(self.branches):
            raise malformed(f"agent {row.id} of '{self.name}' has {len(forbidden)} mask entries for {self.branches}")
        return np.frombuffer(forbidden, np.uint8) == 0

    def on_the_wire(self, action: Any) -> dict[str, Any]:
        parts = action if isinstance(action, tuple) else (action,)
        if self._is_old:
            return {"old_values": parts[0].astype("<f4").tobytes()}
        fields = {"continuous": parts[0].astype("<f4").tobytes()} if self.continuous else {}
        return fields | {"discrete": parts[-1].tolist()} if self.branches else fields

    def from_the_wire(self, sent: Any) -> Any:
        continuous, discrete = np.frombuffer(sent.continuous, "<f4"), np.array(sent.discrete)
        if self._is_old:
            return np.frombuffer(sent.old_values, "<f4")
        return (
            (continuous, discrete) if self.continuous and self.branches else discrete if self.branches else continuous
        )

    def any_action(self, row: Any, rng: np.random.Generator) -> Any:
        """A random one that the row's mask allows."""
        parts = [rng.uniform(-1, 1, self.continuous)] if self.continuous else []
        if self.branches:
            mask = self.mask(row)
            scores = rng.random(sum(self.branches)) + (0 if mask is None else mask)
            parts.append(np.array([branch.argmax() for branch in np.split(scores, np.cumsum(self.branches)[:-1])]))
        return tuple(parts)

    def _action_parts(self) -> list[spaces.Space]:
        continuous: list[spaces.Space] = [spaces.Box(-1, 1, (self.continuous,))] if self.continuous else []
        return continuous + ([spaces.MultiDiscrete(list(self.branches))] if self.branches else [])

    def _check(self) -> None:
        for index, size in enumerate(self.branches):
            if size < 1:
                raise ContractError(
                    f"The behaviour '{self.name}' has a discrete branch of size {size}.\n{_WHERE}\n"
                    f"Set Actions > Branch {index} Size to its number of choices, or lower Actions > Discrete Branches."
                )
        if self.continuous < 0 or not (self.continuous or self.branches):
            raise ContractError(
                f"The behaviour '{self.name}' has no actions.\n{_WHERE}\n"
                "Set Actions > Continuous Actions or Actions > Discrete Branches to at least 1."
            )
        if not any(min(sensor.declared) for sensor in self._sensors):
            raise ContractError(
                f"The behaviour '{self.name}' has no observations.\n{_WHERE}\nSet Vector Observation > Space Size "
                "to the number of values that CollectObservations adds, or add a sensor component."
            )

    def _unreadable(self, row: Any, reading: Any, error: ValueError) -> ContractError:
        return ContractError(f"Agent {row.id} of '{self.name}' sent an unusable sensor '{reading.name}': {error}.")


def _one_or_tuple(parts: list[Any]) -> spaces.Space:
    return parts[0] if len(parts) == 1 else spaces.Tuple(parts)
