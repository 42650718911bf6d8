"""The small arrays of a host rollout, copied out of the exchange tick by tick."""

from typing import Any

import jax
import numpy as np

from jaxrl.arrays.resizing import grown
from jaxrl.envs.host.exchange import Exchange
from jaxrl.slots.events import VOID, Presence, WorldOutcome


class Record:
    def __init__(self, length: int, keeps_final_obs: bool) -> None:
        self._length, self._keeps_final_obs = length, keeps_final_obs
        self._rows: dict[str, Any] = {}

    def fit(self, exchange: Exchange) -> None:
        """Follow a new exchange, keeping what has been recorded."""
        self._tick = tick = exchange.tick
        sources = {
            "views": {name: (view.presence, view.unblocked) for name, view in tick.views.items()},
            "outcomes": (tick.outcomes, tick.world),
        }
        values = {name: np.zeros((*outcome.reward.shape, 2), np.float32) for name, outcome in tick.outcomes.items()}
        finals = {"final": values, "final_obs": tick.final_obs if self._keeps_final_obs else {}}
        types = jax.tree.map(lambda a: jax.ShapeDtypeStruct((self._length, *a.shape), a.dtype), sources | finals)
        self._rows = grown(self._rows, types)
        # Flattened once, because walking the trees on every tick would cost more than the copies.
        self._copies = {
            key: list(zip(jax.tree.leaves(self._rows[key]), jax.tree.leaves(source), strict=True))
            for key, source in sources.items()
        }

    def note_views(self, time: int, worlds: slice) -> None:
        self._copy("views", time, worlds)
        for name, parts in self._rows["final_obs"].items():  # should the worker die, these are its lives' last
            for part, rows in parts.items():
                rows[time, worlds] = self._tick.views[name].obs[part][worlds]

    def note_outcomes(self, time: int, worlds: slice, lost: list[int]) -> None:
        self._copy("outcomes", time, worlds)
        for name, parts in self._rows["final_obs"].items():
            truncated = np.zeros_like(self._tick.outcomes[name].truncated)
            truncated[worlds], truncated[lost] = self._tick.outcomes[name].truncated[worlds], False
            for part, rows in parts.items():
                rows[time, truncated] = self._tick.final_obs[name][part][truncated]

    def note_final_values(self, time: int, worlds: slice, values: dict[str, jax.Array]) -> None:
        for name, final in values.items():
            self._rows["final"][name][time, worlds] = final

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
                "final_obs": rows["final_obs"].get(name),
            }
            for name, (presence, unblocked) in rows["views"].items()
        }
        return groups, world

    def _copy(self, key: str, time: int, worlds: slice) -> None:
        for target, source in self._copies[key]:
            target[time, worlds] = source[worlds]
