"""One group's update: epochs of minibatches over its packed rows, and its running statistics."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl.config.schema import PPOConfig
from jaxrl.policy.model import Model, Weights, with_value_moments
from jaxrl.ppo.hyper import Hyper
from jaxrl.ppo.loss import Batch, LossSums, ppo_loss
from jaxrl.ppo.open_decisions import take_decisions
from jaxrl.ppo.optimizer import OptimizerState, descend
from jaxrl.ppo.packing import Rows, minibatch, minibatch_count, pack, shuffle
from jaxrl.ppo.returns import Returns
from jaxrl.rollout.trajectory import Decision, GroupTrajectory
from jaxrl.slots import across
from jaxrl.slots.moments import Moments
from jaxrl.slots.packed import chunk_size, fold_flagged, merge_axes, take

KL_MARGIN = 1.5
_MOST_FLOATS = 1 << 25  # of observations at once: images are four times larger as floats than in the buffer


class Learner(struct.PyTreeNode):
    weights: Weights
    optimizer: OptimizerState


class StepSums(struct.PyTreeNode):
    """Sums over an update's gradient steps."""

    loss: LossSums
    grad_norm: jax.Array
    taken: jax.Array
    skipped: jax.Array  # not finite


def update(
    model: Model,
    config: PPOConfig,
    learner: Learner,
    group: GroupTrajectory,
    carried: Decision,
    returns: Returns,
    hyper: Hyper,
    key: jax.Array,
) -> tuple[Learner, StepSums]:
    """With no ready decision, the weights and the optimiser stay exactly as they are."""
    weights = learner.weights
    if model.config.normalize_values:
        targets = Moments.of(returns.target, returns.ready).pooled()
        weights = with_value_moments(weights, weights.value_moments.merge(targets))
    rows = pack(returns.ready, returns.decided, returns.ended, row_length(model, config))
    advantage, target = standardize(returns.advantage, returns.ready).ravel(), merge_axes(returns.target, 3)

    def gather(part: Rows) -> Batch:
        decision = take_decisions(carried, group.decision, part.index)
        return Batch(
            decision, jnp.where(part.valid, advantage[part.index], 0), target[part.index], part.valid, part.reload
        )

    learner, sums = _run_epochs(model, config, Learner(weights, learner.optimizer), rows, gather, hyper, key)
    # Only now: the replay has to see observations scaled as they were when acting.
    weights = learner.weights.replace(obs_moments=_observe(model, learner.weights.obs_moments, group))
    return learner.replace(weights=weights), sums


def row_length(model: Model, config: PPOConfig) -> int:
    """Without memory there is no reason to keep neighbouring decisions together."""
    return config.sequence_length if model.is_recurrent else 1


def standardize(advantage: jax.Array, ready: jax.Array) -> jax.Array:
    """Over the whole rollout, so that a minibatch of one or two decisions is no special case."""
    moments = Moments.of(advantage, ready).pooled()
    spread = jnp.sqrt(moments.variance)
    # An overflowed spread would turn every advantage into a quiet 0; a NaN gets the steps skipped and counted.
    return (advantage - moments.mean) / jnp.where(jnp.isfinite(spread), spread + 1e-8, jnp.nan)


def _run_epochs(
    model: Model,
    config: PPOConfig,
    learner: Learner,
    rows: Rows,
    gather: Callable[[Rows], Batch],
    hyper: Hyper,
    key: jax.Array,
) -> tuple[Learner, StepSums]:
    """One loop with a traced bound, so that it compiles once and runs only over the filled rows."""
    count, length = rows.index.shape
    size = min(max(config.minibatch_size // (length * across.device_count()), 1), count)
    minibatches = minibatch_count(rows, size)
    orders = jax.vmap(shuffle, (None, 0))(rows, jax.random.split(across.own_key(key), config.epochs))

    def step(state: Any) -> Any:
        number, learner, totals = state
        batch = gather(minibatch(rows, orders[number // minibatches], number % minibatches, minibatches, size))
        learner, sums, drifted = gradient_step(model, config, learner, batch, hyper)
        return (
            jnp.where(drifted, config.epochs * minibatches, number + 1),
            learner,
            jax.tree.map(jnp.add, totals, sums),
        )

    zero = jnp.zeros((), jnp.float32)
    start = (jnp.zeros((), jnp.int32), learner, StepSums(LossSums(*[zero] * 6), zero, zero, zero))
    _, learner, totals = jax.lax.while_loop(lambda state: state[0] < config.epochs * minibatches, step, start)
    return learner, totals


def gradient_step(
    model: Model, config: PPOConfig, learner: Learner, batch: Batch, hyper: Hyper
) -> tuple[Learner, StepSums, jax.Array]:
    """Also says whether the policy has drifted past the target KL, in which case no step is taken."""
    weights = learner.weights
    (loss, sums), grads = jax.value_and_grad(ppo_loss, has_aux=True)(weights.params, model, weights, batch, hyper)
    (loss, grads), sums = across.weighted_mean((loss, grads), sums.count, sums)
    drifted = sums.approx_kl > KL_MARGIN * hyper.target_kl * jnp.maximum(sums.count, 1)
    wanted = (sums.count > 0) & ~drifted
    params, optimizer, norm = descend(
        config.optimizer, weights.params, learner.optimizer, grads, hyper, wanted & jnp.isfinite(loss)
    )
    finite = jnp.isfinite(loss) & jnp.isfinite(norm)
    report = StepSums(
        loss=jax.tree.map(lambda total: jnp.where(finite, total, 0), sums),
        grad_norm=jnp.where(wanted & finite, norm, 0),
        taken=(wanted & finite).astype(jnp.float32),
        skipped=(wanted & ~finite).astype(jnp.float32),
    )
    return Learner(weights.replace(params=params), optimizer), report, drifted


def _observe(model: Model, moments: dict[str, Moments], group: GroupTrajectory) -> dict[str, Moments]:
    """Merge in the observations of this rollout's trained decisions."""
    flags = group.trained.ravel()
    obs = merge_axes({name: group.decision.obs[name] for name in moments}, 3)

    def merge(moments: dict[str, Moments], index: jax.Array) -> dict[str, Moments]:
        seen = {name: model.inputs[name].observe(take(obs[name], index), index < flags.size) for name in moments}
        return {name: moments[name].merge(seen[name]) for name in moments}

    fits = _MOST_FLOATS // max(sum(part.size // flags.size for part in obs.values()), 1) + 1
    unweighted = {name: own.replace(count=jnp.zeros_like(own.count)) for name, own in moments.items()}
    new = fold_flagged(merge, unweighted, flags, min(chunk_size(flags.size, smallest_on_cpu=1024), fits))
    return {name: moments[name].merge(new[name].pooled()) for name in moments}
