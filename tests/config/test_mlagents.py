"""Trainer configs of ML-Agents."""

from pathlib import Path

import pytest

from jaxrl.config.load import load_config, to_data, translation_notes
from jaxrl.config.mlagents.padding import without_padding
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
    assert "time_horizon" in printed.splitlines()[0] and to_data(load_config(saved(printed))) == to_data(config)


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
        ("trainer_type: ppo", "trainer_type: sac", ["line 3", "SAC"]),
        ("      extrinsic:", "      gail: {demo_path: a}\n      curiosity:\n      extrinsic:", ["GAIL", "curiosity"]),
        ("time_horizon: 64", "behavioral_cloning: {steps: 1}", ["line 25", "cloning"]),
        ("lambd:", "lambda:", ["line 10", "Did you mean 'lambd'?"]),
        ("time_horizon:", "batch_size:", ["line 25", "under hyperparameters"]),
        ("memory_size: 128", "memory_size: 3", ["line 19", "multiple of 2"]),
        ("behaviors:\n  Recall:\n", "default:\n    trainer: ppo\n", ["old flat format", "upgrade_config"]),
    ],
)
def test_what_cannot_be_followed_is_named(capsys, old, new, named):
    assert_refused(run_cli(capsys, "check", saved(RECALL_YAML.replace(old, new)), "--print-config"), *named)
