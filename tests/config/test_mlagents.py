"""Trainer configs of ML-Agents."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from jaxrl.config.load import for_behaviours, load_config, to_data, translation_notes
from jaxrl.envs.unity.probe import padded_fill, without_padding
from jaxrl.launch.request import as_trained
from jaxrl.storage.run_config import migrated
from tests.support.builds import RECALL_YAML
from tests.support.runs import assert_refused, run_cli


def saved(text):
    Path("their.yaml").write_text(text)
    return "their.yaml"


def test_a_behaviour_with_memory_and_the_printed_translation_agree(capsys):
    config = load_config(saved(RECALL_YAML))
    network, ppo = config.network, config.ppo
    assert (config.env.id, config.env.num_envs, config.total_steps) == ("unity:editor", 1, 100_000)
    assert (network.memory, network.memory_units, network.critic) == ("lstm", 64, "separate")
    assert (ppo.sequence_length, ppo.minibatch_size, ppo.epochs, ppo.entropy_coef) == (64, 128, 3, 0.01)
    assert (ppo.clip_schedule, ppo.final_clip, config.unity.buffer_size) == ("linear", 0.1, 1024)
    assert (ppo.adam_epsilon, ppo.max_grad_norm) == (1e-8, None)
    assert load_config("their.yaml", {"ppo.rollout_length": 9}).unity.buffer_size is None
    printed = run_cli(capsys, "check", "their.yaml", "--print-config").out
    assert "time_horizon" in printed.splitlines()[0] and "the Editor was not asked" in printed
    read_back = load_config(saved(printed))
    assert to_data(read_back) == to_data(
        config.with_keys({"seed": read_back.seed, "network.channels": "last", "network.pointers": {}})
    )


def test_sizes_shrink_by_the_stock_trainers_padding_unless_they_are_given_as_our_own_keys():
    larger = RECALL_YAML.removeprefix("behaviors:\n").replace("Recall", "Other").replace("size: 128", "size: 512", 1)
    config = load_config(saved(RECALL_YAML + larger))
    shrunk = without_padding(config, 0.25)
    sizes = [shrunk.for_group(name).ppo for name in ("Recall", "Other")]
    assert [(own.minibatch_size, own.sequence_length) for own in sizes] == [(32, 32), (128, 64)]
    assert (config.unity.padded_to, shrunk.unity.padded_to, shrunk.unity.buffer_size) == (16, None, 256)
    assert load_config("their.yaml", {"ppo.minibatch_size": 99}).unity.padded_to is None
    assert load_config(saved("behaviors: {Plain: {trainer_type: ppo}}")).unity.padded_to is None


def test_default_settings_merge_into_each_behaviour():
    config = load_config(
        saved("""
default_settings:
  trainer_type: poca
  hyperparameters: {batch_size: 64, beta: 1.0e-2, learning_rate_schedule: constant}
  max_steps: 5.0e5
  self_play: {save_steps: 100, window: 4}
behaviors:
  Goalie:
  Striker:
    hyperparameters: {beta: 0.5, beta_schedule: linear}
    network_settings: {memory: {memory_size: 32}}
""")
    )
    goalie, striker = config.for_group("Goalie"), config.for_group("Striker")
    assert goalie.ppo == config.for_group("Unlisted").ppo and goalie.network.memory == "none"
    assert (striker.ppo.minibatch_size, striker.ppo.entropy_coef, striker.network.memory_units) == (64, 0.5, 16)
    assert (striker.ppo.entropy_coef_schedule, striker.ppo.clip_schedule) == ("linear", "constant")
    assert (config.self_play.pool_size, config.self_play.turn_length, striker.network.critic) == (4, 500, "team")
    assert config.total_steps == 1_000_000 and "max_steps" in translation_notes(config)[0]


def test_samplers_and_lessons():
    config = load_config(
        saved("""
