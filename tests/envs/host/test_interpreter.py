"""`env.python`, with a real second interpreter. `.ci/versions` names one with old libraries as JAXRL_TEST_PYTHON."""

import os
import shutil
import venv
from importlib.util import find_spec
from pathlib import Path

import chex
import psutil
import pytest
from PIL import Image

import jaxrl
from tests.support import simulator
from tests.support.host import drive, started, totals
from tests.support.runs import SMALL, run_cli

_PACKAGES = ("numpy", "gymnasium", "gym", "gym_notices", "cloudpickle", "typing_extensions", "farama_notifications")


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """An environment that has NumPy, Gymnasium and gym, and neither jaxrl nor JAX."""
    if given := os.environ.get("JAXRL_TEST_PYTHON"):
        return given
    home = tmp_path_factory.mktemp("guest") / "sim vénv"
    venv.create(home, symlinks=True)
    for spec in filter(None, map(find_spec, _PACKAGES)):
        source = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
        (next(home.glob("lib/*/site-packages")) / source.name).symlink_to(source)
    return str(home / "bin" / "python")


@pytest.fixture(autouse=True)
def no_process_is_left(in_empty_folder):
    shutil.copy(simulator.__file__, "sim.py")
    yield
    assert not [child for child in psutil.Process().children(True) if "adapters.guest" in " ".join(child.cmdline())]


def direct(python, **env_keys):
    """Without a worker, which takes seconds to start."""
    return {"env_keys": {"python": python} | env_keys, "is_only_played": True}


@pytest.mark.parametrize("name", ["Corridor", "Duel"])
def test_a_worker_writes_the_same_ticks_as_in_the_trainers_interpreter(python, name, capfd):
    runs = []
    for interpreter in (None, python):
        with started(f"sim.py:{name}", env_keys={"python": interpreter, "num_envs": 1}) as worlds:
            runs.append(drive(worlds, 13))
            worlds.infos.file(0, range(1), None)
            runs.append([info.numbers for info in worlds.last_infos()])
        printed = capfd.readouterr()
    chex.assert_trees_all_equal(runs[0], runs[2])
    assert [numbers | {"has_jax": 1} for numbers in runs[1]] == [numbers | {"has_jax": 1} for numbers in runs[3]]
    assert runs[3] and not any(numbers.get("has_jax") for numbers in runs[3])
    assert "A banner" in printed.err and not printed.out


def test_the_old_gym_and_a_vectorised_environment_count_as_they_should(python):
    assert totals("sim.py:old_gym", 8, **direct(python)) == {
        "decisions": 8, "reward": 8, "deaths": 0, "truncations": 2, "episodes": 2
    }  # fmt: skip
    counted = totals("sim.py:vector", 9, env_keys={"python": python})
    assert counted["decisions"] == counted["reward"] in (24, 27)  # newer releases reset in a step of its own
    assert counted["episodes"] == counted["deaths"] + counted["truncations"] == 6
    counted = totals("gymnasium:CartPole-v1", 60, **direct(python))
    assert counted["decisions"] == counted["reward"] == 60 and counted["deaths"]


@pytest.mark.skipif("JAXRL_TEST_PYTHON" not in os.environ, reason="needs an old PettingZoo")
@pytest.mark.parametrize(("takes_turns", "ticks"), [(False, 6), (True, 12)])
def test_an_old_pettingzoo_counts_as_it_should(python, takes_turns, ticks):
    counted = totals("sim.py:old_pettingzoo", ticks, **direct(python, kwargs={"takes_turns": takes_turns}))
    assert counted == {"decisions": 12, "reward": 12, "deaths": 4, "truncations": 0, "episodes": 2}


@pytest.mark.parametrize(
    ("overrides", "status", "said"),
    [
        (["env.python=no-venv/bin/python"], 2, "env.python: no-venv/bin/python does not exist"),
        (["env.python=sim.py"], 2, "sim.py is not a Python interpreter"),
        (["env.id=flatland.envs:make"], 2, "bin/python, there is no module 'flatland.envs'"),
        (["env.id=sim.py:Coridor"], 2, "Did you mean 'Corridor'?"),
        (["env.id=arena"], 2, "env.python is for a Python environment"),
        (["env.kwargs.lenght=3"], 2, "takes no 'lenght'"),
        (["env.id=missing.py:make"], 1, "ModuleNotFoundError: No module named 'jax'"),
        (["env.kwargs.fail=raise"], 1, "KeyError: 'orc'"),
    ],
)
def test_each_mistake_is_named(python, overrides, status, said, capsys):
    Path("missing.py").write_text("import jax")
    result = run_cli(capsys, "check", "env.id=sim.py:Corridor", f"env.python={python}", *overrides)
    assert result.status == status and said in result.err
    files = [line for line in result.err.splitlines() if line.startswith("  File")]
    assert bool(files) == (status == 1) and all("sim.py" in line or "missing.py" in line for line in files)


def test_an_interpreter_without_numpy_or_with_a_talkative_script_around_it(python, capfd):
    venv.create("empty", symlinks=True)
    with pytest.raises(jaxrl.ConfigError, match="exited with status 1 as it started"):
        totals("sim.py:Corridor", 1, **direct("empty"))
    assert "It has no NumPy" in capfd.readouterr().err
    Path("activate").write_text(f'#!/bin/sh\nprintf "Activating"\nexec "{python}" "$@"\n')
    Path("activate").chmod(0o755)
    assert totals("sim.py:Corridor", 4, **direct("activate"))["reward"] == 4


def test_a_version_clash_shows_the_way_out(capsys):
    result = run_cli(capsys, "check", "env.id=sim.py:needs_old_numpy")
    assert result.status == 1 and "np.float_" in result.err and "env.python=" in result.err


@pytest.mark.long
@pytest.mark.parametrize(("fail", "named"), [("exit", "exited with status 3"), ("hang", "no answer for 2 s")])
def test_a_simulator_that_dies_or_hangs_is_restarted(python, fail, named, capsys):
    kwargs = {"fail": fail, "once": str(Path("failed").absolute())}
    with started("sim.py:Corridor", env_keys={"python": python, "kwargs": kwargs, "worker_timeout": 2}) as worlds:
        assert drive(worlds, 9)[-1].world.done
    assert named in capsys.readouterr().err


@pytest.mark.long
def test_every_command_works_from_another_folder_with_wrappers_and_lessons(python, monkeypatch):
    lessons = [{"value": 1, "until": {"progress": 0.25}}, {"value": 3}]
    env = {"id": "sim.py:Corridor", "python": os.path.relpath(python), "wrappers": "sim.py:Doubled"}
    keys = SMALL | {"env.params.pay": lessons}
    run = jaxrl.train({"env": env}, run_dir="run", **keys | {"total_steps": 600})
    assert run.metrics[0]["life_return"] == 8 and run.metrics[-1]["life_return"] == 24
    assert run.metrics[-1]["ticks"] == 4 and run.metrics[-1]["has_jax"] == 0
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert jaxrl.train(run_dir=run.dir, resume=True, total_steps=800).metrics[-1]["decisions"] >= 800
    result = jaxrl.evaluate(run.dir, episodes=5, records="lives.csv")
    assert result["episode_return"] == 24 and result["fixed_cases"]
    jaxrl.record(run.dir, "decisions.csv", episodes=2)
    assert len(Path("decisions.csv").read_text().splitlines()) == 1 + 8
    jaxrl.play(run.dir, "film.gif")
    assert Image.open("film.gif").n_frames >= 4
