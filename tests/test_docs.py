"""What the manual claims, beyond that its blocks run (test_manual.py) and its links work (the site's build)."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer

import jaxrl
from jaxrl.cli import app
from jaxrl.config.load import load_config, parse_overrides
from tests.support.runs import ROOT, TINY, examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_references_are_current():
    for file, text in runpy.run_path(ROOT / "scripts" / "references.py")["references"]().items():
        assert (ROOT / "docs" / file).read_text(encoding="utf-8") == text, "run scripts/references.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_configs_and_commands_are_valid(page):
    """Also those that nothing runs, because they need hardware or are outside the how-to pages."""
    text, commands = page.read_text(encoding="utf-8"), typer.main.get_command(app).commands
    for config in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        Path("example.yaml").write_text(config, encoding="utf-8")
        load_config("example.yaml")
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        for name, rest in re.findall(r"jaxrl (\w+) ([^#\"\n]*)", block):
            commands[name].make_context(name, shlex.split(rest))
            load_config(None, parse_overrides(own for own in rest.split() if "=" in own and "," not in own))


@pytest.mark.parametrize(
    ("page", "name", "births"), [("docs/jax-worlds.md", "Ledge", 4), ("docs/python-environments.md", "Corridor", 0)]
)
def test_the_world_on_a_page_keeps_the_contract(page, name, births, capsys):
    Path("world.py").write_text(examples(page)[0])
    seen = jaxrl.check(env=f"world.py:{name}")
    assert seen["deaths"] > 0 and seen["truncations"] > 0 and seen["births"] > births * seen["episodes"]
    printed = capsys.readouterr()
    assert 0 < float(re.search(r"action_mask forbids (.*)%", printed.out)[1]) < 33 and not printed.err


@pytest.mark.parametrize("page", ["README.md", "docs/metrics.md"])
def test_an_example_that_trains_runs(page, monkeypatch):
    whole = jaxrl.train
    monkeypatch.setattr(jaxrl, "train", lambda _, **keys: whole(TINY, **keys | {"total_steps": 1}))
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
