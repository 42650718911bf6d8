"""Routes on a Flatland map, and what a train sees of the others along them."""

from __future__ import annotations

import heapq
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from flatland.envs.step_utils.states import TrainState

Cell = tuple[int, int]
Place = tuple[Cell, int]  # a cell and a heading
Move = tuple[Cell, Cell]

WAY_FEATURES, TRAIN_FEATURES = 19, 5
LOOKAHEAD = 30  # cells
ONCOMING, CONFLICT = 2, 5  # the columns that say how near an oncoming train is, and a conflict of routes
FAR = 500  # the distance of a target that cannot be reached


class Route(NamedTuple):
    """A train's shortest route to its target. It cannot turn off during the first `committed` moves."""

    places: list[Place]
    moves: list[Move]
    committed: int


class Tracks:
    """The map of one episode. A way is 0 for left, 1 for forward and 2 for right."""

    def __init__(self, rail: Any) -> None:
        self.rail, self.distances = rail, rail.distance_map.get()
        self.exits, self.distance, self.route = cache(self._exits), cache(self._distance), cache(self._route)

    def is_decision_point(self, place: Place) -> bool:
        """Whether the track forks here, or meets another in the next cell."""
        (cell, heading), *other_exits = self.exits(place).values()
        entries = [side for side in range(4) if side != (heading + 2) % 4 and self.exits((cell, side))]
        return bool(other_exits) or len(entries) > 1

    def deadlocked(self) -> set[int]:
        """The trains that can never move again, because each cell that they could enter holds another of them."""
        stuck = {train.current_configuration[0]: train for train in self.rail.agents if train.current_configuration}
        while free := [cell for cell, train in stuck.items() if not self._next_cells(train) <= stuck.keys()]:
            for cell in free:
                del stuck[cell]
        if not stuck:
            return set()
        return {
            one.handle for one in self.rail.agents if not one.arrival_time and self._next_cells(one) <= stuck.keys()
        }

    def observe(self, train: Any) -> dict[str, np.ndarray]:
        """A row for each way, which is zero if there is no such way, and the train's own state."""
        here, speed = train.current_configuration or train.initial_configuration, _speed(train)
        others = [
            (other, self.route(other.handle, other.current_configuration))
            for other in self.rail.agents
            if other.current_configuration and other is not train
        ]
        head_on = {(to, start) for _, route in others for start, to in route.moves}
        surely_head_on = {(to, start) for _, route in others for start, to in route.moves[: route.committed]}
        shortest = min(self.distance(train.handle, place) for place in self.exits(here).values())
        ticks_left = self.rail._max_episode_steps - self.rail._elapsed_steps

        ways = np.zeros((3, WAY_FEATURES), np.float32)
        for way, place in self.exits(here).items():
            distance, onward = self.distance(train.handle, place), self.route(train.handle, place)
            route = Route(onward.places, [(here[0], place[0]), *onward.moves], onward.committed + 1)
            features = [distance == shortest, (distance - shortest) / 100, *_first_train(route, others)]
            features += _first_conflict(route, others, speed)
            for avoided in (set(), surely_head_on, head_on):
                length = FAR if route.moves[0] in avoided else self._distance_avoiding(train.handle, place, avoided)
                features += [length < FAR, np.clip((ticks_left - length / speed) / LOOKAHEAD, -1, 2)]
            ways[way] = features
        is_departing = train.current_configuration is None
        state = [is_departing, min(shortest / 50, 2), ticks_left / 100, speed, train.state == TrainState.STOPPED]
        return {"ways": ways, "train": np.array(state, np.float32)}

    def _exits(self, place: Place) -> dict[int, Place]:
        exits = list(self.rail.rail.get_successor_configurations(place))
        return {1: exits[0]} if len(exits) == 1 else {(exit[1] - place[1] + 1) % 4: exit for exit in exits}

    def _next_cells(self, train: Any) -> set[Cell]:
        if train.current_configuration is None:
            return {train.initial_configuration[0]}
        return {cell for cell, _ in self.exits(train.current_configuration).values()}

    def _distance(self, handle: int, place: Place) -> float:
        return min(float(self.distances[handle][(*place[0], place[1])]), FAR)

    def _route(self, handle: int, place: Place) -> Route:
        places = [place]
        while self.distance(handle, places[-1]) and len(places) < 2 * LOOKAHEAD:
            places.append(min(self.exits(places[-1]).values(), key=lambda exit: self.distance(handle, exit)))
        moves = list(pairwise(cell for cell, _ in places))
        return Route(places, moves, next((n for n, at in enumerate(places) if len(self.exits(at)) > 1), len(moves)))

    def _distance_avoiding(self, handle: int, start: Place, avoided: set[Move]) -> float:
        """The distance to the target without any of the `avoided` moves, by A*."""
        if avoided.isdisjoint(self.route(handle, start).moves):
            return self.distance(handle, start)
        queue, seen = [(self.distance(handle, start), 0, start)], set()
        while queue:
            estimate, length, place = heapq.heappop(queue)
            if estimate == length:
                return length
            seen.add(place)
            for exit in self.exits(place).values():
                if exit not in seen and (place[0], exit[0]) not in avoided:
                    heapq.heappush(queue, (length + 1 + self.distance(handle, exit), length + 1, exit))
        return FAR


def _speed(train: Any) -> float:
    return float(train.speed_counter.max_speed)


def _first_train(route: Route, others: list[tuple[Any, Route]]) -> list[float]:
    """How near the first train on the route is, if it is oncoming and if it is not, and how long it takes per cell."""
    by_cell = {other.current_configuration[0]: other for other, _ in others}
    for cells, (cell, heading) in enumerate(route.places[:LOOKAHEAD]):
        if other := by_cell.get(cell):
            nearness, is_oncoming = 1 - cells / LOOKAHEAD, other.current_configuration[1] != heading
            slowness = 1 / _speed(other) + other.malfunction_handler.malfunction_down_counter / 10
            return [nearness * is_oncoming, nearness * (not is_oncoming), slowness / 4]
    return [0, 0, 0]


def _first_conflict(route: Route, others: list[tuple[Any, Route]], speed: float) -> list[float]:
    """The first stretch of the route that another train's route takes in the opposite direction.

    The features are how near this train and the other are to it, whether each can turn off before it, whether the
    other is on it already, which of the two gets there first, whether the other has stopped, and how long it needs to
    clear the stretch.
    """
    index = {(to, start): n for n, (start, to) in enumerate(route.moves)}
    conflicts = []
    for other, theirs in others:
        if shared := [(index[move], n) for n, move in enumerate(theirs.moves) if move in index]:
            conflicts.append((min(shared)[0], shared[0][1], shared[-1][1], other, theirs))
    if not conflicts:
        return [0] * 8
    my_entry, their_entry, their_exit, other, theirs = min(conflicts, key=lambda conflict: conflict[:2])
    repair = other.malfunction_handler.malfunction_down_counter
    return [
        1 / (1 + my_entry),
        1 / (1 + their_entry),
        my_entry >= route.committed,
        their_entry >= theirs.committed,
        their_entry == 0,
        np.tanh((repair + their_entry / _speed(other) - my_entry / speed) / 10),
        other.state == TrainState.STOPPED,
        (repair + their_exit / _speed(other)) / 50,
    ]
