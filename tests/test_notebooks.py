"""The notebooks, in real kernels and away from the checkout."""

import json
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.learning import report
from tests.support.runs import ROOT

NOTEBOOKS = pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)


def outputs_of(path, monkeypatch, sizes="", prefix=sys.prefix):
    """`sizes` follows the cell that is tagged `parameters`."""
    monkeypatch.setenv("PATH", f"{prefix}/bin", prepend=":")
    book = nbformat.read(path, 4)
    (cell,) = (own for own in book.cells if "parameters" in own.metadata.get("tags", []))
    cell.source += f"\n{sizes}"
    NotebookClient(book, timeout=600, kernel_name="python3" if prefix == sys.prefix else "other").execute()
    nbformat.write(book, "executed.ipynb")
    return [output for cell in book.cells for output in cell.get("outputs", [])]


def assert_complete(outputs):
    shown = [own.get("data", {}) for own in outputs]
    assert any("100%" in own.get("text/html", "") and "<polyline" in own["text/html"] for own in shown)
    assert any("image/png" in own for own in shown)
    assert not [own.text for own in outputs if own.get("name") == "stderr"]


@NOTEBOOKS
@pytest.mark.long
def test_a_notebook_runs_at_a_small_size(path, monkeypatch):
    assert_complete(outputs_of(path, monkeypatch, "WORLDS, STEPS = 4, 2000"))


@NOTEBOOKS
@pytest.mark.slow
def test_a_notebook_runs_as_it_is(path, monkeypatch):
    started = time.monotonic()
    assert_complete(outputs_of(path, monkeypatch))
    report(path.stem, seconds=time.monotonic() - started)


@NOTEBOOKS
@pytest.mark.slow
def test_a_notebook_installs_jaxrl_among_colabs_packages_and_leaves_the_kernels_alone(path, monkeypatch):
    def pip(*arguments):
        return subprocess.run(["colab/bin/pip", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout

    monkeypatch.setenv("PYENV_VERSION", "3.13")
    subprocess.run(["python3.13", "-m", "venv", "colab"], check=True)
    pip("install", "--no-deps", "-r", ROOT / "tests" / "fixtures" / "colab.txt")
    pip("wheel", "--no-deps", ROOT)
    before, prefix = set(pip("freeze").split()), Path("colab").absolute()
    kernel = {"argv": [f"{prefix}/bin/python", "-m", "ipykernel_launcher", "-f", "{connection_file}"]}
    Path("kernels/other").mkdir(parents=True)
    Path("kernels/other/kernel.json").write_text(json.dumps(kernel))
    monkeypatch.setenv("JUPYTER_PATH", str(Path.cwd()))
    assert_complete(outputs_of(path, monkeypatch, "WORLDS, STEPS = 4, 2000", prefix))
    assert {own.partition("==")[0] for own in before - set(pip("freeze").split())} <= {"absl-py", "toolz"}


@NOTEBOOKS
@pytest.mark.parametrize("is_clone", [True, False])
def test_a_folder_called_jaxrl_is_not_taken_for_the_package(path, is_clone):
    Path("jaxrl/jaxrl").mkdir(parents=True)
    if is_clone:
        Path("jaxrl/pyproject.toml").touch()
    Path("pip.py").write_text("import sys; open('asked', 'w').write(' '.join(sys.argv))")  # in place of the real one
    cell = next(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
    done = subprocess.run([sys.executable, "-S", "-E", "-c", cell], capture_output=True, text=True)
    if is_clone:
        assert f" @ {Path('jaxrl').resolve().as_uri()} " in Path("asked").read_text()
    else:
        assert "AssertionError: Set SOURCE" in done.stderr


@NOTEBOOKS
def test_a_plain_install_gets_the_packages_that_a_notebook_needs(path):
    Path("jaxrl").mkdir()
    Path("jaxrl/__init__.py").touch()
    Path("pip.py").write_text("import sys; open('asked', 'w').write(' '.join(sys.argv[1:-2]))")
    cell = next(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
    subprocess.run([sys.executable, "-S", "-E", "-c", cell], check=True)
    asked = Path("asked").read_text().removeprefix("install --quiet ") if Path("asked").exists() else None
    assert asked == {"1": "onnx onnxruntime", "2": None, "3": "pettingzoo", "4": "pettingzoo"}[path.name[0]]
