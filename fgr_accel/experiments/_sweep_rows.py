"""A sweep's runs, gathered into the rows of its table."""

import statistics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fgr_accel.data import EXTRA_CORRUPTIONS
from fgr_accel.experiments._methods import METHODS
from fgr_accel.experiments._results import spread
from fgr_accel.experiments._setup import CLEAN

Record = Mapping[str, Any]
Cells = Callable[[str], bool]
DOMAIN = "test_domain"


def shifted(cell: str) -> bool:
    return cell != CLEAN and cell.split("/")[0] not in EXTRA_CORRUPTIONS


def clean(cell: str) -> bool:
    return cell == CLEAN


class Row(NamedTuple):
    """One method, at one value of a scanned setting."""

    method: str
    value: Any
    title: str
    seeds: dict[int, list[Record]]  # a seed's runs: one for each test domain

    def figures(self, metric: str, cells: Cells = shifted) -> dict[int, float]:
        """For each seed, in percent: the mean of the cells' own values."""
        name = metric.removesuffix("_after_temperature")
        part = "test" + metric.removeprefix(name)
        found = {
            seed: [100 * figures[name] for run in runs for cell, figures in run[part].items() if cells(cell)]
            for seed, runs in self.seeds.items()
        }
        return {seed: statistics.fmean(values) for seed, values in found.items() if values}

    def cell(self, metric: str, cells: Cells = shifted) -> str:
        values = list(self.figures(metric, cells).values())
        return spread(values, 2 if metric in ("classwise_ece", "ace") else 1) if values else ""


def rows_of(record: Record) -> list[Row]:
    """A seed counts once all its test domains are finished."""
    averaged = record["varies"] == DOMAIN
    rows: dict[str, Row] = {}
    for run in sorted(record["runs"], key=lambda run: record["config"]["method"].index(run["method"])):
        value = None if averaged else run["variant"]
        shown = " ".join(map(str, value)) if isinstance(value, list) else value
        title = METHODS[run["method"]].title + ("" if value is None else f", {record['varies']} {shown}")
        rows.setdefault(title, Row(run["method"], value, title, {})).seeds.setdefault(run["seed"], []).append(run)
    needed = len(record["variants"]) if averaged else 1
    whole = [row._replace(seeds={s: r for s, r in row.seeds.items() if len(r) == needed}) for row in rows.values()]
    return [row for row in whole if row.seeds]
