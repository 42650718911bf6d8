import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import typer
from flax import nnx

import jaxrl
from jaxrl.cli import app
from jaxrl.config.load import load_config, parse_overrides
from tests.support.runs import ROOT, TINY, examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_references_are_current():
    for file, text in runpy.run_path(ROOT / "scripts" / "references.py")["references"]().items():
        assert (ROOT / "docs" / file).read_text(encoding="utf-8") == text, "run scripts/references.py"


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_configs_and_commands_are_valid(page):
    text, commands = page.read_text(encoding="utf-8"), typer.main.get_command(app).commands
    for config in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        Path("example.yaml").write_text(config, encoding="utf-8")
        load_config("example.yaml")
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        for name, rest in re.findall(r"jaxrl (\w+) ([^#\"\n]*)", block):
            commands[name].make_context(name, shlex.split(rest))
            load_config(None, parse_overrides(own for own in rest.split() if "=" in own and "," not in own))


@pytest.mark.parametrize("page", ["docs/jax-worlds.md", "docs/python-environments.md"])
def test_the_world_on_a_page_keeps_the_contract(page, capsys):
    Path("ledge.py").write_text(examples(page)[0])
    seen = jaxrl.check(env="ledge.py:Ledge")
    assert seen["deaths"] > 0 and seen["truncations"] > 0 and seen["births"] > 4 * seen["episodes"]
    printed = capsys.readouterr()
    assert 0 < float(re.search(r"action_mask forbids (.*)%", printed.out)[1]) < 33 and not printed.err


def test_the_encoder_on_its_page_encodes():
    exec(examples("docs/networks.md")[0], names := {})
    assert names["Lidar"]((7,), nnx.Rngs(0))(np.ones((3, 7))).shape == (3, 32)


@pytest.mark.parametrize("page", ["README.md", "docs/metrics.md", "docs/evaluation.md"])
def test_an_example_that_trains_runs(page, monkeypatch):
    for name in ("train", "sweep"):
        whole = getattr(jaxrl, name)
        monkeypatch.setattr(jaxrl, name, lambda _, whole=whole, **keys: whole(TINY, **keys | {"total_steps": 1}))
    exec(examples(page)[0], {})
    assert list(Path("runs").rglob("meta.json"))


@pytest.mark.long
@pytest.mark.parametrize(
    ("index", "metric"), [(0, "greedy_return"), (1, "signals/Novelty/reward"), (2, "signals/Foresight/loss")]
)
def test_an_extension_works_from_its_own_short_file_and_through_a_resume(index, metric, monkeypatch, capsys):
    text, whole, runs = examples("docs/extending.md")[index], jaxrl.train, []
    Path("mine.py").write_text(text)
    small = {"env.num_envs": 4, "ppo.rollout_length": 32, "ppo.minibatch_size": 64}
    for updates in (5, 20):
        sizes = small | {"total_steps": 128 * updates}
        monkeypatch.setattr(jaxrl, "train", lambda name, sizes=sizes, **keys: runs.append(whole(name, **keys, **sizes)))
        runpy.run_path("mine.py", run_name="__main__")
    assert len(text.splitlines()) < 40 and "Resuming after update 5" in capsys.readouterr().out
    seen = [line[metric] for line in runs[-1].metrics if metric in line]
    assert len(seen) == 4 if index == 0 else seen[-1] < seen[0]


def test_every_metric_is_explained(finished_run):
    text = (ROOT / "docs" / "metrics.md").read_text(encoding="utf-8")
    assert [key for key in finished_run.metrics[-1] if f"`{key}`" not in text] == []
