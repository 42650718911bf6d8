"""Everyone's policy step on one tick, the same for both collectors. Arrays lead with `[world, slot]`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.policy import teammates
from jaxrl.policy.model import Model, RandomModel, Weights
from jaxrl.policy.network import Memory
from jaxrl.rollout.acting import bootstrap, decide
from jaxrl.rollout.rivals import Matchup, Rivals, rivals_act
from jaxrl.rollout.trajectory import Decision
from jaxrl.slots.events import Obs, View, where_slots
from jaxrl.slots.spec import WorldSpec


class SlotMemory(struct.PyTreeNode):
    """All that a life carries from tick to tick. It is zero at birth, and what is not needed has width 0."""

    policy: Memory
    rival: jax.Array  # a frozen opponent's own, whose network may be another
    seen: jax.Array  # the observation of its latest decision, for its team-mates' critics


class Question(struct.PyTreeNode):
    """Observations whose values are `wanted`."""

    obs: Obs
    wanted: Any
    team: Any


@dataclass(frozen=True)
class Players:
    """Groups without `weights` play at random. `rival_models` fit the weights in the pool of `rivals`."""

    spec: WorldSpec
    models: Mapping[str, Model]
    weights: Mapping[str, Weights] = field(default_factory=dict)
    rival_models: Mapping[str, Model] = field(default_factory=dict)
    rivals: Rivals | None = None
    deterministic: bool = False

    def blank_memories(self, worlds: int) -> dict[str, SlotMemory]:
        memories = {}
        for name, model in self.models.items():
            batch = (worlds, model.group.capacity)
            rival = self.rival_models.get(name, RandomModel(model.group)).blank_memory(batch).actor
            width = teammates.seen_width(model.group) if self._shows_teammates else 0
            memories[name] = SlotMemory(model.blank_memory(batch), rival, jnp.zeros((*batch, width), jnp.float32))
        return memories

    def decide(
        self, views: dict[str, View], memories: dict[str, SlotMemory], keys: dict[str, Any], matchup: Matchup | None
    ) -> tuple[dict[str, Decision], dict[str, SlotMemory]]:
        asked = {name: Question(view.obs, view.presence.acting, view.presence.team) for name, view in views.items()}
        obs, memories = self._with_teammates(asked, memories)
        decisions = {}
        for name, model in self.models.items():
            view, memory = views[name].replace(obs=obs[name]), memories[name]
            acting, rival = view.presence.acting, self.rival_models.get(name)
            frozen = acting & matchup.is_rival(view.presence.team) if matchup and rival else jnp.zeros_like(acting)
            decision, policy = decide(
                model, self.weights.get(name), view, acting & ~frozen, memory.policy, self._draws(model, keys[name])
            )
            memory = memory.replace(policy=policy)
            if matchup and rival and self.rivals:
                action, remembered = rivals_act(
                    rival,
                    self.rivals.pool.get(name),
                    len(self.rivals.chances) - 1,
                    jnp.where(frozen, matchup.opponent[:, None], -1),
                    view,
                    self._draws(rival, keys[name]),
                    (decision.choice.action, memory.rival),
                )
                decision = decision.replace(choice=decision.choice.replace(action=action))
                memory = memory.replace(rival=remembered)
            decisions[name], memories[name] = decision, memory
        return decisions, memories

    def values(self, asked: dict[str, Question], memories: dict[str, SlotMemory]) -> dict[str, jax.Array]:
        """`[world, slot, 2]`, and 0 where none is wanted. The memories of the dead must have been wiped."""

        def compute() -> dict[str, jax.Array]:
            obs, _ = self._with_teammates(asked, memories)
            return {
                name: bootstrap(model, self.weights.get(name), obs[name], asked[name].wanted, memories[name].policy)
                for name, model in self.models.items()
            }

        if not self._shows_teammates:
            return compute()
        none = {name: jnp.zeros((*own.wanted.shape, 2), jnp.float32) for name, own in asked.items()}
        return jax.lax.cond(jnp.stack([own.wanted.any() for own in asked.values()]).any(), compute, lambda: none)

    def trained(self, name: str, presence: Any, matchups: Matchup | None) -> Any:
        """Which of a group's decisions are to be learnt from."""
        learns = matchups.learns(presence.team, self.rivals) if matchups and self.rivals else True
        return presence.acting & learns & (name in self.weights)

    @property
    def _shows_teammates(self) -> bool:
        return any(model.teammates for model in self.models.values())

    def _draws(self, model: Model, keys: jax.Array) -> jax.Array | None:
        return None if self.deterministic and not isinstance(model, RandomModel) else keys

    def _with_teammates(
        self, asked: dict[str, Question], memories: dict[str, SlotMemory]
    ) -> tuple[dict[str, Obs], dict[str, SlotMemory]]:
        obs, memories = {name: dict(own.obs) for name, own in asked.items()}, dict(memories)
        if not self._shows_teammates:
            return obs, memories
        for name, own in asked.items():
            fresh = teammates.as_seen(self.models[name].group, own.obs, own.wanted.shape)
            memories[name] = memories[name].replace(seen=where_slots(own.wanted, fresh, memories[name].seen))
        for name, model in self.models.items():
            for other, (rows, _) in model.teammates.items():
                gather = partial(teammates.mates_of, rows=rows, num_teams=self.spec.num_teams, own=other == name)
                mates = jax.vmap(gather)(asked[name].team, asked[other].team, memories[other].seen)
                obs[name][teammates.part_name(other)] = mates
        return obs, memories


def random_players(spec: WorldSpec) -> Players:
    return Players(spec, {name: RandomModel(group) for name, group in spec.groups.items()})
