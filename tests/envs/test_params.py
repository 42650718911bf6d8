import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.config.load import load_config, parse_overrides, to_yaml
from jaxrl.envs.jax.worlds import JaxWorlds
from jaxrl.envs.params import ParamTable
from tests.support.host import Parallel, started
from tests.support.worlds import Clock

LESSONS = [{"value": 1, "until": {"progress": 0.5}}, {"uniform": [10, 20]}]


def draws(entry):
    table, rng = ParamTable(load_config({"env": {"params": {"x": entry}}}).env.params), np.random.default_rng(0)
    return np.array([table.values(table.last, rng.random(1), rng.normal(size=1), np)["x"] for _ in range(3000)])


def test_samplers():
    assert set(draws("3e-1")) == {0.3} and set(draws({"choice": [1, 5, 7]})) == {1, 5, 7}
    normal, gaps = draws({"normal": [3, 2]}), draws({"uniform": [[0, 1], [5, 8]]})
    assert (normal.mean(), normal.std()) == pytest.approx((3, 2), abs=0.15)
    assert np.histogram(gaps, [0, 1, 5, 6, 7, 8])[0] / 3000 == pytest.approx([0.25, 0, 0.25, 0.25, 0.25], abs=0.03)


def test_params_are_saved_and_overridden_whole(tmp_path):
    config = load_config({"env": {"params": {"x": LESSONS, "y": {"normal": [0, 1]}}}})
    (tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert load_config("saved.yaml").env == config.env
    changed = load_config({"env.params.y": {"normal": [0, 1]}}, parse_overrides(["env.params.y={uniform: [1, 2]}"]))
    assert changed.env.params["y"][0].uniform == [(1, 2)]


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({"distance": [0, 2]}, "`until` for each lesson"),
        ({"distance": {"unifrom": [0, 2]}}, "'uniform'"),
        ({"distance": {"uniform": [2, 0]}}, "lower end first"),
        ({"distance": {"value": 1, "choice": [2]}}, "exactly one"),
        ({"distance": "far"}, "env.params.distance"),
        ({"distnace": 3}, "Did you mean 'distance'"),
        ({"distance": [{"value": 1, "until": {"succes_rate": 1}}, 2]}, "Did you mean 'success_rate'"),
    ],
)
def test_mistakes_are_named(params, named):
    with pytest.raises(jaxrl.ConfigError, match=named):
        jaxrl.check(env={"id": "walk", "params": params})


class Shown(Clock):
    def step(self, key, state, action, params):
        step = self._timestep(state + 1, action).replace(done=state == 2)
        return state + 1, step.replace(reward=jax.jit(lambda params: jnp.full(2, params["x"]))(params))


def test_a_draw_lasts_an_episode_and_a_lesson_arrives_at_once():
    worlds = JaxWorlds(Shown(), load_config({"env": {"params": {"x": LESSONS}}}))
    state, step, seen = worlds.reset(jax.random.key(0), 4, np.array([0]))[0], jax.jit(worlds.step), []
    for tick in range(6):
        actions = {"agent": worlds.spec.groups["agent"].actions.zeros((4, 2))}
        state, result, *_ = step(jax.random.key(tick), state.with_lessons(np.array([min(tick, 1)])), actions)
        seen.append(result.outcomes["agent"].reward[:, 0].tolist())
    assert seen[0] == [1] * 4 and seen[1] == seen[2] != seen[3] == seen[4] == seen[5]
    assert len(set(seen[1] + seen[3])) == 8 and 10 <= np.min(seen[1:]) < np.max(seen) <= 20


class Tuned(Parallel):
    def set_params(self, params):
        self.x = params["x"]

    def reset(self, seed=None):
        self.agents = ["a"]
        return {"a": np.array([self.x, 0], np.float32)}, {}

    def step(self, actions):
        return {"a": np.array([self.x, 1], np.float32)}, {}, {}, {}, {}

    def state(self):
        return {"x": self.x, "more": [1, 2]}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_python_world_gets_params_through_its_hook_and_shows_its_state(workers):
    keys = {"num_envs": 3, "workers": workers, "params": {"x": LESSONS}}
    with started(Tuned, env_keys=keys, network={"critic": "world_state"}) as worlds:
        obs = worlds.exchange.tick.views["agent"].obs
        assert len(set(obs["obs"][:, 0, 0])) == 3 and obs["obs"][:, 0, 0].min() >= 10
        worlds.set_lessons([0])
        for lane in range(len(worlds.lanes)):
            worlds.send(lane)
            worlds.receive(lane)
        assert obs["obs"][:, 0].tolist() == [[1, 1]] * 3 and obs["world_state"][:, 0].tolist() == [[1, 2, 1]] * 3


def test_a_python_world_without_the_hook_is_refused():
    with pytest.raises(jaxrl.ConfigError, match="set_params"):
        jaxrl.check(env={"id": "gymnasium:CartPole-v1", "params": {"x": 1}})
