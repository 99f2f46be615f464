"""A sweep's runs, gathered into the rows of its table."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import scipy.stats

from fgr_accel.data import EXTRA_CORRUPTIONS
from fgr_accel.experiments._methods import method_info
from fgr_accel.experiments._post_hoc_methods import post_hoc_title
from fgr_accel.experiments._results import digits_of, scale_of, spread, tidy_runs
from fgr_accel.experiments._scoring import UNCALIBRATED
from fgr_accel.experiments._task import CLEAN, UNSEEN
from fgr_accel.experiments._tasks import task_class

Record = Mapping[str, Any]  # a sweep's results.json
Selection = Callable[[str], bool]  # chooses test sets by their names


def shifted(test_set: str) -> bool:
    return test_set != CLEAN and test_set.split("/")[0] not in EXTRA_CORRUPTIONS


def clean(test_set: str) -> bool:
    return test_set == CLEAN


@dataclasses.dataclass(frozen=True)
class Row:
    """One method, at one value of a scanned setting.

    Attributes:
        method: The training method's name.
        value: The scanned setting's value, or None.
        title: What the table calls it.
        runs: Its runs: one for each seed and test domain.
        table: Those runs as `tidy_runs` gives them.
        post_hoc: The post-hoc method whose metrics it shows.
    """

    method: str
    value: Any
    title: str
    runs: list[Record]
    table: Any
    post_hoc: str = UNCALIBRATED

    @property
    def seeds(self) -> set[int]:
        return {run["seed"] for run in self.runs}

    def after(self, post_hoc: str) -> "Row":
        return dataclasses.replace(self, post_hoc=post_hoc)

    def by_seed(self, metric: str, test_sets: Selection = shifted) -> Any:
        """A series with each seed's mean over the test sets, in the unit of the tables.

        A metric such as "ece_after_temperature" is that of temperature scaling, whatever `post_hoc` is.
        """
        name = metric.removesuffix("_after_temperature")
        table = self.table[self.table.post_hoc == (self.post_hoc if name == metric else "temperature")]
        table = table[[test_sets(test_set) for test_set in table.test_set]]
        return (scale_of(name) * table[name]).groupby(table.seed).mean()

    def text(self, metric: str, test_sets: Selection = shifted) -> str:
        """The mean and the standard deviation over the seeds."""
        values = self.by_seed(metric, test_sets)
        return spread(values, digits_of(metric.removesuffix("_after_temperature"))) if len(values) else ""


class Sweep:
    """What a grid's record has to show.

    Attributes:
        rows: One for each method and scanned value. A seed counts once all its test domains are finished.
        averages_domains: Whether the setting that varies is a domain, over which each row takes the mean.
        post_hoc_names: The methods that were asked for: those to compare, and a `calibrator` that is not the default.
        unseen_domains: The test sets from other domains, by name.
    """

    def __init__(self, record: Record) -> None:
        self.record, self.config, self.runs = record, record["config"], record["runs"]
        self._task = task_class(self.config["data"])
        self.is_regression = self._task.is_regression
        self.averages_domains = record["varies"] in ("test_domain", "train_domain")
        own = self.config.get("calibrator", "temperature")
        self.post_hoc_names = [*self.config.get("compare", []), *([] if own == "temperature" else [own])]
        self.compares_post_hoc = bool(self.post_hoc_names) or self.is_regression
        names = [test_set for run in self.runs for test_set in run["test"] if test_set.startswith(UNSEEN)]
        self.unseen_domains: dict[str, Selection] = {name.removeprefix(f"{UNSEEN}/"): name.__eq__ for name in names}
        self.rows = list(self._rows())

    def _rows(self) -> Iterator[Row]:
        averaged, varies = self.averages_domains, self.record["varies"]
        groups: dict[tuple[str, str], list[Record]] = {}
        for run in sorted(self.runs, key=lambda run: self.config["method"].index(run["method"])):
            groups.setdefault((run["method"], "" if averaged else repr(run["variant"])), []).append(run)
        for (method, _), runs in groups.items():
            seeds = [run["seed"] for run in runs]
            whole = [run for run in runs if not averaged or seeds.count(run["seed"]) == len(self.record["variants"])]
            value, title = None if averaged else runs[0]["variant"], self._task.title_of(method_info(method))
            if value is not None:
                title += f", {varies} {' '.join(map(str, value)) if isinstance(value, list) else value}"
            if whole:
                yield Row(method, value, title, whole, tidy_runs(whole))

    def compared(self, rows: list[Row]) -> list[Row]:
        """Each row once for each post-hoc method."""
        always = [UNCALIBRATED] if self.is_regression else [UNCALIBRATED, "temperature"]
        lines = []
        for row, name in itertools.product(rows, dict.fromkeys([*always, *self.post_hoc_names])):
            title = f"{row.title}: {post_hoc_title(name)}" if len(rows) > 1 else post_hoc_title(name)
            lines.append(dataclasses.replace(row, post_hoc=name, title=title))
        return lines

    def macro_f1_column(self) -> dict[str, tuple[str, Selection]]:
        """The column for a benchmark that is scored by it, if every run recorded it."""
        recorded = all("macro_f1" in row.table and row.table.macro_f1.notna().all() for row in self.rows)
        return {"Macro F1": ("macro_f1", shifted)} if recorded else {}

    def headline(self) -> str:
        """The metric to plot: a benchmark's own where post-hoc methods are compared on it, and else ECE."""
        has_groups = "worst_group" in list(self.runs[0]["test"].values())[-1]
        return "worst_group" if has_groups and self.compares_post_hoc else "ece"

    def shifted_caption(self) -> str:
        run = self.runs[0]
        if not run["corruptions"]:
            return f"The mean of {len(self.unseen_domains)} unseen test set(s)"
        count = min(filter(None, (self.config["shift_images"], self.config["max_images"])), default=None)
        each = f", of at most {count:,} images each" if count else ""
        return f"The mean of {sum(map(shifted, run['test']))} test sets of {run['corruptions']} corruptions{each}"


def difference(first: Any, second: Any, digits: int = 1) -> str:
    """The mean difference of two series by seed, with its 95% t-interval."""
    first, second = first.align(second, join="inner")
    mean = f"{(first - second).mean():+.{digits}f}"
    if len(first) == 1:
        return mean
    with warnings.catch_warnings(action="ignore"):  # equal differences have no t statistic, but they have an interval
        low, high = scipy.stats.ttest_rel(first, second).confidence_interval()
    if (first - second).nunique() == 1:
        low = high = (first - second).iloc[0]
    return f"{mean} ({low:+.{digits}f} to {high:+.{digits}f})"
