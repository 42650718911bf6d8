"""The notebooks, in real kernels and away from the checkout."""

import sys
import time

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.learning import report
from tests.support.runs import ROOT

NOTEBOOKS = pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)


def outputs_of(path, monkeypatch, sizes=""):
    """`sizes` follows the cell that is tagged `parameters`."""
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin", prepend=":")
    book = nbformat.read(path, 4)
    (cell,) = (own for own in book.cells if "parameters" in own.metadata.get("tags", []))
    cell.source += f"\n{sizes}"
    NotebookClient(book, timeout=600).execute()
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