environment_parameters:
  mass: 2
  size: {sampler_type: gaussian, sampler_parameters: {mean: 3, st_dev: 0.5}}
  wall:
    curriculum:
      - name: Low
        completion_criteria: {behavior: Jump, threshold: 0.8, min_lesson_length: 50, require_reset: true}
        value: {sampler_type: multirangeuniform, sampler_parameters: {intervals: [[1, 2], [4, 5]]}}
      - Middle:
          completion_criteria: {measure: progress, behavior: Jump, threshold: 0.5}
          value: {sampler_type: uniform, sampler_parameters: {min_value: 4, max_value: 7}}
      - {name: High, value: 8}
""")
    )
    (mass,), (size,), (low, middle, high) = config.env.params.values()
    assert (mass.value, size.normal, high.value) == (2, (3, 0.5), 8) and config.unity.reset_on_lesson
    assert (low.uniform, low.until, low.window) == ([(1, 2), (4, 5)], {"Jump/life_return": 0.8}, 50)
    assert (middle.uniform, middle.until) == ([(4, 7)], {"progress": 0.5})


def test_the_keys_that_a_stock_run_writes_out():
    extra = "    init_path: null\n    self_play: null\n    behavioral_cloning: null\n    threaded: false\n"
    rest = """
default_settings: null
environment_parameters: null
env_settings: {env_path: Builds/Game, env_args: null, base_port: 5005, num_envs: 2, seed: -1, max_lifetime_restarts: 3}
engine_settings: {time_scale: 10, no_graphics: true, no_graphics_monitor: false}
checkpoint_settings: {run_id: 7, initialize_from: old, resume: false, train_model: false, results_dir: out}
torch_settings: {device: null}
debug: false
"""
    config = load_config(saved(RECALL_YAML + extra + rest))
    assert (config.env.id, config.env.num_envs, config.env.max_restarts) == ("unity:Builds/Game", 2, 3)
    assert (config.init_from, config.unity.time_scale, config.unity.no_graphics) == ("out/old", 10, True)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("trainer_type: ppo", "trainer_type: sac", ["line 3", "SAC", "jaxrl train their.yaml unity.sac_as_ppo=true"]),
        ("time_horizon: 64", "init_path: a.pt", ["line 25", "PyTorch"]),
        ("time_horizon: 64", "behavioral_cloning: {steps: 1}", ["behavioral_cloning.demo_path is missing"]),
        ("lambd:", "lambda:", ["line 10", "Did you mean 'lambd'?"]),
        ("time_horizon:", "batch_size:", ["line 25", "under hyperparameters"]),
        ("memory_size: 128", "memory_size: 3", ["line 19", "multiple of 2"]),
        ("behaviors:\n  Recall:\n", "default:\n    trainer: ppo\n", ["old flat format", "upgrade_config"]),
    ],
)
def test_what_cannot_be_followed_is_named(capsys, old, new, named):
    assert_refused(run_cli(capsys, "check", saved(RECALL_YAML.replace(old, new)), "--print-config"), *named)


def test_reward_signals_and_cloning_are_each_behaviours_own():
    Path("a.demo").touch()
    config = load_config(
        saved("""
behaviors:
  Both:
    reward_signals:
      extrinsic: {strength: 2}
      curiosity: {strength: 0.02, gamma: 0.9, encoding_size: 256}
      rnd:
      gail: {strength: 0.5, demo_path: a.demo}
    behavioral_cloning: {demo_path: a.demo, strength: 0.5}
    network_settings: {vis_encode_type: resnet, goal_conditioning_type: none}
  Plain: {trainer_type: poca}
  Only:
    reward_signals: {gail: {demo_path: a.demo, gamma: 0.8, use_actions: true}}
