"""Dead agents that keep their slots, so that what they are paid later reaches their last decision and their return.

That delays the end of their lives, and the training on those decisions. So until a world has paid one, it keeps its
dead only on trial, for a limited time, and the metrics count them by the end of the rollout in which they died. An
episode of a test set always keeps them.
"""

from typing import NamedTuple

from jaxrl.envs.adapters.world import Agent, TickReport
from jaxrl.envs.host.exchange import Place, SlotAllocator
from jaxrl.envs.infos import LastInfo

_TRIAL_TICKS = 200  # in which a world has had dead agents, over all its episodes
_MAX_DEAD = 100  # in a world, whose episode may never end


class Ended(NamedTuple):
    place: Place
    info: LastInfo | None  # until the life is counted in the metrics


class DeadAgents:
    """One world's, in the order of their deaths."""

    def __init__(self, may_be_paid: bool) -> None:
        self.by_id: dict[Agent, Ended] = {}
        self.are_kept = False  # no longer on trial: the world has paid a dead agent, or plays a test set
        self._may_be_paid, self._ticks = may_be_paid, 0

    def due(self, report: TickReport) -> list[Agent]:
        """Those who give up their slots on this tick, in an episode that goes on."""
        self._ticks += 1
        if not (self._may_be_paid and (self.are_kept or self._ticks <= _TRIAL_TICKS)):
            return list(self.by_id)
        excess = len(self.by_id) - _MAX_DEAD
        return [agent for number, agent in enumerate(self.by_id) if number < excess or report.has_alive(agent)]

    def to_evict(self, slots: SlotAllocator, limit: int | None) -> Agent | None:
        """Who gives up one of these `slots` for a newborn, if anyone. On trial, no slots are added for the dead.

        This does not depend on the present capacity, which other worlds change, or a seed would not decide the slots.
        """
        most = limit if self.are_kept else slots.first_capacity
        if most is None or slots.occupied < most:
            return None
        return next((agent for agent, ended in self.by_id.items() if ended.place.slots is slots), None)
