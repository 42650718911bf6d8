from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from gymnasium import spaces

import jaxrl
from jaxrl.config.schema import NetworkConfig
from jaxrl.policy.encoders import Convolution, Encoder
from jaxrl.policy.inputs import plan_inputs
from jaxrl.policy.model import Model
from jaxrl.rollout.trajectory import Decision
from jaxrl.slots.spec import GroupSpec
from jaxrl.storage.checkpoints import Checkpoint
from jaxrl.storage.policies import check_fits, describe, rebuild
from tests.support.runs import SMALL, assert_refused, examples, run_cli


def model_for(space, **network):
    return Model(GroupSpec("agent", 1, space, spaces.Discrete(2)), NetworkConfig(hidden=8, **network))


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("space", "encoder", "moments"),
    [
        (spaces.Box(0, 1, (27, 5)), "mlp", (27, 5)),
        (spaces.Box(0, 1, (3, 3, 2), np.int8), "mlp", (3, 3, 2)),
        (image(7, 7, 3), "cnn", (3,)),
        (image(4, 84, 84), "cnn", (4,)),
        (spaces.Box(0, 1, (17, 9, 9)), "cnn", (17,)),
        (image(210, 160), "cnn", (1,)),
        (image(512, 512, 3), "cnn", (3,)),
        (spaces.Box(0, 1, (13, 13, 41)), "cnn", (41,)),
        (spaces.Discrete(64), "mlp", None),
        (spaces.Discrete(5000, start=-3), "embedding", None),
        (spaces.Sequence(spaces.Box(0, 1, (6,))), "attention", (6,)),
    ],
    ids=str,
)
def test_the_encoder_is_chosen_from_the_space_and_sized_to_it(space, encoder, moments):
    model = model_for(space)
    assert (model.inputs["obs"].encoder, model.inputs["obs"].moments_shape) == (encoder, moments)
    now = jax.eval_shape(lambda: Decision.zeros(model, (3,)))
    assert jax.eval_shape(model.apply, model.weight_types(), now.obs, now.mask, now.memory)[1].shape == (3, 2)
    assert (now.obs["obs"].dtype == np.uint8) == (space.dtype == np.uint8)
    assert sum(leaf.size for leaf in jax.tree.leaves(model.weight_types())) < 200_000


def test_attention_ignores_order_and_padding_but_not_number():
    group = GroupSpec("agent", 1, spaces.Box(-1, 1, (6, 2)), spaces.Discrete(2))
    config = NetworkConfig(hidden=8, layers=0, encoders={"obs": "attention"})
    inputs = plan_inputs(group, config)
    encoder = Encoder(inputs, config, nnx.Rngs(0))
    a, b, none = [1, 2], [-1, 0], [0, 0]
    lists = np.float32([[a, b, none, none], [none, b, none, a], [a, b, a, b], [none] * 4])
    moments = inputs["obs"].observe(lists, np.array([True, True, True, True]))
    first, reordered, doubled, empty = encoder({"obs": inputs["obs"].prepare(lists, moments)})
    assert (moments.count, moments.mean.tolist()) == (8, [0, 1])
    np.testing.assert_allclose(first, reordered, atol=1e-6)
    assert not np.allclose(first, doubled) and not empty.any()


@pytest.mark.parametrize("stride", [1, 2, 4])
def test_a_convolution_equals_xlas(stride):
    layer = Convolution((13, 16, 3), stride, 5, nnx.Rngs(0))
    pixels = np.random.default_rng(0).normal(size=(2, 13, 16, 3)).astype(np.float32)
    window = 3 if stride == 1 else 2
    kernel = layer.mix.kernel[...].reshape(window, window, stride, stride, 3, 5).swapaxes(1, 2)
    kernel = kernel.reshape(window * stride, window * stride, 3, 5)
    padding, axes = "VALID" if stride == 1 else "SAME", ("NHWC", "HWIO", "NHWC")
    expected = jax.lax.conv_general_dilated(pixels, kernel, (stride, stride), padding, dimension_numbers=axes)
    np.testing.assert_allclose(layer(pixels), jax.nn.relu(expected), atol=1e-5)


class Noisy(nnx.Module):
    def __init__(self, shape, rngs):
        self.norm = nnx.BatchNorm(shape[0], rngs=rngs)


@pytest.mark.parametrize(
    ("encoders", "named"),
    [({"osb": "mlp"}, "'obs'"), ({"obs": "cnn"}, "cannot encode"), ({"obs": f"{__name__}:Noisy"}, "batch statistics")],
)
def test_an_encoder_that_does_not_fit(encoders, named):
    with pytest.raises(jaxrl.ConfigError, match=named):
        model_for(spaces.Box(0, 1, (4,)), encoders=encoders)


def test_a_stored_policy_finds_its_encoder_after_a_move():
    (code,) = examples("docs/networks.md")
    Path("old").mkdir()
    Path("old/mine.py").write_text(code)
    stored = describe(model_for(spaces.Box(0, 1, (4,)), encoders={"obs": f"{Path('old/mine.py').resolve()}:Lidar"}))
    Path("old").rename("new")
    moved = rebuild("agent", stored, [Path("new")])
    check_fits(Checkpoint(Path("new/checkpoints/1"), {"groups": {"agent": stored}}), {"agent": moved})
    assert moved.config.encoders["obs"].endswith("new/mine.py:Lidar")


@pytest.mark.long
def test_an_opponent_brings_no_code_of_its_own(capsys):
    (code,) = examples("docs/networks.md")
    sizes = SMALL | {"total_steps": 1, "env": {"id": "arena", "num_envs": 2, "kwargs": {"teams": 2}}}
    for name in ("mine", "theirs"):
        Path(f"{name}.py").write_text(f"{code}\nopen('{name}.imported', 'w').close()")
        jaxrl.train(sizes, run_dir=name, **{"network.encoders.obs": f"{name}.py:Lidar"})
    Path("theirs.imported").unlink()
    Path("theirs.py").rename(Path("theirs/theirs.py"))  # so that it would be imported anew

    for command in (["eval", "mine"], ["play", "mine", "-o", "a.gif"]):
        assert_refused(run_cli(capsys, *command, "--against", "theirs"), "theirs.py:Lidar", "--trust-code")
    assert not Path("theirs.imported").exists()
    short = ["eval", "mine", "--episodes", 2, "env.max_episode_ticks=3", "--against"]
    assert run_cli(capsys, *short, "mine").status == run_cli(capsys, *short, "theirs", "--trust-code").status == 0
