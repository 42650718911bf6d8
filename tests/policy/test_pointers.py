"""Branches that choose a row of a list."""

import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl.config.schema import NetworkConfig
from jaxrl.exports import export as exporting
from jaxrl.exports.export import largest_difference
from jaxrl.exports.policy import Policy
from jaxrl.policy.model import Model
from jaxrl.policy.pointers import plan_pointers
from jaxrl.slots.spec import GroupSpec
from jaxrl.storage.policies import describe, rebuild

ENTITY = spaces.Box(-9, 9, (2,))
LISTS = {"Box": spaces.Box(-9, 9, (5, 2)), "Sequence": spaces.Sequence(ENTITY)}
ACTIONS = spaces.Dict(
    {"aim": ENTITY, "move": spaces.Discrete(3), "target": spaces.Discrete(6), "z": spaces.Discrete(2)}
)
NAMED = {"action.target": "obs.foes"}


def model_of(kind, pointers, actions=ACTIONS):
    group = GroupSpec("agent", 1, spaces.Dict({"foes": LISTS[kind], "own": ENTITY}), actions)
    return Model(group, NetworkConfig(hidden=8, encoders={"obs.foes": "attention"}, pointers=pointers))


def rough_weights(model):
    weights, rng = model.init(jax.random.key(0)), np.random.default_rng(0)
    params = jax.tree.map(lambda array: array + np.float32(0.3 * rng.normal(size=array.shape)), weights.params)
    return weights.replace(params=params)


def chances(policy, kind, foes, mask=None):
    padded = np.pad(foes, [(0, 5 - len(foes)), (0, 0)]) if kind == "Box" else foes
    return policy.inspect({0: {"foes": padded, "own": [1, 2]}}, {0: mask})[0].probabilities[1]


@pytest.mark.parametrize("kind", LISTS)
def test_a_named_pointer_follows_its_entities_in_any_order_and_never_chooses_an_absent_one(kind):
    model = model_of(kind, NAMED)
    policy, foes = Policy(model, rough_weights(model), 0), np.float32([[1, 2], [-3, 1], [2, -2]])
    before, after = chances(policy, kind, foes), chances(policy, kind, foes[[2, 0, 1]])
    np.testing.assert_allclose(after, before[[2, 0, 1, 3, 4, 5]], atol=1e-6)
    assert (before[3:5] == 0).all() and (before[[0, 1, 2, 5]] > 0).all() and np.ptp(before[:3]) > 1e-3
    assert chances(policy, kind, foes[:0]).tolist() == [0, 0, 0, 0, 0, 1]
    only_absent = [np.ones(3), np.arange(6) == 4, np.ones(2)]
    assert chances(policy, kind, foes, only_absent).tolist() == [0, 0, 0, 0, 1, 0]  # the world's mask has the last word


@pytest.mark.parametrize("kind", LISTS)
def test_a_guessed_pointer_takes_no_action_away(kind):
    model = model_of(kind, None)
    assert (chances(Policy(model, rough_weights(model), 0), kind, np.ones((1, 2), np.float32)) > 0).all()


def test_a_sequence_that_is_longer_than_a_guessed_branch_is_not_pointed_at():
    model = model_of("Sequence", None)
    policy, foes = Policy(model, rough_weights(model), 0), np.arange(14, dtype=np.float32).reshape(7, 2) / 7
    np.testing.assert_allclose(chances(policy, "Sequence", foes), chances(policy, "Sequence", foes[::-1]), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "pointers", "actions", "expected"),
    [
        ("Box", None, ACTIONS, [("action.target", 3, 5)]),
        ("Box", {}, ACTIONS, []),
        ("Sequence", None, spaces.Discrete(4), [("action", 0, 4)]),
        ("Box", None, spaces.MultiDiscrete([5, 2, 40]), [("action[0]", 0, 5)]),
        ("Box", {"action[1]": "obs.foes"}, spaces.MultiDiscrete([5, 2]), [("action[1]", 5, 2)]),
    ],
)
def test_which_branches_point(kind, pointers, actions, expected):
    model = model_of(kind, pointers, actions)
    plan = plan_pointers(model.group, model.inputs, model.config)
    assert [(pointer.branch, pointer.start, pointer.rows) for pointer in plan] == expected


@pytest.mark.parametrize(
    ("pointers", "said"),
    [
        ({"action.targt": "obs.foes"}, "Did you mean 'action.target'"),
        ({"action.target": "obs.own"}, "no list 'obs.own'"),
    ],
)
def test_a_wrong_name_is_refused(pointers, said):
    with pytest.raises(jaxrl.ConfigError, match=said):
        model_of("Box", pointers)


def test_a_policy_from_before_pointers_keeps_its_network():
    description = describe(model_of("Box", {}))
    del description["network"]["pointers"]
    assert "pointers" not in rebuild("agent", description, []).weight_types().params


@pytest.mark.parametrize("pointers", [None, NAMED])
@pytest.mark.parametrize(("kind", "build"), [("Box", "_onnx"), ("Sequence", "_onnx"), ("Sequence", "_stablehlo")])
def test_exports_point_as_the_trainer_does(kind, build, pointers):
    model = model_of(kind, pointers)
    weights = rough_weights(model)
    assert largest_difference(model, weights, getattr(exporting, build)(model, weights)[1], ticks=5) < 1e-4
