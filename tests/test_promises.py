"""Programs keep working, and stored runs keep opening."""

import json
import shutil

import numpy as np
import pytest

import jaxrl
from jaxrl.storage.checkpoints import FORMAT_VERSION, open_latest
from tests.support.runs import ROOT
from tests.support.surface import surface

FIXTURES = ROOT / "tests" / "fixtures"


def test_the_public_surface_is_the_promised_one():
    promised, present = set((FIXTURES / "surface.txt").read_text().splitlines()), set(surface())
    assert not promised - present, "programs rely on these"
    assert not present - promised, "promise these in surface.txt, or keep them private"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_acts_as_it_did_and_resumes_whole(version, tmp_path, capsys):
    folder = FIXTURES / f"version_{version}"
    shutil.unpack_archive(folder / "run.zip", "run")
    known = json.loads((folder / "known.json").read_text())
    for source in ("run", folder / "policy.safetensors"):
        policy = jaxrl.load_policy(source)
        actions = [policy.act({0: np.float32(obs)}, deterministic=True)[0].tolist() for obs in known["obs"]]
        assert actions == known["actions"]

    before, stored = jaxrl.Run(tmp_path / "run").metrics, open_latest(tmp_path / "run").meta
    *old, new = jaxrl.train(run_dir="run", resume=True, total_steps=before[-1]["decisions"] + 1).metrics
    assert old == before and "episodes restart" not in capsys.readouterr().out
    assert before[-1].keys() <= new.keys(), "programs rely on the metrics' names"
    assert new["snapshots"] >= stored["league"]["snapshots"] > 1 and new["births"] >= before[-1]["births"]
    assert new["entropy"] == pytest.approx(before[-1]["entropy"], rel=0.2)
