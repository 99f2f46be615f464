import re
import runpy

import pytest

from tests.helpers import ROOT

PAGES = {str(path.relative_to(ROOT)): path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("docs/**/*.md"))}
NUMBER = re.compile(r"-?\d+\.\d*(?:e-?\d+)?")


def words_and_numbers(text):
    return NUMBER.sub("#", text).split(), [float(number) for number in NUMBER.findall(text)]


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if "```python" in page])
def test_each_example_prints_what_its_page_shows(name):
    """Numbers may differ a little, as they do between processors."""
    examples = runpy.run_path(str(ROOT / "tools" / "fill_examples.py"))
    shown = [text for _, _, text in examples["EXAMPLE"].findall(PAGES[name])]
    assert any(shown)
    for printed, expected in zip(examples["outputs"](PAGES[name]), shown, strict=True):
        (words, numbers), (expected_words, expected_numbers) = map(words_and_numbers, (printed, expected))
        assert words == expected_words, "run `make examples`"
        assert numbers == pytest.approx(expected_numbers, rel=0.02, abs=0.002), "run `make examples`"


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]+))?\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        if not path.exists():
            broken.append(target)
        elif anchor and path.name != "api.md":  # the site's build checks those
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            if anchor not in {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}:
                broken.append(f"{target}#{anchor}")
    assert broken == []


@pytest.mark.parametrize("page", [ROOT / "README.md", *ROOT.glob("docs/results*.md")], ids=lambda page: page.name)
def test_results_are_those_of_the_committed_files(page, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    filled, text = runpy.run_path(str(ROOT / "tools" / "fill_results.py"))["filled"], page.read_text(encoding="utf-8")
    assert filled(text) == text, "run `make results`"
