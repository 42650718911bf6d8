"""Exports against the trainer's own policy step, in the real runtimes."""

import json
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl.exports.export import FORMATS, largest_difference, write_checked
from jaxrl.exports.onnx import policy as onnx_policy
from jaxrl.slots.spaces import space_from_json
from jaxrl.storage.policies import to_safetensors
from tests.support.policies import policy
from tests.support.runs import assert_refused, examples, run_cli

OBSERVATIONS = {
    "flat": spaces.Box(-1, 1, (2, 3)),
    "one_hot": spaces.MultiDiscrete([3, 2], start=[1, -1]),
    "bits": spaces.MultiBinary(3),
    "embedding": spaces.Discrete(100, start=-3),
    "cnn": spaces.Box(0, 255, (27, 14, 2), np.uint8),
    "channels_first": spaces.Box(0, 1, (2, 7, 7)),
    "stack": spaces.Box(0, 1, (2, 6, 7, 3)),
    "attention": spaces.Sequence(spaces.Box(0, 1, (3,))),
}
ACTIONS = {
    "discrete": spaces.Discrete(3, start=5),
    "branches": spaces.MultiDiscrete([3, 2]),
    "bits": spaces.MultiBinary(2),
    "box": spaces.Box(np.array([[0, -np.inf]], np.float32), np.array([[10, 0.5]], np.float32)),
    "integer_box": spaces.Box(0, 9, (2,), np.int32),
}
MEMORIES = ("lstm", "gru", "mingru", "traces", "none")
EVERYTHING = spaces.Dict(OBSERVATIONS), spaces.Dict(ACTIONS)


def assert_exports_match(model, weights):
    runners = [FORMATS[kind](model, weights)[1] for kind in ("onnx", "stablehlo")]
    for run, batch in product(runners, (1, 7)):
        assert largest_difference(model, weights, run, batch, ticks=100) < 1e-4


@pytest.mark.parametrize(
    "network",
    [
        {"memory": "lstm", "critic": "separate"},
        {"memory": "gru", "layers": 0},
        {"memory": "mingru", "memory_units": 5, "memory_layers": 3},
        {"memory": "traces", "memory_units": 5},
        {"memory": "none", "layers": 2, "normalize_observations": False},
    ],
    ids=MEMORIES,
)
def test_every_encoder_and_action_type_in_one_policy(network):
    assert_exports_match(*policy(*EVERYTHING, **network))


@pytest.mark.slow
@pytest.mark.parametrize(("obs", "memory", "action"), list(product(OBSERVATIONS, MEMORIES, ACTIONS)))
def test_each_combination_on_its_own(obs, memory, action):
    assert_exports_match(*policy(OBSERVATIONS[obs], ACTIONS[action], memory=memory))


def test_the_tensors_the_mask_and_the_metadata():
    model, weights = policy(OBSERVATIONS["flat"], ACTIONS["discrete"])
    data, (program, run_program) = onnx_policy.to_bytes(model, weights), FORMATS["stablehlo"](model, weights)
    graph = onnx.load_from_string(data).graph
    assert [tensor.name for tensor in graph.input] == ["obs", "memory_in", "action_mask"]
    assert [tensor.name for tensor in graph.output] == ["action", "memory_out", "log_probs"]
    for text in (
        onnx.load_from_string(data).metadata_props[0].value,
        jax.export.deserialize(bytearray(program)).fun_name,
    ):
        assert space_from_json(json.loads(text)["action_space"]) == ACTIONS["discrete"]
    inputs = {"obs": np.ones((6, 2, 3)), "memory_in": np.zeros((6, 16)), "action_mask": np.eye(3)[np.arange(6) % 3]}
    for run in (onnx_policy.runner(data), run_program):
        assert run(jax.tree.map(np.float32, inputs))["action"].tolist() == [5, 6, 7] * 2


def test_an_export_that_differs_is_not_written(tmp_path):
    model, weights = policy(OBSERVATIONS["flat"], ACTIONS["box"])
    (path := tmp_path / "policy.onnx").write_bytes(b"earlier")
    other = weights.replace(params=jax.tree.map(lambda array: array * np.float32(1.01), weights.params))
    with pytest.raises(jaxrl.JaxrlError, match="differs from the trained policy"):
        write_checked(path, lambda model, _: FORMATS["onnx"](model, other), model, weights)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


@pytest.fixture
def users_encoder():
    (code,) = examples("docs/networks.md")
    Path("mine.py").write_text(code + "\nopen('imported', 'w').close()\n")
    reference = f"{Path('mine.py').resolve()}:{re.search(r'class (.+?)[(]', code)[1]}"
    both = spaces.Dict(own=spaces.Box(-1, 1, (6,)), flat=OBSERVATIONS["flat"])
    return policy(both, ACTIONS["discrete"], encoders={"obs.own": reference})


