import re
import runpy

import pytest

from tests.helpers import ROOT

PAGES = sorted(ROOT.glob("docs/*.md"))


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda p: p.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/results*.md")), ids=lambda page: page.name)
def test_results_are_those_of_the_committed_files(page):
    filled = runpy.run_path(str(ROOT / "docs" / "fill_results.py"))["filled"]
    assert filled(page.read_text()) == page.read_text(), "run `make results`"
