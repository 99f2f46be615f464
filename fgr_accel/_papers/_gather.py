"""A sweep's runs, gathered into the rows of its table."""

import statistics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import scipy.stats

from fgr_accel.data import EXTRA_CORRUPTIONS
from fgr_accel.experiments import CLEAN, METHODS, UNSEEN, spread, title

Record = Mapping[str, Any]
Cells = Callable[[str], bool]
DOMAINS = ("test_domain", "train_domain")
DIGITS = {"classwise_ece": 2, "ace": 2, "tpcr": 2, "nll": 3, "brier": 3, "mse": 3}
_PARTS = {"none": "test", "temperature": "test_after_temperature"}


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
    post_hoc: str = "none"

    def figures(self, metric: str, cells: Cells = shifted) -> dict[int, float]:
        """For each seed: the mean of the cells' own values, in percent but for NLL and Brier."""
        name = metric.removesuffix("_after_temperature")
        after, unit = self.post_hoc if name == metric else "temperature", 1 if name in ("nll", "brier", "mse") else 100

        def part(run: Record) -> Any:
            return run[_PARTS[after]] if after in _PARTS else run["post_hoc"][after]

        found = {
            seed: [unit * figures[name] for run in runs for cell, figures in part(run).items() if cells(cell)]
            for seed, runs in self.seeds.items()
        }
        return {seed: statistics.fmean(values) for seed, values in found.items() if values}

    def cell(self, metric: str, cells: Cells = shifted) -> str:
        values = list(self.figures(metric, cells).values())
        return spread(values, DIGITS.get(metric, 1)) if values else ""


def rows_of(record: Record) -> list[Row]:
    """A seed counts once all its test domains are finished."""
    averaged = record["varies"] in DOMAINS
    rows: dict[str, Row] = {}
    for run in sorted(record["runs"], key=lambda run: record["config"]["method"].index(run["method"])):
        value = None if averaged else run["variant"]
        shown = " ".join(map(str, value)) if isinstance(value, list) else value
        regression = run["method"] == "ce" and "mse" in run["test"][CLEAN]
        title = ("Squared error" if regression else METHODS[run["method"]].title) + (
            "" if value is None else f", {record['varies']} {shown}"
        )
        rows.setdefault(title, Row(run["method"], value, title, {})).seeds.setdefault(run["seed"], []).append(run)
    needed = len(record["variants"]) if averaged else 1
    whole = [row._replace(seeds={s: r for s, r in row.seeds.items() if len(r) == needed}) for row in rows.values()]
    return [row for row in whole if row.seeds]


def compared(record: Record, rows: list[Row]) -> list[Row]:
    """Each row once for each post-hoc method."""
    names = dict.fromkeys(
        ["none", *["temperature"] * ("test_after_temperature" in record["runs"][0]), *record["config"]["compare"]]
    )
    prefix = len(rows) > 1
    return [
        row._replace(post_hoc=name, title=f"{row.title}: " * prefix + title(name)) for row in rows for name in names
    ]


def headline(record: Record) -> str:
    """The figure to plot: a benchmark's own where post-hoc methods are compared on it, and else ECE."""
    own = record["config"].get("compare") and "worst_group" in list(record["runs"][0]["test"].values())[-1]
    return "worst_group" if own else "ece"


def domain_cells(record: Record) -> dict[str, Cells]:
    names = [cell for run in record["runs"] for cell in run["test"] if cell.startswith(UNSEEN)]
    return {name.removeprefix(f"{UNSEEN}/"): name.__eq__ for name in names}


def shifted_caption(record: Record) -> str:
    run, config = record["runs"][0], record["config"]
    if not run["corruptions"]:
        return f"The mean of {len(domain_cells(record))} unseen test set(s)"
    count = min(filter(None, (config["shift_images"], config["max_images"])), default=None)
    each = f", of at most {count:,} images each" if count else ""
    return f"The mean of {sum(map(shifted, run['test']))} cells of {run['corruptions']} corruptions{each}"


def difference(first: Mapping[int, float], second: Mapping[int, float], digits: int = 1) -> str:
    """The mean of the differences seed by seed, with its 95% t-interval."""
    values = [first[seed] - second[seed] for seed in first.keys() & second.keys()]
    mean = statistics.fmean(values)
    if len(values) == 1:
        return f"{mean:+.{digits}f}"
    half = scipy.stats.t.ppf(0.975, len(values) - 1) * statistics.stdev(values) / len(values) ** 0.5
    return f"{mean:+.{digits}f} ({mean - half:+.{digits}f} to {mean + half:+.{digits}f})"
