"""Redraws the tables and plots of the README and docs/results*.md from results/*.json, which the recipes wrote."""

import re
from pathlib import Path

import adapt_results
import natural_results
import traffic_results
import views_results

from fgr_accel._core.files import read_json, write_text
from fgr_accel.experiments._sweeps._report import describe, draw

TABLES = views_results.TABLES | natural_results.TABLES | traffic_results.TABLES | adapt_results.TABLES
PICTURES = views_results.PICTURES
DOCS = Path(__file__).parent.parent / "docs"
SWEEP = re.compile(r"(<!-- from results/(\w+)\.json -->\n).*?(<!-- end -->)", re.DOTALL)
TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def record(name: str) -> dict:
    return read_json(DOCS.parent / "results" / f"{name}.json", "sweep")


def filled(page: str) -> str:
    def sweep(match: re.Match) -> str:
        found = record(match[2])
        return f"{match[1]}\n{describe(found)}\n![{found['title']}](plots/{match[2]}.png)\n\n{match[3]}"

    return TABLE.sub(lambda match: f"{match[1]}\n{TABLES[match[2]]()}\n\n{match[3]}", SWEEP.sub(sweep, page))


if __name__ == "__main__":
    for path in (DOCS.parent / "README.md", *DOCS.glob("results*.md")):
        write_text(path, filled(path.read_text(encoding="utf-8")))
        for _, name, _ in SWEEP.findall(path.read_text(encoding="utf-8")):
            draw(record(name), DOCS / "plots" / f"{name}.png")
    for name, picture in PICTURES.items():
        picture().savefig(DOCS / "plots" / f"{name}.png", dpi=100)
