"""What a command does before its first update: it splits the CPU, and takes its programs from the disk."""

import os
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.runtime import programs
from jaxrl.runtime.cores import usable_cores
from tests.support.runs import PER_UPDATE, TINY, start_script, strict_lines, without_clocks, words

WORLD = """
import jax.numpy as jnp, numpy as np
from pathlib import Path
from jaxrl.envs.builtin.walk import Walk

class Paid(Walk):
    def step(self, *arguments):
        state, step = super().step(*arguments)
        return state, step.replace(reward=jnp.asarray(np.load(Path(__file__).with_name("pay.npy")))[state_index(step)])

def state_index(step):
    return 2500 + (step.obs[:, 0] > 9)
"""


@pytest.mark.long
def test_a_kept_program_is_used_again_and_never_for_a_changed_world(tmp_path, caplog):
    compilations = []

    def note(line):
        compilations.append(caplog.text.count("Compiling jit("))

    def pay_per_decision(pay):
        np.save("pay.npy", np.where(np.arange(5000) == 2500, pay, 0).astype(np.float32))
        with mock.patch.object(programs, "_traced", wraps=programs._traced) as traced:
            keys = {"env.id": "paid.py:Paid", "eval.every": 1, "eval.episodes": 3}
            line, _ = jaxrl.train(TINY, total_steps=PER_UPDATE + 1, callback=note, **keys).metrics
        assert (line["eval/episode_return"] > 0) == (pay > 0)
        assert line["compilations"] == 1 and compilations[-1] == compilations[-2] > 0
        return round(line["reward_total"] / PER_UPDATE), traced.call_count

    Path("paid.py").write_text(WORLD)
    with mock.patch.object(programs, "programs_folder", return_value=tmp_path / "traced"), jax.log_compiles():
        (first, traced), again, changed = map(pay_per_decision, (10, 10, 0))
        assert first >= 10 and traced == 4 and again == (first, 0) and changed == (0, 4)
        for path in Path("traced").iterdir():
            path.write_bytes(path.read_bytes()[:-9])
        assert pay_per_decision(0) == (0, 4)


@pytest.mark.long
@pytest.mark.skipif(usable_cores() < 2, reason="it needs two cores")
def test_a_run_takes_the_cores_and_is_the_same_each_time():
    def lines(folder, *keys):
        config = TINY | {"total_steps": 2 * PER_UPDATE, "network": {"hidden": 12, "memory": "mingru"}}
        rows = ["ppo.minibatch_size=256", "ppo.sequence_length=32"]
        untold = {key: value for key, value in os.environ.items() if key != "JAX_NUM_CPU_DEVICES"}
        process = start_script(*words(config), *rows, *keys, "--run-dir", folder, env=untold)
        assert not process.communicate()[1] and process.returncode == 0
        return without_clocks(strict_lines(folder))

    first = lines("first")
    assert first[-1]["devices"] == 2 and first == lines("again")
    assert lines("alone", "devices=1")[-1]["devices"] == 1


@pytest.mark.parametrize(
    ("listing", "files"),
    [("0::/job", {"job/cpu.max": "150000 100000"}), ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "50000"})],
)
def test_a_container_s_quota_limits_the_cores(tmp_path, listing, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in (files | {"cpu/cpu.cfs_period_us": "100000"}).items()}
    for name, text in (files | {"proc/self/cgroup": listing}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert usable_cores(tmp_path) == 1
