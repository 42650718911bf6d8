"""Every code block of the tutorial and the how-to pages. `support/manual.py` says how they are run."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import jaxrl
from tests.support import manual
from tests.support.builds import free_port

HOW_TO = "install jax-worlds python-environments environments unity networks self-play costs imitation runs evaluation"
PAGES = pytest.mark.parametrize("page", ["tutorial", *HOW_TO.split(), "accelerators", "extending"])


@PAGES
def test_the_directives_are_valid(page):
    assert manual.read_blocks(f"{page}.md")


@PAGES
@pytest.mark.long
def test_the_blocks_run(page, monkeypatch):
    manual.shrink(monkeypatch)
    manual.run_page(f"{page}.md", monkeypatch)


@pytest.mark.slow
def test_the_tutorial_learns_as_it_is_written(monkeypatch):
    names = manual.run_page("tutorial.md", monkeypatch)
    trained, at_random = jaxrl.compare(["runs/mine", "random"], seed=1)["players"].values()
    assert trained["episode_return"] > 400 > 100 > at_random["episode_return"]
    assert names["actions"].keys() == {"ada", "bo", "cy", "di"} and names["episode_return"] > 390  # by onnxruntime
    names["policy"].forget_all()
    observations = {"ada": [0.0], "bo": [0.0], "cy": [7.0]}
    assert names["policy"].act(observations, names["masks"], deterministic=True) == {"ada": 2, "bo": 1, "cy": 0}


@pytest.mark.slow
def test_a_world_trains_in_its_own_interpreter(request):
    for block in manual.read_blocks("python-environments.md"):
        if "file" in block.directives:
            manual.run_block(block, {})
        elif block.directives.get("tested by", "").endswith(request.node.name):
            manual.run_block(replace(block, directives={}), {})
    (run,) = Path("runs").iterdir()
    assert jaxrl.Run(run).metrics[-1]["success_rate"] > 0.95


@pytest.mark.long
def test_two_processes_start_as_the_manual_says(request, monkeypatch):
    """In processes of their own, since the runner would start one after the other."""
    blocks = manual.read_blocks("accelerators.md")
    (code,) = (block.code for block in blocks if block.directives.get("tested by", "").endswith(request.node.name))
    code = code.replace(":7000", f":{free_port()}").replace("walk", "walk total_steps=2000 env.num_envs=4")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    subprocess.run(["bash", "-e", "-c", code], check=True, timeout=240)
    last = jaxrl.Run(Path("runs/two")).metrics[-1]
    assert last["devices"] == 2 and last["decisions"] >= 2000


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("<!-- skip: slow -->\n```sh\ntrue\n```", "unknown directive"),
        ("<!-- needs: a GPU -->\n\n```sh\ntrue\n```", "not part of a block"),
        ("<!-- tested by: tests/test_manual.py::test_nothing -->\n```sh\ntrue\n```", "no test"),
        ("```\ntrue\n```", "cannot run"),
        ("```sh\nfalse\ntrue\n```", "failed"),
        ("```sh\njaxrl train no_such_key=1 | cat\ntrue\n```", "failed"),
        ("<!-- file: a.py -->\n```python\nraise SystemExit(3)\n```\n```sh\npython a.py\n```", "failed"),
        ("```python\nx = 1\n```\n```python\nassert x == 2, 'seen'\n```", "seen"),
    ],
)
def test_a_wrong_block_fails(text, problem, monkeypatch):
    monkeypatch.setattr(manual, "DOCS", Path.cwd())
    Path("page.md").write_text(text)
    with pytest.raises(AssertionError, match=problem):
        manual.run_page("page.md", monkeypatch)
