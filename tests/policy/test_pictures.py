"""Which axes of an observation are a picture's."""

import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl.config.schema import NetworkConfig
from jaxrl.policy.inputs import plan_inputs
from jaxrl.slots.spec import GroupSpec
from jaxrl.storage.policies import stored_network
from tests.support.host import Four


def planned(shape, network):
    return plan_inputs(GroupSpec("agent", 1, spaces.Box(0, 1, shape), spaces.Discrete(2)), network)["obs"]


@pytest.mark.parametrize(
    ("shape", "channels", "picture"),
    [
        ((6, 24, 32), "auto", (24, 32, 6)),
        ((8, 120, 160), "auto", (120, 160, 8)),
        ((32, 8, 8), "auto", (8, 8, 32)),
        ((210, 160, 3), "auto", (210, 160, 3)),
        ((40, 20, 12), "auto", (40, 20, 12)),
        ((5, 9, 26), "auto", (5, 9, 26)),
        ((8, 8, 111), "auto", (8, 8, 111)),
        ((4, 24, 32, 3), "auto", (24, 32, 12)),
        ((4, 3, 24, 32), "auto", (24, 32, 12)),
        ((6, 24, 32), "last", (6, 24, 32)),
        ((32, 6, 7), "first", (6, 7, 32)),
    ],
)
def test_the_layout(shape, channels, picture):
    part = planned(shape, NetworkConfig(channels=channels))
    assert (part.encoder, part.prepared_shape) == ("cnn", picture)


def test_a_stack_keeps_each_pixel_in_its_place():
    stack = np.random.default_rng(0).random((1, 2, 5, 6, 3), np.float32)
    prepared = planned(stack.shape[1:], NetworkConfig()).prepare(stack, None)
    np.testing.assert_array_equal(prepared[0], np.concatenate(stack[0], axis=-1))


def test_a_policy_of_version_1_keeps_its_layout():
    network = stored_network({"network": {}})
    assert planned((6, 24, 32), network).prepared_shape == (6, 24, 32)
    assert planned((4, 24, 32, 3), network).encoder == "mlp"


def test_check_names_the_kind_and_each_parts_encoder(capsys):
    class Camera(Four):
        observation_space = spaces.Dict(frames=spaces.Box(0, 1, (6, 12, 16)), speed=spaces.Box(0, 1, (2,)))

        def see(self):
            return self.observation_space.sample()

    jaxrl.check(env={"id": Camera, "num_envs": 1})
    said = capsys.readouterr().out
    assert "It is a Gymnasium environment." in said and "obs.speed goes to mlp as 2 numbers" in said
    assert "obs.frames goes to cnn as a picture of 12 x 16 with 6 channels, first (network.channels)" in said
