"""The record that says what a metric needs and offers."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from fgr_accel._core.arrays import Array
from fgr_accel._core.tasks import Task
from fgr_accel.metrics._statistics import Statistic
from fgr_accel.metrics._table import Table

Place = Literal["intervals", "domains", "card"]


class Streaming(NamedTuple):
    """How a metric is computed without keeping the rows.

    Attributes:
        sums: an array of a fixed shape for a batch, which may have no rows. Those of all batches are added up.
        value: the metric, from the total of those arrays and the number of rows.
    """

    sums: Callable[[Table], Array]
    value: Callable[[Array, int], float]

    @classmethod
    def mean(cls, values: Callable[[Table], Array]) -> "Streaming":
        """For a metric that is the mean of one value a row."""
        return cls(lambda table: np.array(values(table).sum(), np.float64), lambda total, rows: float(total / rows))


@dataclass(frozen=True, kw_only=True)
class MetricInfo:
    """One metric of `measure`.

    Attributes:
        name: its key in results.
        title: its name in tables and plots.
        meaning: one sentence for a reader who does not know it.
        compute: its value on a table of rows.
        better: which values are good: "lower", "higher", those near "zero" or "one", or "neither".
        percent: whether it is shown as a percentage. It is always stored as a fraction.
        digits: the decimals that it gets in tables of training runs, in the unit in which it is shown.
        bounds: the least and the most that it can be.
        needs_all_scores: whether it needs every class's score, and not only the top label and its confidence.
        of_risks: whether it is a metric of a binary or multi-label task, and not of the top class.
        interval: how it is resampled, or None if it has no interval.
        streaming: how an `Accumulator` adds it up, or None if it needs all rows at once.
        recorded: when the recipe records it: after "every_epoch" and at the end, only "at_end", or "never".
        shown_in: where it appears besides the full list. "intervals" means that the commands work out its interval
            and its paired differences; "domains" is the table by domain; "card" is a checkpoint's card.
    """

    name: str
    title: str
    meaning: str
    compute: Callable[[Table], float]
    better: Literal["lower", "higher", "zero", "one", "neither"] = "lower"
    percent: bool = True
    digits: int = 1
    bounds: tuple[float, float] = (0, 1)
    needs_all_scores: bool = False
    of_risks: bool = False
    interval: Callable[[Table], Statistic] | None = None
    streaming: Streaming | None = None
    recorded: Literal["every_epoch", "at_end", "never"] = "never"
    shown_in: tuple[Place, ...] = ()

    @property
    def scale(self) -> int:
        """The factor from a stored value to the unit in which it is shown."""
        return 100 if self.percent else 1

    @property
    def direction(self) -> str:
        """Which values are better, in words."""
        return {"zero": "nearer 0", "one": "nearer 1", "neither": ""}.get(self.better, self.better)

    def applies_to(self, table: Table) -> bool:
        """Whether the table holds what this metric needs."""
        return self.suits(table.task) and (table.full_scores is not None or not self.needs_all_scores)

    def suits(self, task: Task) -> bool:
        """A binary task has the metrics of both kinds."""
        return task != ("multiclass" if self.of_risks else "multilabel")

    def worst(self, values: Iterable[float]) -> float:
        """The worst of the values."""
        if self.better in ("zero", "one"):
            return max(values, key=lambda value: abs(value - (self.better == "one")))
        return min(values) if self.better == "higher" else max(values)

    def format(self, value: float | None, *, signed: bool = False) -> str:
        """A value as the commands, the report and the cards print it."""
        if value is None or math.isnan(value):
            return "n/a"
        sign = "+" if signed or self.better == "zero" else ""
        return f"{value:{sign}.2%}" if self.percent else f"{value:{sign}.4f}"
