import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from gymnasium import spaces
from jax.scipy.stats import norm

from jaxrl.policy.distribution import Distribution
from jaxrl.slots.actions import ActionLayout


def categorical(logits, mask):
    return Distribution.of(logits, jnp.zeros(0), mask, ActionLayout(spaces.Discrete(logits.shape[-1])))


def draw(distribution, count):
    return jax.jit(jax.vmap(distribution.sample))(jax.random.split(jax.random.key(0), count))


def test_no_logit_outweighs_the_mask():
    mask = jnp.zeros(210, bool).at[jnp.array([3, 77, 209])].set(True)
    distribution = categorical(jnp.where(mask, -1000.0, 1000.0), mask)
    assert set(np.unique(draw(distribution, 100_000).discrete)) == {3, 77, 209}
    assert distribution.mode().discrete[0] == 3


@pytest.mark.parametrize("allowed", [1, 2])
def test_entropy_and_gradients_ignore_forbidden_actions(allowed):
    mask = jnp.arange(5) < allowed

    def objective(logits):
        distribution = categorical(logits, mask)
        return distribution.entropy() + distribution.log_prob(distribution.mode())

    assert categorical(jnp.zeros(5), mask).entropy() == pytest.approx(math.log(allowed), abs=1e-6)
    gradient = jax.grad(objective)(jnp.zeros(5))
    assert jnp.isfinite(gradient).all() and (gradient[allowed:] == 0).all()


def test_the_noise_is_uniform_and_independent_across_elements():
    standard = Distribution.of(jnp.zeros(64), jnp.zeros(64), jnp.zeros(0, bool), ActionLayout(spaces.Box(-1, 1, (64,))))
    normal = np.asarray(draw(standard, 50_000).continuous)
    for values in (normal, normal**2):
        assert np.abs(np.corrcoef(values.T) - np.eye(64)).max() < 5 / 50_000**0.5
    assert scipy.stats.kstest(normal.ravel()[:1_000_000], "norm").pvalue > 0.001


def test_mixed_actions_are_drawn_with_the_probabilities_that_they_are_given():
    layout = ActionLayout(spaces.Tuple([spaces.MultiDiscrete([3, 2]), spaces.Box(-1, 1, (1,))]))
    outputs = jnp.concatenate([jnp.log(jnp.array([0.2, 0.3, 0.5, 0.9, 0.1])), jnp.array([0.4])])
    distribution = Distribution.of(outputs, jnp.log(jnp.array([0.5])), jnp.ones(5, bool), layout)
    actions = draw(distribution, 40_000)
    np.testing.assert_allclose(np.bincount(actions.discrete[:, 0]) / 40_000, [0.2, 0.3, 0.5], atol=0.01)
    np.testing.assert_allclose(np.bincount(actions.discrete[:, 1]) / 40_000, [0.9, 0.1], atol=0.01)
    np.testing.assert_allclose([actions.continuous.mean(), actions.continuous.std()], [0.4, 0.5], atol=0.01)
    log_probs = distribution.log_prob(actions)
    expected = outputs[actions.discrete[:, 0]] + outputs[3 + actions.discrete[:, 1]]
    np.testing.assert_allclose(log_probs, expected + norm.logpdf(actions.continuous[:, 0], 0.4, 0.5), atol=1e-5)
    assert -log_probs.mean() == pytest.approx(float(distribution.entropy()), abs=0.02)


def test_one_wide_branch_does_not_pad_the_many_narrow_ones():
    layout = ActionLayout(spaces.MultiDiscrete([2, 2000, *[2] * 100, 3]))
    rng = np.random.default_rng(0)
    logits, mask = rng.normal(size=(5, layout.mask_width)), rng.random((5, layout.mask_width)) < 0.7
    mask = layout.unblock(mask, layout.blocked_branches(mask, np))
    distribution = Distribution.of(jnp.asarray(logits), jnp.zeros(0), mask, layout)
    assert sum(block[0].size for block in distribution.log_probs) <= 2 * layout.mask_width

    branches = np.split(np.where(mask, logits, -np.inf), np.cumsum(layout.branches)[:-1], axis=-1)
    branches = [scipy.special.log_softmax(branch, -1) for branch in branches]
    action = distribution.sample_rows(jax.random.key(0), 0, 5)
    expected = sum(branch[np.arange(5), picks] for branch, picks in zip(branches, action.discrete.T, strict=True))
    np.testing.assert_allclose(distribution.log_prob(action), expected, rtol=1e-5)
    entropy = sum(scipy.stats.entropy(np.exp(branch), axis=-1) for branch in branches)
    np.testing.assert_allclose(distribution.entropy(), entropy, rtol=1e-5)
    np.testing.assert_array_equal(distribution.mode().discrete.T, [branch.argmax(-1) for branch in branches])
    rest = jax.tree.map(lambda array: array[2:], distribution)
    np.testing.assert_array_equal(rest.sample_rows(jax.random.key(0), 2, 5).discrete, action.discrete[2:])
