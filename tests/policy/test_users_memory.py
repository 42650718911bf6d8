import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxrl
from jaxrl.config.load import load_config
from tests.support.runs import PER_UPDATE, TINY, examples, stored_arrays


class Sum(nnx.Module):
    def __init__(self, inputs, width, rngs):
        self.size = inputs

    def step(self, state, inputs):
        return state + inputs, (state + inputs)[:, :5]


class Parallel(Sum):
    def unroll(self, stored, inputs, reload):
        def combine(earlier, later):
            return earlier[0] | later[0], later[1] + jnp.where(later[0], 0, earlier[1])

        fresh = reload[..., None]
        states = jax.lax.associative_scan(combine, (fresh, inputs + jnp.where(fresh, stored, 0)))[1]
        return states[-1], states[..., :5]


class Careless(Sum):
    def unroll(self, stored, inputs, reload):
        states = stored[0] + inputs.cumsum(0)
        return states[-1], states[..., :5]


class Sociable(Sum):
    def step(self, state, inputs):
        return state + inputs.mean(0), inputs


class Stateless(Sum):
    def step(self, state, inputs):
        return inputs


class Sizeless(Sum):
    def __init__(self, inputs, width, rngs):
        pass


class LikeAnEncoder(Sum):
    def __init__(self, shape, rngs):
        pass


class Noisy(Sum):
    def __init__(self, inputs, width, rngs):
        self.size, self.norm = inputs, nnx.BatchNorm(inputs, rngs=rngs)


@pytest.mark.long
def test_the_manuals_memory_trains_resumes_and_opens_only_when_trusted():
    Path("leaky.py").write_text(examples("docs/extending.md")[3])
    keys = {"network": {"memory": "leaky.py:Leaky"}}
    whole = jaxrl.train(TINY, total_steps=4 * PER_UPDATE, **keys)
    jaxrl.train(TINY, total_steps=2 * PER_UPDATE, run_dir="run", **keys)
    jaxrl.train(run_dir="run", resume=True, total_steps=4 * PER_UPDATE)
    chex.assert_trees_all_equal(stored_arrays("run"), stored_arrays(whole.dir))
    assert "policy/agent/params/tower/cell/module/layer/kernel" in stored_arrays("run")

    with pytest.raises(jaxrl.ConfigError, match=r"leaky\.py:Leaky.*trust"):
        jaxrl.export("run", "out/policy.safetensors")
    for kind in ("stablehlo", "safetensors"):
        jaxrl.export("run", f"out/policy.{kind}", trust_code=True)
    with pytest.raises(jaxrl.ConfigError, match="memory of your own"):
        jaxrl.export("run", "out/policy.onnx", format="unity", trust_code=True)
    shutil.move("leaky.py", "out")
    with pytest.raises(jaxrl.ConfigError, match="trust"):
        jaxrl.load_policy("out/policy.safetensors")
    policy = jaxrl.load_policy("out/policy.safetensors", trust_code=True)
    policy.act({0: [0.5, 0.5]})
    assert policy.get_memories()[0].shape == (12,) and policy.get_memories()[0].any()


@pytest.mark.parametrize("memory", [Sum, pytest.param(Parallel, marks=pytest.mark.long)])
def test_the_update_replays_what_a_memory_did_when_acting(memory):
    keys = {"network": {"memory": f"{__name__}:{memory.__name__}"}, "ppo": {"learning_rate": 0, "clip": 1e-5}}
    run = jaxrl.train(TINY, total_steps=2 * PER_UPDATE, **keys)
    assert [line["clip_fraction"] for line in run.metrics] == [0, 0]


@pytest.mark.parametrize(
    ("memory", "named"),
    [
        (Careless, "unroll.*does not give what its step does"),
        (Sociable, "affect another"),
        (Stateless, r"must return a state of \[3, 12\]"),
        (Sizeless, "needs `size`"),
        (LikeAnEncoder, r"\(inputs, width, rngs\)"),
        (Noisy, "only state is its parameters"),
    ],
)
def test_mistakes_are_named(memory, named):
    with pytest.raises(jaxrl.ConfigError, match=f"network.memory.*{named}"):
        jaxrl.train(TINY, network={"memory": f"{__name__}:{memory.__name__}"})


def test_a_file_needs_its_modules_name():
    with pytest.raises(jaxrl.ConfigError, match=r"FILE\.py:Module"):
        load_config({"network": {"memory": "leaky.py"}})