def test_a_users_own_encoder(users_encoder, monkeypatch):
    assert write_checked(Path("own.stablehlo"), FORMATS["stablehlo"], *users_encoder) < 1e-4
    Path("own.safetensors").write_bytes(to_safetensors(*users_encoder))
    Path("imported").unlink()
    with pytest.raises(jaxrl.ConfigError, match="trust_code"):
        jaxrl.load_policy("own.safetensors")
    assert not Path("imported").exists()
    assert jaxrl.load_policy("own.safetensors", trust_code=True).action_space == ACTIONS["discrete"]
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(jaxrl.ConfigError, match=r"pip install jax2onnx.*stablehlo"):
        onnx_policy.to_bytes(*users_encoder)


@pytest.mark.slow
def test_a_users_own_encoder_goes_to_onnx_through_jax2onnx(users_encoder):
    pytest.importorskip("jax2onnx")
    assert write_checked(Path("own.onnx"), FORMATS["onnx"], *users_encoder) < 1e-4


def test_a_safetensors_file_plays_like_its_run(finished_run, capsys):
    result = run_cli(capsys, "export", finished_run.dir, "--format", "safetensors", "-o", "new földer/p", "--best")
    assert result.status == 0 and "largest difference" in result.out
    policies = jaxrl.load_policy("new földer/p"), jaxrl.load_policy(finished_run.dir, best=True)
    for obs in np.random.default_rng(0).normal(size=(20, 2)):
        assert policies[0].act({"a": obs}) == policies[1].act({"a": obs})


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-9], "cut off"),
        (lambda data: data[:5], "cut off"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(rb"hidden\": 8", rb"hidden\": 9"), "checksum"),
        (lambda data: data.replace(rb"version\": 1", rb"version\": 7"), "version 7.*Upgrade"),
        (lambda data: data.replace(b'"jaxrl"', b'"other"'), "not written by jaxrl"),
    ],
)
def test_a_corrupt_file_gets_a_clear_message(corrupt, message):
    Path("p.safetensors").write_bytes(corrupt(to_safetensors(*policy(OBSERVATIONS["flat"], ACTIONS["box"]))))
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.load_policy("p.safetensors")


def test_mistakes_on_the_command_line(finished_run, capsys):
    assert_refused(run_cli(capsys, "export", finished_run.dir, "--format", "onxx", "-o", "p"), "'onnx'")
    assert_refused(run_cli(capsys, "export", finished_run.dir, "-o", "p.bin"), "--format")
    assert_refused(run_cli(capsys, "export", finished_run.dir, "-o", "p.onnx", "--group", "agnet"), "'agent'")
    Path("file").touch()
    result = run_cli(capsys, "export", finished_run.dir, "-o", "file/p.onnx")
    assert (
        result.status == 1 and "Could not write" in result.err and [path.name for path in Path().iterdir()] == ["file"]
    )


@pytest.mark.long
def test_the_script_in_the_docs_plays_a_memory_task_without_jax():
    ppo = {"rollout_length": 16, "minibatch_size": 128, "learning_rate": 0.01, "gamma": 0.8, "epochs": 4}
    env = {"id": "gymnasium:popgym:popgym-RepeatPreviousEasy-v0", "num_envs": 32}
    run = jaxrl.train(env=env, total_steps=25_000, network={"hidden": 24}, ppo=ppo)
    jaxrl.export(run.dir, "recall.onnx")
    (script,) = (code for code in examples("docs/runs.md") if "onnxruntime" in code)
    without_jax = "import sys; sys.modules.update(jax=None, jaxlib=None, jaxrl=None)\n"
    printed = subprocess.run([sys.executable, "-c", without_jax + script], capture_output=True, text=True, check=True)
    result = jaxrl.evaluate(run.dir, deterministic=True)
    assert result["episode_return"] > 0  # without memory it is -0.5
    score = float(printed.stdout.split()[-1])
    assert score == pytest.approx(result["episode_return"], abs=5 * result["episode_return_stderr"] + 1e-3)


@pytest.mark.slow
def test_a_users_own_memory_goes_to_onnx_through_jax2onnx():
    pytest.importorskip("jax2onnx")
    Path("leaky.py").write_text(examples("docs/extending.md")[3])
    leaky = policy(spaces.Box(-1, 1, (3,)), ACTIONS["discrete"], memory="leaky.py:Leaky", memory_units=5)
    assert write_checked(Path("own.onnx"), FORMATS["onnx"], *leaky) < 1e-4


@pytest.mark.parametrize("kind", ["onnx", "stablehlo", "safetensors"])
def test_export_says_which_action_a_file_gives_and_whether_it_expires(finished_run, capsys, kind):
    out = run_cli(capsys, "export", finished_run.dir, "-o", f"policy.{kind}").out
    assert ("most likely one" in out and "`eval` draws" in out) == (kind != "safetensors")
    assert ("six months" in out and "onnx or safetensors" in out) == (kind == "stablehlo")