""")
    )
    both, plain, only = (config.for_group(name) for name in ("Both", "Plain", "Only"))
    signals, path = both.signals, str(Path("a.demo").resolve())
    assert (signals.curiosity.strength, signals.curiosity.gamma, signals.rnd.strength) == (0.01, 0.9, 0.1)
    assert (signals.gail.strength, signals.gail.use_actions, signals.gail.demos) == (0.25, False, path)
    assert (signals.cloning.strength, signals.cloning.steps, both.network.cnn) == (0.5, None, "residual")
    assert not plain.signals.names and plain.signals.world_reward and plain.ppo.pool_rewards
    assert not both.ppo.pool_rewards and not both.network.goals and plain.network.goals
    assert (only.signals.names, only.signals.world_reward, only.ppo.gamma) == (["gail"], False, 0.8)
    assert only.signals.gail.demos == path and "encoding_size" in translation_notes(config)[0]

    of_version_1 = migrated(load_config({"network": {"hidden": 128}}))
    resumed = as_trained(config, of_version_1)
    assert resumed.for_group("Both").network.cnn == "small" and resumed.for_group("Plain").ppo.pool_rewards
    assert resumed.unity.float_images == "declared"


def test_sections_for_behaviours_that_the_scene_lacks_decide_nothing():
    text = """
behaviors:
  Absent: {max_steps: 9000, hyperparameters: {buffer_size: 64}, self_play: {window: 3}}
  Big: {max_steps: 1000}
  Small: {max_steps: 200}
environment_parameters:
  wall:
    curriculum:
      - {value: 1, completion_criteria: {measure: progress, behavior: Small, threshold: 0.5}}
      - {value: 2}
"""
    config = for_behaviours(load_config(saved(text)), ["Big", "Small"])
    assert (config.total_steps, config.unity.buffer_size, config.self_play.enabled) == (1200, 10240, False)
    assert config.env.params["wall"][0].until == {"Small/decisions": 100}
    assert for_behaviours(load_config("their.yaml", {"total_steps": 7}), ["Big"]).total_steps == 7


def test_what_ml_agents_accepts_is_accepted(capsys):
    config = load_config(saved(RECALL_YAML + "    max_steps: 77\n    keep_checkpoints: 0\n"))
    assert (
        config.total_steps == 77 and config.checkpoint.keep > 1000 and "the last one counts" in capsys.readouterr().err
    )


def test_a_file_for_sac_is_refused_with_the_command_that_trains_it_by_ppo(capsys):
    text = RECALL_YAML.replace("type: ppo", "type: sac").replace("beta: 0.01", "tau: 0.005")
    result = run_cli(capsys, "train", saved(text), "--run-id", "my run", "--env-args", "-x")
    command = shlex.split(result.err.splitlines()[-1])
    assert command == [
        "jaxrl",
        "train",
        "their.yaml",
        "--run-id",
        "my run",
        "unity.sac_as_ppo=true",
        "--env-args",
        "-x",
    ]
    config = load_config("their.yaml", {"unity.sac_as_ppo": True})
    assert (config.ppo.minibatch_size, config.network.memory, config.total_steps) == (1024, "lstm", 100_000)


@pytest.mark.parametrize(("law", "numbers"), [("integers", (4, 8)), ("integers", (1, 12)), ("geometric", (0.05,))])
def test_the_fill_allows_for_lives_that_have_not_ended(law, numbers):
    lengths = getattr(np.random.default_rng(0), law)(*numbers, size=(500, 14))
    ends = lengths.cumsum(1)
    unended = 12 - np.where(ends < 12, ends, 0).max(1)
    true = lengths.sum() / (np.ceil(lengths / 16) * 16).sum()
    assert padded_fill(lengths[ends < 12].tolist(), unended.tolist(), 16) == pytest.approx(true, abs=0.03)


def test_one_life_more_changes_the_fill_little():
    fills = [padded_fill([8] * ended, [4] * ended + [12] * (32 - ended), 64) for ended in range(33)]
    assert fills[0] == 1 and fills[-1] == 0.25 and (np.diff(fills) <= 0).all() and np.diff(fills).min() > -0.12
