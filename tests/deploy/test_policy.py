import numpy as np
import pytest

import jaxrl


@pytest.fixture(scope="module")
def policy(finished_run):
    return jaxrl.load_policy(finished_run.dir)


def test_any_number_of_agents_act_within_their_masks(policy):
    for count in (0, 1, 3, 7):
        masks = {("orc", n): np.arange(4) == n % 4 for n in range(count)}
        actions = policy.act({agent: [0.5, -0.5] for agent in masks}, masks=masks)
        assert actions == {("orc", n): n % 4 for n in range(count)}
        assert all(type(action) is int for action in actions.values())


@pytest.mark.parametrize(
    ("obs", "mask", "named"),
    [
        ([1, 2, 3], None, r"'orc'.*\(3,\).*\(2,\)"),
        ([np.nan, 0], None, "NaN"),
        ([0, 0], [0] * 4, "forbids"),
        ([0, 0], [0, 0, -1e9, 0], "forbids"),
        ([0, 0], [1], "4"),
    ],
)
def test_bad_input_names_the_agent(policy, obs, mask, named):
    with pytest.raises(jaxrl.ContractError, match=named):
        policy.act({"orc": obs}, masks={"orc": mask})


def test_what_is_not_a_run(tmp_path, finished_run):
    with pytest.raises(jaxrl.ConfigError, match="no checkpoint"):
        jaxrl.load_policy(tmp_path)
    with pytest.raises(jaxrl.ConfigError, match="'agent'"):
        jaxrl.load_policy(finished_run.dir, group="agnt")
