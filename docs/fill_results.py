"""Redraws the tables and plots of docs/results*.md from results/*.json, which `recipes/reproduce.py` wrote."""

import re
from pathlib import Path

from fgr_accel._core.files import read_json, write_text
from fgr_accel._papers import describe, draw

DOCS = Path(__file__).parent
BLOCK = re.compile(r"(<!-- from results/(\w+)\.json -->\n).*?(<!-- end -->)", re.DOTALL)


def record(name: str) -> dict:
    return read_json(DOCS.parent / "results" / f"{name}.json", "sweep")


def filled(page: str) -> str:
    def block(match: re.Match) -> str:
        own = record(match[2])
        return f"{match[1]}\n{describe(own)}\n![{own['title']}](plots/{match[2]}.png)\n\n{match[3]}"

    return BLOCK.sub(block, page)


if __name__ == "__main__":
    for path in DOCS.glob("results*.md"):
        write_text(path, filled(path.read_text(encoding="utf-8")))
        for _, name, _ in BLOCK.findall(path.read_text(encoding="utf-8")):
            draw(record(name), DOCS / "plots" / f"{name}.png")
