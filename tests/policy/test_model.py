import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from gymnasium import spaces

from jaxrl.config.schema import NetworkConfig
from jaxrl.policy.memory import Cell
from jaxrl.policy.model import Model
from jaxrl.rollout.trajectory import Decision
from jaxrl.slots.spec import GroupSpec

OBS = spaces.Dict(
    {"pos": spaces.Box(-1, 1, (2, 2)), "bag": spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)])}
)
GROUP = GroupSpec("agent", 1, OBS, spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]), world_state_size=3)


def noisy(tree, seed):
    rng = np.random.default_rng(seed)

    def like(a):
        return (
            rng.integers(1, 3, a.shape, a.dtype)
            if a.dtype == np.int32
            else rng.uniform(0.1, 1, a.shape).astype(a.dtype)
        )

    return jax.tree.map(like, tree)


@pytest.mark.parametrize(("memory", "layers"), [("lstm", 2), ("gru", 0), ("none", 0)])
def test_rows_equal_single_steps(memory, layers):
    model = Model(GROUP, NetworkConfig(hidden=4, layers=layers, memory=memory, critic="world_state"))
    weights = jax.jit(model.init)(jax.random.key(0))
    weights = weights.replace(params=weights.params | {"critic": noisy(weights.params["critic"], 0)})
    rows, apply = noisy(Decision.zeros(model, (5, 2)), 1), jax.jit(model.apply)
    reload = np.array([[1, 1], [0, 0], [1, 0], [0, 0], [0, 1]], bool)
    replayed = apply(weights, rows.obs, rows.mask, rows.memory, reload)[:2]
    state = model.blank_memory((2,))
    for step in range(5):
        now, expected = jax.tree.map(lambda a, step=step: a[step], (rows, replayed))
        state = jax.tree.map(
            lambda stored, own, at=reload[step]: jnp.where(at[:, None], stored, own), now.memory, state
        )
        *outputs, state = apply(weights, now.obs, now.mask, state)
        chex.assert_trees_all_close(tuple(outputs), expected, atol=1e-5)


def test_the_critics_inputs_and_memory_never_reach_the_actor():
    model = Model(GROUP, NetworkConfig(hidden=4, critic="world_state"))
    weights, now = noisy(model.weight_types(), 0), noisy(Decision.zeros(model, (3,)), 1)
    distribution, value, memory = model.apply(weights, now.obs, now.mask, now.memory)
    other_state = now.obs | {"world_state": now.obs["world_state"] + 1}
    for obs, given in [(other_state, now.memory), (now.obs, now.memory.replace(critic=-now.memory.critic))]:
        same, other_value, same_memory = model.apply(weights, obs, now.mask, given)
        chex.assert_trees_all_equal((same, same_memory.actor), (distribution, memory.actor))
        assert (other_value != value).all()
    actors_own = {name: now.obs[name] for name in GROUP.actor_inputs}
    chex.assert_trees_all_equal(
        model.apply_actor(weights, actors_own, now.mask, now.memory.actor), (distribution, memory.actor)
    )


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_gradient_through_rows_equals_that_of_single_steps(kind):
    graph, params = nnx.split(Cell(kind, 3, 4, nnx.Rngs(0)))
    size = nnx.merge(graph, params).size
    inputs, stored, weight = (np.random.default_rng(n).normal(size=(5, 2, n)).astype(np.float32) for n in (3, size, 4))
    reload = np.array([[1, 1], [0, 0], [1, 0], [0, 0], [0, 1]], bool)

    def by_rows(params, inputs):
        return (nnx.merge(graph, params)(inputs, stored, reload)[1] * weight).sum()

    def by_steps(params, inputs):
        state, total = stored[0], 0
        for step in range(5):
            state, output = nnx.merge(graph, params)(
                inputs[step], jnp.where(reload[step, :, None], stored[step], state), None
            )
            total += (output * weight[step]).sum()
        return total

    chex.assert_trees_all_close(*(jax.jit(jax.grad(f, (0, 1)))(params, inputs) for f in (by_rows, by_steps)), atol=1e-5)
