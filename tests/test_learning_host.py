"""Learning runs on Python environments, each for three seeds. Run them with `pytest -m slow -rP`."""

import pytest

import jaxrl
from tests.support.games import at_random, play_games
from tests.support.learning import SEEDS, report

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("config", "target"), [("cartpole", 475), ("popgym_repeat_previous", 0.95), ("popgym_cartpole", 0.95)]
)
def test_a_target_is_reached(config, target, seed):
    result = jaxrl.evaluate(jaxrl.train(config, seed=seed).dir, episodes=128)
    report(f"{config} {seed}", episode_return=result["episode_return"])
    assert result["episode_return"] >= target


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("config", "group", "episodes"),
    [("knights_archers_zombies", "agent", 48), ("battle", "red", 16), ("simple_spread", "agent", 128)],
)
def test_random_play_is_left_far_behind(config, group, episodes, seed):
    run = jaxrl.train(config, seed=seed)
    key = "episode_return" if group == "agent" else f"{group}/episode_return"
    learnt, chance = (
        jaxrl.evaluate(run.dir, episodes=episodes, groups={group: {"random": random}}) for random in (False, True)
    )
    report(
        f"{config} {seed}",
        **{name: [own[key], own[f"{key}_stderr"]] for name, own in [("learnt", learnt), ("random", chance)]},
    )
    assert learnt[key] - chance[key] > 4 * (learnt[f"{key}_stderr"] + chance[f"{key}_stderr"])


@pytest.mark.parametrize("seed", SEEDS)
def test_one_policy_learns_both_sides_of_tictactoe_on_the_defaults(seed):
    policy = jaxrl.load_policy(jaxrl.train(env="pettingzoo:tictactoe_v3", total_steps=500_000, seed=seed).dir)
    wins, losses = play_games("classic/tictactoe-v3", policy, at_random, 500)
    report(f"tictactoe {seed}", wins=wins, losses=losses)
    assert wins[0] > 0.8 and wins[1] > 0.6 and max(losses) < 0.2  # random play wins 0.58 and 0.29
