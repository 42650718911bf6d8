"""How a group learns, and all that it has learnt."""

from dataclasses import dataclass, field
from typing import Self

import chex
import jax
from flax import struct

from jaxrl.config.schema import PPOConfig
from jaxrl.policy.model import Model, Weights
from jaxrl.ppo.optimizer import OptimizerState, init_optimizer
from jaxrl.signals.calls import Signals, States, has_loss, init_state, trained_part
from jaxrl.signals.cloning import Cloning
from jaxrl.signals.intrinsic import Intrinsic


@dataclass(frozen=True)
class GroupSetup:
    """All that is fixed about how a group learns."""

    model: Model
    ppo: PPOConfig
    signals: Signals = field(default_factory=dict)
    world_reward: bool = True

    @property
    def row_length(self) -> int:
        """Without memory there is no reason to keep neighbouring decisions together."""
        return self.ppo.sequence_length if self.model.is_recurrent else 1

    @property
    def with_loss(self) -> Signals:
        return {name: signal for name, signal in self.signals.items() if has_loss(signal)}

    @property
    def cloning(self) -> dict[str, Cloning]:
        return {name: signal for name, signal in self.signals.items() if isinstance(signal, Cloning)}

    @property
    def intrinsic(self) -> dict[str, Intrinsic]:
        return {name: signal for name, signal in self.signals.items() if isinstance(signal, Intrinsic)}


class SignalState(struct.PyTreeNode):
    users_state: chex.ArrayTree
    optimizer: OptimizerState  # for its trained part


class Learner(struct.PyTreeNode):
    weights: Weights
    optimizer: OptimizerState
    signals: dict[str, SignalState] = struct.field(default_factory=dict)

    @classmethod
    def new(cls, setup: GroupSetup, key: jax.Array) -> Self:
        weights = setup.model.init(key)
        states = {name: init_state(signal, key, setup.model.group) for name, signal in setup.signals.items()}
        optimized = {name: SignalState(state, init_optimizer(trained_part(state))) for name, state in states.items()}
        return cls(weights, init_optimizer(weights.params), optimized)

    @property
    def signal_states(self) -> States:
        return {name: signal.users_state for name, signal in self.signals.items()}

    def with_signal_states(self, states: States) -> Self:
        return self.replace(signals={name: self.signals[name].replace(users_state=states[name]) for name in states})
