"""Pairs of JAX and Flax that cannot work. `.ci/versions` runs some that do."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import ROOT


def with_broken_flax(jax, *command):
    """Ahead of the real ones lie a Flax that fails as it does beside another's JAX, and that JAX's version."""
    Path("flax").mkdir()
    Path("flax/__init__.py").write_text("from jax._src.core import what_has_been_dropped")
    Path(f"jax-{jax}.dist-info").mkdir()
    Path(f"jax-{jax}.dist-info/METADATA").write_text(f"Metadata-Version: 2.1\nName: jax\nVersion: {jax}\n")
    environment = os.environ | {"PYTHONPATH": f"{Path.cwd()}{os.pathsep}{ROOT}"}
    return subprocess.run([sys.executable, *command], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("jax", "wanted"), [("0.11.2", "jax==0.11.2"), ("0.12.2", "jax>=0.7.2,<0.12.2"), ("0.6.2", "jax>=0.7.2,<0.12.2")]
)
def test_the_script_gives_one_message_with_a_command_that_keeps_a_sound_jax(jax, wanted):
    done = with_broken_flax(jax, ROOT / "scripts" / "train.py")
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 2 and jax in done.stderr
    assert done.stderr.endswith(f'{sys.executable} -m pip install --upgrade flax "{wanted}"\n')


def test_a_program_gets_the_same_message():
    done = with_broken_flax("0.11.2", "-c", "import jaxrl; jaxrl.load_policy")
    assert "do not work together" in done.stderr and done.stderr.count("Traceback") == 1
