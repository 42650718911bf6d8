"""One group's update: epochs of minibatches over its packed rows, and its running statistics."""

from collections.abc import Callable, Mapping
from typing import Self

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct

from jaxrl.arrays.loops import at_most, wide_while
from jaxrl.arrays.moments import Moments
from jaxrl.arrays.packed import merge_axes, take
from jaxrl.policy.model import Params, Weights, value_scale, with_value_moments
from jaxrl.ppo.hyper import Hyper
from jaxrl.ppo.learner import GroupSetup, Learner, SignalState
from jaxrl.ppo.loss import Batch, LossSums, ppo_loss
from jaxrl.ppo.optimizer import apply_gradients
from jaxrl.ppo.packing import PackedRows, minibatch, minibatch_count, shuffle
from jaxrl.ppo.returns import Returns
from jaxrl.ppo.statistics import next_obs_moments, next_value_moments, standardize, without_outliers
from jaxrl.rollout.trajectory import GroupTrajectory, OpenDecisions, prepend, take_decisions
from jaxrl.runtime import collectives
from jaxrl.signals.protocol import Context, SignalOutputs, States, trained_part, with_trained_part

KL_MARGIN = 1.5
_MAX_IMPORTANCE = 2.0


class StepSums(struct.PyTreeNode):
    """Sums over an update's gradient steps."""

    loss: LossSums
    grad_norm: jax.Array
    taken: jax.Array
    skipped: jax.Array  # not finite


_Loop = tuple[jax.Array, Learner, StepSums]


