"""`env.mask`, for a mask that is in none of the usual places."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from tests.support.runs import SMALL

LEGAL = spaces.Dict({"move": spaces.MultiBinary(3), "use": spaces.MultiBinary(2)})
OBSERVATIONS = spaces.Dict({"own": spaces.Box(0, 9, (1,)), "rules": spaces.Dict({"legal": LEGAL})})
ACTIONS = spaces.Dict({"move": spaces.Discrete(3), "use": spaces.Discrete(2)})


def seen_at(tick, xp=np):
    legal = {"use": (xp.arange(2) == 1).astype("int8"), "move": (xp.arange(3) == tick % 3).astype("int8")}
    return {"own": xp.ones(1, "float32") * tick, "rules": {"legal": legal}}


class Strict(gymnasium.Env):
    """It pays 1 for an allowed action."""

    observation_space, action_space = OBSERVATIONS, ACTIONS

    def reset(self, seed=None, options=None):
        self.tick = 0
        return seen_at(0), seen_at(0)["rules"]

    def step(self, action):
        is_legal, self.tick = action == {"move": self.tick % 3, "use": 1}, self.tick + 1
        return (
            seen_at(self.tick),
            float(is_legal),
            self.tick == 5,
            False,
            seen_at(self.tick)["rules"] if self.tick < 5 else {},
        )


class StrictSlots(jaxrl.SlotEnv):
    capacity, observation_space, action_space = 1, OBSERVATIONS, ACTIONS

    def reset(self, key, params):
        return self.show(jnp.int32(0), jnp.zeros(1))

    def step(self, key, tick, action, params):
        return self.show(tick + 1, 1.0 * ((action["move"] == tick % 3) & (action["use"] == 1)))

    def show(self, tick, reward):
        obs = seen_at(tick, jnp)
        obs = {
            "own": obs["own"][None],
            "rules": {"legal": {key: part[None] for key, part in obs["rules"]["legal"].items()}},
        }
        return tick, jaxrl.TimeStep(obs, reward, jnp.ones(1, bool), tick == 5)


def vector():
    return gymnasium.vector.SyncVectorEnv([Strict] * 2)


@pytest.mark.parametrize(
    ("env", "path"),
    [
        (StrictSlots, "obs.rules.legal"),
        *((env, path) for env in (Strict, vector) for path in ("obs.rules.legal", "info.legal")),
    ],
)
def test_the_mask_is_followed_and_is_no_input(env, path, capsys):
    assert jaxrl.check(env=env, **{"env.mask": path})["episode_return"] == 5
    assert ("obs.rules.legal.move goes" in capsys.readouterr().out) == path.startswith("info")


def test_check_suggests_it_and_a_wrong_path_is_refused(capsys):
    assert jaxrl.check(env=Strict)["episode_return"] < 2
    assert "set env.mask=obs.rules.legal\n" in capsys.readouterr().out
    with pytest.raises(jaxrl.ContractError, match=r"there is no 'lgal'. Did you mean 'legal'"):
        jaxrl.check(env=Strict, **{"env.mask": "obs.rules.lgal"})


def test_training_and_an_exported_policy_follow_it():
    run = jaxrl.train(
        SMALL, env=Strict, run_dir="run", total_steps=26, **{"env.mask": "obs.rules.legal", "env.num_envs": 2}
    )
    assert run.metrics[-1]["episode_return"] == 5
    for source in (run.dir, jaxrl.export(run.dir, "policy.safetensors")):
        policy = jaxrl.load_policy(source)
        assert all(policy.act({0: seen_at(tick)})[0] == {"move": tick % 3, "use": 1} for tick in range(9))
