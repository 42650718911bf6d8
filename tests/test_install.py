"""Installing away from the checkout. Run with `pytest -m slow`; JAXRL_TEST_PYTHONS lists the interpreters."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import ROOT, strict_lines

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("python", os.environ.get("JAXRL_TEST_PYTHONS", sys.executable).split(os.pathsep))
@pytest.mark.parametrize("source", ["checkout", "wheel", "git"])
def test_an_installed_jaxrl_trains_a_shipped_config(python, source):
    def run(*command):
        subprocess.run([str(word) for word in command], check=True)

    run(python, "-m", "venv", "venv")
    requirement = f"--editable={ROOT}[onnx]" if source == "checkout" else f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("venv/bin/pip", "wheel", "--quiet", "--no-deps", ROOT)
        requirement = next(Path().glob("jaxrl-*.whl"))
    run("venv/bin/pip", "install", "--quiet", requirement)
    run("venv/bin/jaxrl", "train", "walk", "--run-dir", "run")
    assert strict_lines("run")[-1]["success_rate"] > 0.95
