import re
import runpy
from pathlib import Path

import pytest

import jaxrl
from tests.support.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_config_reference_is_current():
    reference = runpy.run_path(ROOT / "scripts" / "config_reference.py")["reference"]
    assert (ROOT / "docs" / "config.md").read_text(encoding="utf-8") == reference()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_world_on_the_contract_page_keeps_the_contract():
    text = (ROOT / "docs" / "contract.md").read_text(encoding="utf-8")
    Path("ledge.py").write_text(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    seen = jaxrl.check(env="ledge.py:Ledge")
    assert seen["deaths"] > 0 and seen["truncations"] > 0 and seen["births"] > 4 * seen["episodes"]


def test_every_metric_is_explained(finished_run):
    text = (ROOT / "docs" / "metrics.md").read_text(encoding="utf-8")
    assert [key for key in finished_run.metrics[-1] if f"`{key}`" not in text] == []
