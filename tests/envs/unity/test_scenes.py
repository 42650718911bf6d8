"""Whole runs against the simulated player, over real gRPC."""

import shlex
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import jaxrl
from jaxrl.config.load import load_config
from jaxrl.envs.registry import open_worlds
from jaxrl.storage.checkpoints import list_checkpoints
from jaxrl.storage.run_folder import _holds_mlagents_run
from tests.support import manual
from tests.support.builds import RECALL_YAML, build, decisions_to_learn, free_port, ledgers, press_play
from tests.support.runs import SMALL, assert_refused, run_cli, start_script, strict_lines, wait_for, words

PLAIN = ["--scene", "plain", "--size", 3]
QUICK = words(SMALL | {"network": {"hidden": 12, "memory": "none"}})


def players():
    return [child for child in psutil.Process().children(recursive=True) if "--mlagents-port" in child.cmdline()]


@pytest.mark.long
def test_an_unchanged_trainer_config_learns_to_recall(capsys):
    Path("recall.yaml").write_text(RECALL_YAML.replace("max_steps: 100000", "max_steps: 8000"))
    build()
    flags = ["--run-id", "first", "--no-graphics", "--time-scale", 7, "--seed", 3]
    result = run_cli(capsys, "train", "recall.yaml", "--env", "My Game", *flags, "--env-args", "--size", 32, "-x")
    assert result.status == 0 and "time_horizon" in result.out
    (ledger,) = ledgers()
    assert decisions_to_learn(ledger) < 6000 and ledger["forbidden"] == 0
    assert {"-nographics", "-batchmode"} <= set(ledger["arguments"]) and ledger["arguments"][-3:] == [
        "--size",
        "32",
        "-x",
    ]
    assert ledger["engine"] == {"0": [84, 84], "1": [5], "2": [7], "3": [-1], "4": [60]}
    lines = strict_lines("results/first")
    assert lines[-1]["compilations"] == 1 and 250 < lines[0]["decisions"] < 450  # lives fill a third of 16
    assert Path("results/first/Recall.onnx").is_file() and not players()
    scores = jaxrl.evaluate("results/first", episodes=50)
    assert scores["episodes"] == scores["lives"] == 50 and scores["life_return"] > 0.85


@pytest.mark.long
def test_the_commands_in_the_manual_train_evaluate_and_export_a_build(capsys):
    blocks = manual.read_blocks("unity.md")
    config = next(block.code for block in blocks if "file" in block.directives)
    Path("config.yaml").write_text(config.replace("max_steps: 100000", "max_steps: 300"))
    Path("Builds").mkdir()
    build(name="Builds/Game")
    for line in "".join(block.code for block in blocks if "tested by" in block.directives).splitlines():
        result = run_cli(capsys, *shlex.split(line)[1:])
        assert result.status == 0, (line, result.err)
    assert Path("results/first/Recall.onnx").is_file() and Path("Best.onnx").is_file() and not players()


@pytest.mark.long
def test_every_row_of_every_kind_is_accounted_for_once(monkeypatch):
    monkeypatch.setattr("jaxrl.envs.unity.probe._ENOUGH_LIVES", 10**6)  # so the probe takes all its 64 ticks
    lessons = [{"value": 2, "until": {"progress": 0.5}}, {"uniform": [[5, 6], [7, 8]]}]
    env = {"id": f"unity:{build('--scene', 'zoo', '--size', 2)}", "num_envs": 2, "params": {"height": lessons}}
    run = jaxrl.train(SMALL, env=env, total_steps=1500, network={"memory": "none"})
    accounts, last = ledgers(), run.metrics[-1]

    def total(key):
        """From a rollout before the probe's last message on. Those who decide then are born to the trainer."""
        starts = [(account, account["history"][63 - SMALL["ppo"]["rollout_length"]]) for account in accounts]
        since = sum(account[key] - start.get(key, 0) for account, start in starts)
        return since + sum(start["asking"].get(key, 0) for _, start in starts)

    unanswered = total("decisions") - last["decisions"]  # the last message's, and those whose outcome never came
    assert len(accounts) == 2 and 0 <= unanswered <= 2 * 6 and 0 <= total("births") - last["births"] <= unanswered
    assert (last["deaths"], last["truncations"]) == (total("deaths"), total("truncations"))
    assert last["reward_total"] == total("reward") and last["truncations"] and last["Watcher/decisions"]
    assert not any(account["forbidden"] for account in accounts)
    assert run.metrics[0]["Wander/height"] == 2 and 5 < last["Wander/height"] < 8
    assert {path.name for path in run.dir.glob("*.onnx")} == {"Wanderer.onnx", "Watcher.onnx"}


@pytest.mark.long
def test_groups_play_themselves_through_forced_resets():
    env = {"id": f"unity:{build('--scene', 'duel', '--size', 16)}", "max_episode_ticks": 100}
    network = {"memory": "none", "critic": "team"}
    run = jaxrl.train(
        SMALL, env=env, total_steps=20_000, network=network, self_play=True, **{"ppo.learning_rate": 0.01}
    )
    assert run.metrics[-1]["elo"] > 1200 and run.metrics[-1]["compilations"] == 1 and ledgers()[0]["resets"] > 10
    result = jaxrl.evaluate(run.dir, against="random", episodes=40)
    assert result["episodes"] == 40 and 30 <= result["matches"] <= 40 and result["score"] > 0.65


