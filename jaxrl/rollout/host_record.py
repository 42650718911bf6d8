"""The small arrays of a host rollout, copied out of the exchange tick by tick."""

from typing import Any

import jax
import numpy as np

from jaxrl.envs.host.exchange import Exchange
from jaxrl.slots.events import VOID, Presence, WorldOutcome
from jaxrl.slots.growth import grown


class Record:
    def __init__(self, length: int) -> None:
        self._length = length
        self._rows: dict[str, Any] = {}

    def fit(self, exchange: Exchange) -> None:
        """Follow a new exchange, keeping what has been recorded."""
        tick = exchange.tick
        sources = {
            "views": {name: (view.presence, view.unblocked) for name, view in tick.views.items()},
            "outcomes": (tick.outcomes, tick.world),
        }
        values = {name: np.zeros((*outcome.reward.shape, 2), np.float32) for name, outcome in tick.outcomes.items()}
        types = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct((self._length, *a.shape), a.dtype), sources | {"final": values}
        )
        self._rows = grown(self._rows, types)
        # Flattened once, because walking the trees on every tick would cost more than the copies.
        self._copies = {
            key: list(zip(jax.tree.leaves(self._rows[key]), jax.tree.leaves(own), strict=True))
            for key, own in sources.items()
        }

    def note_views(self, time: int, worlds: slice) -> None:
        self._copy("views", time, worlds)

    def note_outcomes(self, time: int, worlds: slice) -> None:
        self._copy("outcomes", time, worlds)

    def note_final_values(self, time: int, worlds: slice, values: dict[str, jax.Array]) -> None:
        for name, own in values.items():
            self._rows["final"][name][time, worlds] = own

    def presence(self, name: str, time: int, worlds: slice) -> Presence:
        return jax.tree.map(lambda array: array[time, worlds], self._rows["views"][name][0])

    def note_loss(self, time: int, worlds: list[int], latest_values: dict[str, np.ndarray]) -> None:
        """These worlds' worker died, so this tick's decisions have no outcome and are struck out.

        Every life in them is truncated at the last observation that it decided on.
        """
        outcomes, world = self._rows["outcomes"]
        for name, (presence, _) in self._rows["views"].items():
            alive = presence.alive[time, worlds]
            presence.acting[time, worlds] = False
            outcomes[name].ended[time, worlds] = outcomes[name].truncated[time, worlds] = alive
            self._rows["final"][name][time, worlds] = latest_values[name][worlds] * alive[..., None]
        for flags in (world.done, world.timed_out, world.team_done, world.team_cut):
            flags[time, worlds] = True
        world.team_result[time, worlds] = VOID

    def take(self) -> tuple[dict[str, dict[str, Any]], WorldOutcome]:
        """Copies of each group's fields of a `GroupTrajectory`, and of the world's outcomes."""
        rows = jax.tree.map(np.array, self._rows)
        for values in self._rows["final"].values():
            values[:] = 0
        outcomes, world = rows["outcomes"]
        groups = {
            name: {
                "presence": presence,
                "unblocked": unblocked,
                "outcome": outcomes[name],
                "final_value": rows["final"][name],
            }
            for name, (presence, unblocked) in rows["views"].items()
        }
        return groups, world

    def _copy(self, key: str, time: int, worlds: slice) -> None:
        for target, source in self._copies[key]:
            target[time, worlds] = source[worlds]