def update(
    setup: GroupSetup,
    learner: Learner,
    group: GroupTrajectory,
    carried: OpenDecisions,
    returns: Returns,
    signals: SignalOutputs,
    rows: PackedRows,
    hyper: Hyper,
    key: jax.Array,
) -> tuple[Learner, StepSums]:
    """PPO on one rollout, with the advantage

        standardize(world's advantage + std of the world's returns · Σ_signals advantage)

    With no ready decision, the weights and the optimiser stay exactly as they are.

    Args:
        group: `[time, world, slot, ...]`.
        carried: `[world, slot, ...]`.
        returns, signals: `[1 + time, world, slot, ...]`.
        rows: `[row, step]`, from `pack`.
        key: For shuffling the rows.
    """
    chex.assert_shape(returns.ready, (1 + len(group.trained), *carried.held.shape))
    chex.assert_tree_shape_prefix((returns, signals.advantages), returns.ready.shape)
    model, weights = setup.model, learner.weights
    returns, max_std = without_outliers(returns, weights.value_moments, group.outcome.reward)
    min_std: jax.typing.ArrayLike = 0
    if model.config.normalize_values:
        weights = with_value_moments(weights, next_value_moments(weights.value_moments, returns, max_std))
        min_std = hyper.advantage_floor * value_scale(weights.value_moments).max()
    bonus = value_scale(weights.value_moments).max() * sum(part.advantage for part in signals.advantages.values())
    advantage = standardize(returns.advantage + bonus, returns.ready, min_std).ravel()
    target = merge_axes(returns.target, 3)
    signal_targets = {name: part.target.ravel() for name, part in signals.advantages.items()}

    log_probs = None
    if setup.ppo.overlap:
        log_probs, ratios = _proximal(setup, weights, group, carried, rows)
        advantage *= ratios

    def gather(part: PackedRows) -> Batch:
        index, valid = part.index, part.valid
        decision = take_decisions(carried.decision, group, index, part.source)
        if log_probs is not None:
            decision = decision.replace(choice=decision.choice.replace(log_prob=log_probs[index]))
        transitions = signals.experience.take(index.ravel(), valid.ravel()) if setup.with_loss else None
        masked = jnp.where(valid, advantage[index], 0)
        return Batch(decision, masked, target[index], valid, part.reload, transitions, take(signal_targets, index))

    max_steps = setup.ppo.epochs * -(-group.trained.size * collectives.device_count() // setup.ppo.minibatch_size)
    with jax.named_scope("gradient_steps"), at_most(max_steps):
        learner, sums = _run_epochs(setup, learner.replace(weights=weights), rows, gather, hyper, signals.contexts, key)
    # These moments are updated last, since the replay has to see observations scaled as they were when acting.
    weights = learner.weights.replace(obs_moments=next_obs_moments(model, weights.obs_moments, group))
    return learner.replace(weights=weights), sums


def _proximal(
    setup: GroupSetup, weights: Weights, group: GroupTrajectory, carried: OpenDecisions, rows: PackedRows
) -> tuple[jax.Array, jax.Array]:
    """For a rollout that older weights played: each decision's log-probability now, and its importance weight.

    The clip is then around the present policy, as in decoupled PPO (Hilton et al., 2022). Around the older one, the
    previous update would already have used up most of its range.
    """
    stored = prepend(carried.decision.choice.log_prob, group.decision.choice.log_prob).ravel()
    size = _rows_in_step(setup, rows)
    count, order = minibatch_count(rows, size), shuffle(rows, jax.random.key(0))

    def replay(number: jax.Array, log_probs: jax.Array) -> jax.Array:
        part = minibatch(rows, order, number, count, size)
        decision = take_decisions(carried.decision, group, part.index, part.source)
        distribution, _, _ = setup.model.apply(weights, decision.obs, decision.mask, decision.memory, part.reload)
        places = jnp.where(part.valid, part.index, len(stored))
        return log_probs.at[places].set(distribution.log_prob(decision.choice.action), mode="drop")

    log_probs = jax.lax.fori_loop(0, count, replay, stored)
    return log_probs, jnp.minimum(jnp.exp(log_probs - stored), _MAX_IMPORTANCE)


def _rows_in_step(setup: GroupSetup, rows: PackedRows) -> int:
    count, length = rows.index.shape
    return min(max(setup.ppo.minibatch_size // (length * collectives.device_count()), 1), count)


def _run_epochs(
    setup: GroupSetup,
    learner: Learner,
    rows: PackedRows,
    gather: Callable[[PackedRows], Batch],
    hyper: Hyper,
    contexts: Mapping[str, Context],
    key: jax.Array,
) -> tuple[Learner, StepSums]:
    """One loop with a traced bound, so that it compiles once and runs only over the filled rows."""
    epochs, size = setup.ppo.epochs, _rows_in_step(setup, rows)
    minibatches = minibatch_count(rows, size)
    orders = jax.vmap(shuffle, (None, 0))(rows, jax.random.split(collectives.device_key(key), epochs))

    fixed = learner.weights  # an accelerator would spend kernels on moments that were carried through the loop

    def with_moments(learner: Learner) -> Learner:
        return learner.replace(weights=fixed.replace(params=learner.weights.params))

    def step(state: _Loop) -> _Loop:
        number, learner, totals = state
        batch = gather(minibatch(rows, orders[number // minibatches], number % minibatches, minibatches, size))
        rekeyed = {name: old._replace(key=jax.random.fold_in(old.key, number)) for name, old in contexts.items()}
        learner, sums, drifted = gradient_step(setup, with_moments(learner), batch, hyper, rekeyed)
        return jnp.where(drifted, epochs * minibatches, number + 1), learner, jax.tree.map(jnp.add, totals, sums)

    zero = jnp.zeros((), jnp.float32)
    totals = StepSums(
        LossSums(zero, zero, zero, zero, zero, zero, dict.fromkeys(setup.with_loss, zero)), zero, zero, zero
    )
    _, learner, totals = wide_while(
        lambda state: state[0] < epochs * minibatches, step, (jnp.int32(0), learner, totals)
    )
    return with_moments(learner), totals


def gradient_step(
    setup: GroupSetup, learner: Learner, batch: Batch, hyper: Hyper, contexts: Mapping[str, Context]
) -> tuple[Learner, StepSums, jax.Array]:
    """One step of the policy and the signals on a `[step, row]` minibatch.

    The last result says whether the policy has drifted past the target KL, in which case no step is taken.
    """
    weights, states = learner.weights, learner.signal_states

    def loss_of(params: Params, signal_params: dict[str, list[jax.Array]]) -> tuple[jax.Array, tuple[LossSums, States]]:
        trained = {name: with_trained_part(states[name], arrays) for name, arrays in signal_params.items()}
        return ppo_loss(setup, weights.replace(params=params), trained, batch, hyper, contexts)

    signal_params = {name: trained_part(states[name]) for name in setup.with_loss}
    loss_and_grads = jax.value_and_grad(loss_of, (0, 1), has_aux=True)
    (loss, (sums, next_states)), grads = loss_and_grads(weights.params, signal_params)
    (loss, (grads, signal_grads)), sums = collectives.weighted_mean((loss, grads), sums.count, sums)
    drifted = sums.approx_kl > KL_MARGIN * hyper.target_kl * jnp.maximum(sums.count, 1)
    wanted = (sums.count > 0) & ~drifted
    roles = setup.model.roles if setup.ppo.optimizer == "muon" else None
    finite, signals = jnp.isfinite(loss), dict(learner.signals)
    for arrays in filter(None, signal_grads.values()):  # the policy and all signals take the step, or none does
        finite &= jnp.isfinite(optax.tree.norm(arrays))
    params, optimizer, norm = apply_gradients(weights.params, learner.optimizer, grads, hyper, wanted & finite, roles)
    finite &= jnp.isfinite(norm)
    params = setup.model.clip_log_std(params)
    for name, arrays in signal_params.items():
        rate, adam = setup.signals[name].learning_rate, signals[name].optimizer
        if arrays:
            settings = hyper if rate is None else hyper.replace(learning_rate=rate)
            arrays, adam, _ = apply_gradients(arrays, adam, signal_grads[name], settings, wanted & finite)
        signals[name] = SignalState(with_trained_part(next_states[name], arrays), adam)
    report = StepSums(
        loss=jax.tree.map(lambda total: jnp.where(finite, total, 0), sums),
        grad_norm=jnp.where(wanted & finite, norm, 0),
        taken=(wanted & finite).astype(jnp.float32),
        skipped=(wanted & ~finite).astype(jnp.float32),
    )
    return Learner(weights.replace(params=params), optimizer, signals), report, drifted


class LearnReport(struct.PyTreeNode):
    """The moments are of the own and team heads summed, over the decisions that were trained."""

    steps: StepSums
    bonuses: dict[str, jax.Array]  # the sum of each signal's rewards
    value: Moments
    target: Moments
    advantage: Moments
    reward_correlation: jax.Array

    @classmethod
    def of(cls, steps: StepSums, signals: SignalOutputs, returns: Returns, reward_correlation: jax.Array) -> Self:
        bonuses = signals.rewards | {name: part.reward for name, part in signals.advantages.items()}
        summed = jnp.stack([returns.value.sum(-1), returns.target.sum(-1), returns.advantage], axis=-1)
        pooled = Moments.of(summed, returns.ready).pooled()  # together, so that the devices exchange them once
        value, target, advantage = (Moments(pooled.count, pooled.mean[i], pooled.variance[i]) for i in range(3))
        bonus_totals = collectives.total(jax.tree.map(jnp.sum, bonuses))
        return cls(steps, bonus_totals, value, target, advantage, reward_correlation)
