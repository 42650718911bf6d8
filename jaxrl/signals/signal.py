"""`jaxrl.Signal`, and what one is given."""

from collections.abc import Collection
from typing import Any

import jax
from flax import struct
from gymnasium import spaces


class Transitions(struct.PyTreeNode):
    """Decisions whose outcome is known, in no particular order. Arrays lead with `[decision]`.

    Attributes:
        obs: What was decided on: nested like the observation space, and not normalised.
        action: As the environment took it.
        action_mask: That of `obs`, with all branches end to end.
        next_obs: At the same life's next decision, however much later. If the life was `truncated` first, it is its
            final observation. If it `terminated` first, there is none, and this repeats `obs`.
        terminated: The agent died before it could decide again.
        truncated: Its life was cut short before it could decide again.
        valid: False for the padding that fills up a batch.
    """

    obs: Any
    action: Any
    action_mask: jax.Array
    next_obs: Any
    terminated: jax.Array
    truncated: jax.Array
    valid: jax.Array


class PolicyOutputs(struct.PyTreeNode):
    """What the policy now makes of each of the `Transitions`. Gradients flow through these into its weights.

    Attributes:
        probabilities, mean, std, value: As from `Policy.inspect`, with a leading `[decision]`.
        log_prob: Of the action that was taken.
        entropy: Of the action's distribution.
        features: What the actor's head reads: the encoder's output plus the memory's.
    """

    probabilities: list[jax.Array]
    mean: jax.Array
    std: jax.Array
    value: jax.Array
    log_prob: jax.Array
    entropy: jax.Array
    features: jax.Array


class Signal:
    """An extra reward, an extra loss, or both. Subclass it, and pass it to `train` as `signals=[MyBonus()]`.

    The methods are compiled, so all that changes belongs in the state. Each group has its own, and checkpoints hold it.

    Attributes:
        name: In metrics and checkpoints. By default it is the class's.
        groups: The groups that get this signal. By default all that learn do.
        learning_rate: For the state's `"params"`. By default it is the policy's.
    """

    name: str | None = None
    groups: Collection[str] | None = None
    learning_rate: float | None = None

    def init(self, key: jax.Array, observation_space: spaces.Space, action_space: spaces.Space) -> Any:
        """The first state: arrays, nested in any way. If it is a dict, `loss` trains its entry `"params"`."""
        return {}

    def update(self, state: Any, batch: Transitions) -> Any:
        """The state after it has taken in the `valid` ones. It sees all of a rollout before `reward` sees any."""
        return state

    def reward(self, state: Any, batch: Transitions) -> jax.Array:
        """`[decision]`: it is added to each one's own reward for learning, and to no reported return."""
        raise NotImplementedError

    def loss(self, state: Any, batch: Transitions, policy: PolicyOutputs) -> jax.Array:
        """`[decision]`: its mean over the `valid` ones is added to PPO's loss in each gradient step."""
        raise NotImplementedError
