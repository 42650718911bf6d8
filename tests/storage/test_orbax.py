"""The arrays of a checkpoint, which Orbax writes and restores."""

import shutil
import subprocess
import sys
from pathlib import Path

import chex
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.storage import orbax_arrays
from jaxrl.storage.checkpoints import Checkpoint, list_checkpoints, open_latest
from jaxrl.storage.policies import read_policies
from jaxrl.storage.state_dict import from_state_dict, to_state_dict
from tests.support.runs import examples


def round_trip(arrays, folder=Path("item")):
    orbax_arrays.write(folder, arrays)
    return orbax_arrays.read(folder)


def run_python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_the_manuals_example_opens_a_checkpoint_without_jaxrl(finished_run):
    shutil.copytree(finished_run.dir, "runs/mine")
    printed = run_python("import sys; sys.modules['jaxrl'] = None\n" + examples("docs/formats.md")[0] + "print(policy)")
    kernel = open_latest(finished_run.dir).read("policy")["agent/params/actor/output/kernel"]
    assert printed.startswith(str(kernel.shape)) and repr(kernel) in printed


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, np.complex64, jnp.bfloat16, jnp.int4])
def test_arrays_of_any_type_and_order_come_back(dtype):
    arrays = {"a:b/c": np.arange(6).reshape(2, 3).astype(dtype).T, "one": np.ones((), dtype), "0": np.zeros(2, dtype)}
    chex.assert_trees_all_equal(round_trip(arrays), arrays, strict=True)


def test_arrays_of_size_0_come_back():
    tree = {"empty": np.zeros((3, 0), np.float32), "full": np.ones(1)}
    chex.assert_trees_all_equal(from_state_dict(tree, round_trip(to_state_dict(tree))), tree, strict=True)


def test_any_names_come_back():
    clashing = ["a", "a/b", "a/b/c", "x/y", "x.y", "x%2Fy", "p.q/r", "p/q.r"]
    odd = ["e//f", "/g", "h/", "..", "i/../j", "0/1", "k/.zarray", "Zoë [1]?team=0/'\"\n\0\\", "l" * 5000]
    arrays = {name: np.array(index) for index, name in enumerate(clashing + odd)}
    assert round_trip(arrays) == arrays


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse some of these names")
@pytest.mark.parametrize("name", ["run [1]", "a*?", "ü %20#", "back\\slash", "not utf-8 \udcff"])
def test_any_folder_can_be_written(name):
    Path(name).mkdir()
    assert round_trip({"a/b": np.array(7)}, Path(name) / "item") == {"a/b": 7}
    assert [path.name for path in Path().iterdir()] == [name]


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
def test_failures_raise_one_error_print_nothing_and_leave_logging_alone():
    printed = run_python("""
import logging, resource, shutil, time, numpy as np
from pathlib import Path
from jaxrl.storage import orbax_arrays

orbax_arrays.import_in_background()
arrays = {f"a/{index}": np.random.default_rng(index).random(500) for index in range(100)}
orbax_arrays.write(Path("pruned"), arrays)
shutil.rmtree("pruned/ocdbt.process_0")
try:
    orbax_arrays.read(Path("pruned"))
except OSError:
    print("unreadable")
for room in (0, 3000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    try:
        orbax_arrays.write(Path(f"full {room}"), arrays)
    except OSError as error:
        print(error.strerror)
time.sleep(0.3)
print(logging.root.handlers)
""")
    assert printed.splitlines() == ["unreadable", "File too large", "File too large", "[]"]


def test_a_checkpoint_that_is_pruned_while_it_is_read_gives_way_to_the_newest(run_copy, monkeypatch):
    read, pruned = Checkpoint.read, list_checkpoints(run_copy)[-1]

    def prune_and_read(checkpoint, item):
        if pruned.exists():
            pruned.rename(pruned.with_name("000011"))
        return read(checkpoint, item)

    monkeypatch.setattr(Checkpoint, "read", prune_and_read)
    assert read_policies(run_copy, best=False)[0].path.name == "000011"


def test_arrays_that_cannot_be_read_give_a_message(run_copy):
    checkpoint = open_latest(run_copy)
    (checkpoint.path / "policy" / "manifest.ocdbt").write_bytes(b"damaged")
    with pytest.raises(jaxrl.ConfigError, match="Cannot read"):
        checkpoint.read("policy")