@pytest.mark.long
def test_a_build_that_crashes_is_restarted_until_the_limit(capsys):
    build(*PLAIN, "--then", "crash", "--after", 150)
    result = run_cli(capsys, "train", "--env", ".", "env.max_restarts=2", *QUICK, "--run-id", "a")
    assert result.status == 1 and result.err.count("It is restarted") == 2 and "NullReferenceException" in result.err
    assert strict_lines("results/a")[-1]["decisions"] > 1000 and Path("results/a/Faulty.onnx").is_file()
    assert Path("results/a/run_logs/Player-0.log").read_text().count("NullReferenceException") == 3


@pytest.mark.parametrize(("how", "status", "said"), [("stop", 0, "Play was stopped"), ("garble", 2, "malformed")])
def test_what_was_learnt_outlives_the_editor(capsys, how, status, said):
    port = free_port()
    with ThreadPoolExecutor() as pool:
        editor = pool.submit(press_play_once_listening, port, *PLAIN, "--then", how, "--after", 150)
        result = run_cli(capsys, "train", "env.id=unity:editor", f"unity.editor_port={port}", *QUICK)
    assert editor.result().wait(30) == 0
    assert result.status == status and "Press Play" in result.err and "--resume" in result.out
    assert said in (result.err if status else result.out) and ("Error" in result.err) == bool(status)
    assert list_checkpoints(Path("runs/editor-1")) and Path("runs/editor-1/Faulty.onnx").is_file()


def press_play_once_listening(port, *arguments):
    import grpc

    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        grpc.channel_ready_future(channel).result(60)
    return press_play(port, *arguments)


@pytest.mark.long
def test_ctrl_c_leaves_a_model_that_can_be_resumed_played_and_replaced(capsys):
    build(*PLAIN)
    run, named = Path("out/b"), ["--results-dir", "out", "--run-id", "b"]
    process = start_script("--env", "My Game.x86_64", *QUICK, *named)
    wait_for(lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size, process)
    process.send_signal(signal.SIGINT)
    assert process.wait(120) == 1 and (run / "Faulty.onnx").is_file() and len(ledgers()) == 1

    more = strict_lines(run)[-1]["decisions"] + 100
    assert_refused(run_cli(capsys, "train", "--env", ".", *named), "--resume", "--force")
    assert run_cli(capsys, "train", f"total_steps={more}", *named, "--resume").status == 0
    lines = strict_lines(run)
    assert lines[-1]["decisions"] >= more

    watch = ["--inference", "env.max_restarts=0", "--env-args", "--then", "stop", "--after", 400]
    assert "life_return" in run_cli(capsys, "train", *named, "--resume", *watch).out and strict_lines(run) == lines

    for mistake, word in [(["--initialize-from", "b"], "would move"), (["ppo.epoch=1"], "ppo.epoch")]:
        assert_refused(run_cli(capsys, "train", "--env", ".", *named, "--force", *mistake), word)
    anew = ["train", "--env", ".", "total_steps=1", *QUICK, *named, "--force", "--initialize-from", "b.old-1"]
    assert "Starting from the weights" in run_cli(capsys, *anew).out
    assert strict_lines("out/b.old-1") == lines and len(strict_lines(run)) == 1


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--scene", "empty_branch"], ["'Faulty'", "size 0", "Behavior Parameters", "Branch 1 Size"]),
        (["--scene", "no_actions"], ["'Faulty'", "no actions", "Continuous Actions"]),
        (["--scene", "no_sensors"], ["'Faulty'", "no observations", "Space Size"]),
        (["--api", "2.0.0"], ["2.0.0", "1.5.0"]),
    ],
)
def test_a_scene_that_cannot_be_trained_gets_a_few_lines(capsys, arguments, named):
    assert_refused(run_cli(capsys, "train", "--env", build(*arguments)), *named)
    assert not players() and not Path("results").exists()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--then", "hang", "--after", 0], "never connected"),
        (["--scene", "empty"], "never asked for a decision"),
        (["--then", "crash", "--after", 0], "exited with status 3 before it connected"),
    ],
)
def test_a_silent_scene_says_how_far_it_got(capsys, arguments, said):
    result = run_cli(capsys, "train", "--env", build(*arguments), "unity.timeout=4")
    assert result.status == 1 and said in result.err and not players()
    assert not _holds_mlagents_run(Path("results/ppo"))  # though it may have left a log


def test_a_wrong_path_a_port_in_use_and_a_stock_run_are_refused(capsys):
    build()
    assert_refused(run_cli(capsys, "train", "--env", "My Gaem"), "no Unity build", "My Game.x86_64")
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert_refused(
            run_cli(capsys, "train", "env.id=unity:editor", f"unity.editor_port={port}"), f"{port} is in use"
        )
    Path("results/theirs/run_logs").mkdir(parents=True)
    assert_refused(run_cli(capsys, "train", "--env", ".", "--run-id", "theirs", "--resume"), "mlagents-learn")


def test_two_runs_find_their_own_ports_on_loopback():
    config = load_config({"env": f"unity:{build(*PLAIN)}", "unity": {"base_port": free_port()}})
    with open_worlds(config), open_worlds(config):
        ports = {int(child.cmdline()[child.cmdline().index("--mlagents-port") + 1]) for child in players()}
        listening = [link.laddr for link in psutil.Process().net_connections() if link.status == "LISTEN"]
    assert len(ports) == 2 and ports == {address.port for address in listening if address.ip.endswith("127.0.0.1")}
