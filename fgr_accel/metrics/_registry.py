"""One record for each metric of `measure`: how it is computed, resampled, streamed and shown."""

import difflib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

import numpy as np

from fgr_accel._core.arrays import Array
from fgr_accel._core.tasks import Label, Task, check_task
from fgr_accel.metrics import _risk, _statistics
from fgr_accel.metrics._bins import Bins, mass_edges, width_edges
from fgr_accel.metrics._full_scores import ace_of, classwise_error
from fgr_accel.metrics._statistics import Statistic
from fgr_accel.metrics._table import Table
from fgr_accel.metrics._top_label import adaptive_ece, aurc, debiased_ece, error_auroc, mmce, smooth_ece

Place = Literal["intervals", "domains", "card"]


class Streaming(NamedTuple):
    """How a metric is computed without keeping the samples.

    Attributes:
        sums: an array of a fixed shape for a batch, which may have no samples. Those of all batches are added up.
        value: the metric, from the total of those arrays and the number of samples.
    """

    sums: Callable[[Table], Array]
    value: Callable[[Array, int], float]

    @classmethod
    def mean(cls, values: Callable[[Table], Array]) -> "Streaming":
        """For a metric that is the mean of one value a sample."""
        return cls(lambda table: np.array(values(table).sum(), np.float64), lambda total, rows: float(total / rows))


@dataclass(frozen=True, kw_only=True)
class MetricInfo:
    """One metric of `measure`.

    Attributes:
        name: its key in results.
        title: its name in tables and plots.
        meaning: one sentence for a reader who does not know it.
        compute: its value on a table of samples.
        better: which values are good: "lower", "higher", those near "zero" or "one", or "neither".
        percent: whether it is shown as a percentage. It is always stored as a fraction.
        digits: the decimals that it gets in tables of training runs, in the unit in which it is shown.
        bounds: the least and the most that it can be.
        needs_all_scores: whether it needs every class's score, and not only the top label and its confidence.
        of_risks: whether it is a metric of a binary or multi-label task, and not of the top class.
        interval: how it is resampled, or None if it has no interval.
        streaming: how an `Accumulator` adds it up, or None if it needs all samples at once.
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

    def format_range(self, ends: Sequence[float] | None, *, signed: bool = False) -> str:
        """An interval as text, which is empty if there is none."""
        if ends is None or math.isnan(ends[0]):
            return ""
        return " to ".join(self.format(end, signed=signed) for end in ends)


# Each of these functions returns the fields of a `MetricInfo` that say how a kind of metric is computed.


def _streamed(streaming: Streaming) -> dict[str, Any]:
    """The metric of a whole table is that of a stream with one batch."""
    return {"compute": lambda table: streaming.value(streaming.sums(table), len(table)), "streaming": streaming}


def _sample_mean(values: Callable[[Table], Array]) -> dict[str, Any]:
    return _streamed(Streaming.mean(values)) | {"interval": lambda table: _statistics.mean(values(table))}


def _binned_error(norm: str) -> dict[str, Any]:
    return _streamed(Streaming(lambda table: np.array(table.binned), lambda sums, _: Bins(*sums).error(norm)))


def _estimated(estimate: Callable[[Label], _risk.Estimate]) -> dict[str, Any]:
    def over_labels(table: Table) -> _risk.Estimate:
        return table.once(estimate, lambda: _risk.over_labels(table.risks, estimate))

    return {
        "compute": lambda table: over_labels(table).value,
        "interval": lambda table: _statistics.linearised(*over_labels(table)),
    }


def _risk_mean(values: _risk.RowValues, **others: Any) -> dict[str, Any]:
    streaming = Streaming(
        lambda table: _risk.row_sums(table.risks, values), lambda sums, _: _risk.mean_of_row_sums(sums)
    )
    return _estimated(_risk.mean_of(values)) | {"streaming": streaming} | others


def _binned_risk(above: float = -1.0) -> dict[str, Any]:
    def sums(table: Table) -> Array:
        return _risk.bin_sums(table.risks, table.bins, above=above)

    return _streamed(Streaming(sums, lambda total, _: _risk.mean_binned_error(total)))


def _prevalence_interval(table: Table) -> _statistics.Statistic:
    if table.task == "binary":
        return _statistics.proportion(table.label == 1)
    return _statistics.linearised(*_risk.over_labels(table.risks, _risk.mean_of(lambda label: label.present)))


# The metrics of a binary or multi-label task. With several labels, each is a mean over them.
_OF_RISKS = (
    MetricInfo(
        name="prevalence",
        title="Prevalence",
        meaning="The share of samples that are positive.",
        better="neither",
        shown_in=("intervals", "domains", "card"),
        **_risk_mean(lambda label: label.present, interval=_prevalence_interval),
    ),
    MetricInfo(
        name="mean_risk",
        title="Mean risk",
        meaning="The mean predicted probability of a positive. It should equal the prevalence.",
        better="neither",
        shown_in=("intervals", "domains", "card"),
        **_risk_mean(lambda label: label.risk),
    ),
    MetricInfo(
        name="risk_gap",
        title="Risk - prevalence",
        meaning="Positive if the risk is over-predicted on the whole, and negative if it is under-predicted.",
        better="zero",
        bounds=(-1, 1),
        shown_in=("intervals",),
        **_risk_mean(lambda label: label.risk - label.present),
    ),
    MetricInfo(
        name="calibration_intercept",
        title="Calibration intercept",
        meaning="What must be added to the log-odds to get the prevalence right. Below 0, risks are too high.",
        better="zero",
        percent=False,
        bounds=(-math.inf, math.inf),
        shown_in=("intervals", "card"),
        **_estimated(_risk.intercept),
    ),
    MetricInfo(
        name="calibration_slope",
        title="Calibration slope",
        meaning="What the log-odds must be multiplied by. Below 1, high risks are too high and low ones too low.",
        better="one",
        percent=False,
        bounds=(-math.inf, math.inf),
        shown_in=("intervals", "domains", "card"),
        **_estimated(_risk.slope),
    ),
    MetricInfo(
        name="risk_ece",
        title="ECE of the risk",
        meaning="The mean gap between the risk and the prevalence, over bins of equal width.",
        interval=_statistics.risk_error,
        shown_in=("intervals", "domains", "card"),
        **_binned_risk(),
    ),
    MetricInfo(
        name="high_risk_ece",
        title="ECE of risks above 50%",
        meaning="The same gap among the samples that are called positive, where easy negatives cannot hide it.",
        **_binned_risk(above=0.5),
    ),
    MetricInfo(
        name="risk_brier",
        title="Brier of the risk",
        meaning="The mean squared difference between the risk and the outcome.",
        percent=False,
        shown_in=("intervals", "card"),
        **_risk_mean(_risk.squared_errors),
    ),
    MetricInfo(
        name="risk_nll",
        title="NLL of the risk",
        meaning="Binary cross-entropy. It punishes confident mistakes most.",
        percent=False,
        bounds=(0, math.inf),
        shown_in=("intervals", "card"),
        **_risk_mean(_risk.log_losses),
    ),
    MetricInfo(
        name="auroc",
        title="AUROC",
        meaning="The chance that a positive sample has a higher risk than a negative one.",
        better="higher",
        shown_in=("intervals", "domains", "card"),
        **_estimated(_risk.auroc),
    ),
)

_OF_CLASSES = (
    MetricInfo(
        name="accuracy",
        title="Accuracy",
        meaning="The share of samples whose top class is the label.",
        better="higher",
        recorded="every_epoch",
        shown_in=("intervals", "domains", "card"),
        interval=lambda table: _statistics.proportion(table.correct),
        **_streamed(Streaming.mean(lambda table: table.correct)),
    ),
    MetricInfo(
        name="ece",
        title="ECE",
        meaning="Expected calibration error: the mean gap between confidence and accuracy, over bins of equal width.",
        interval=lambda table: _statistics.binned_error(table, width_edges(table.bins)),
        recorded="every_epoch",
        shown_in=("intervals", "domains", "card"),
        **_binned_error("l1"),
    ),
    MetricInfo(
        name="overconfidence",
        title="Confidence - accuracy",
        meaning="Positive if the model is over-confident on the whole, and negative if it is under-confident.",
        better="zero",
        bounds=(-1, 1),
        recorded="every_epoch",
        shown_in=("intervals", "domains", "card"),
        **_sample_mean(lambda table: table.confidence - table.correct),
    ),
    MetricInfo(
        name="adaptive_ece",
        title="Equal-mass ECE",
        meaning="The ECE over bins that hold equally many samples.",
        compute=lambda table: adaptive_ece(bins=table.bins, **table.top),
        interval=lambda table: _statistics.binned_error(table, mass_edges(table.confidence, table.bins)),
        shown_in=("intervals",),
    ),
    MetricInfo(
        name="nll",
        title="NLL",
        meaning="Negative log-likelihood, or cross-entropy. It punishes confident mistakes most.",
        percent=False,
        digits=3,
        bounds=(0, math.inf),
        needs_all_scores=True,
        recorded="every_epoch",
        shown_in=("intervals", "domains", "card"),
        **_sample_mean(lambda table: table.full.nll),
    ),
    MetricInfo(
        name="brier",
        title="Brier",
        meaning="The squared error of the probabilities, summed over the classes.",
        percent=False,
        digits=3,
        bounds=(0, 2),
        needs_all_scores=True,
        recorded="at_end",
        shown_in=("intervals", "card"),
        **_sample_mean(lambda table: table.full.brier),
    ),
    MetricInfo(
        name="classwise_ece",
        title="Class-wise ECE",
        meaning="The ECE of each class's probability, averaged. It shrinks as the number of classes grows.",
        digits=2,
        needs_all_scores=True,
        recorded="at_end",
        **_streamed(Streaming(lambda table: table.full.class_gaps, classwise_error)),
    ),
    MetricInfo(
        name="ace",
        title="ACE",
        meaning="Adaptive calibration error: the class-wise ECE over bins that hold equally many samples.",
        compute=lambda table: ace_of(table.full.scores, table.bins),
        digits=2,
        needs_all_scores=True,
        recorded="at_end",
    ),
    MetricInfo(
        name="ece_l2",
        title="ECE (L2)",
        meaning="The root mean square of the gaps between confidence and accuracy, so large gaps count for more.",
        **_binned_error("l2"),
    ),
    MetricInfo(
        name="debiased_ece",
        title="Debiased ECE (L2)",
        meaning="The L2 equal-mass ECE, less the part that sampling noise adds.",
        compute=lambda table: debiased_ece(bins=table.bins, **table.top),
    ),
    MetricInfo(
        name="mce",
        title="Largest bin gap (MCE)",
        meaning="The gap between confidence and accuracy in the worst bin, however few samples it holds.",
        **_binned_error("max"),
    ),
    MetricInfo(
        name="smooth_ece",
        title="Smooth ECE",
        meaning="The ECE with a smoothing kernel in place of bins.",
        compute=lambda table: smooth_ece(**table.top),
    ),
    MetricInfo(
        name="mmce",
        title="MMCE",
        meaning="Maximum mean calibration error: a kernel measure of the gap between confidence and accuracy.",
        compute=lambda table: mmce(**table.top),
    ),
    MetricInfo(
        name="aurc",
        title="AURC",
        meaning="Area under the risk-coverage curve: the mean error rate among the most confident samples.",
        compute=lambda table: aurc(**table.top),
        interval=lambda table: _statistics.resampled(aurc, table),
    ),
    MetricInfo(
        name="error_auroc",
        title="Error AUROC",
        meaning="The chance that a right answer is more confident than a wrong one.",
        compute=lambda table: error_auroc(**table.top),
        better="higher",
        interval=lambda table: _statistics.resampled(error_auroc, table),
    ),
)

# In the order in which they are shown.
METRICS = {info.name: replace(info, of_risks=True) for info in _OF_RISKS} | {info.name: info for info in _OF_CLASSES}


def list_metrics(pattern: str = "*", *, task: Task = "multiclass") -> list[str]:
    """The names of the metrics that `measure` computes.

    Args:
        pattern: a wildcard pattern that the names must match.
        task: "binary" and "multilabel" have metrics of the risk.

    Returns:
        The names, in the order in which reports show them.

    Examples:
        >>> from fgr_accel.metrics import list_metrics
        >>> list_metrics("*_ece")
        ['adaptive_ece', 'classwise_ece', 'debiased_ece', 'smooth_ece']
    """
    return [name for name, info in METRICS.items() if fnmatchcase(name, pattern) and info.suits(check_task(task))]


def metric_info(name: str, task: Task | None = None) -> MetricInfo:
    """The record of a metric. An unknown name is refused with the nearest known one, as is one of another task."""
    if name not in METRICS:
        nearest = difflib.get_close_matches(str(name).lower(), METRICS, n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose one of {list(METRICS)}."
        raise ValueError(f"There is no metric {name!r}. {hint}")
    if task is not None and not METRICS[name].suits(task):
        raise ValueError(
            f"The task of these predictions is {task!r}, which has no metric {name!r}. Give them their task=, or "
            f"choose one of {list_metrics(task=task)}."
        )
    return METRICS[name]


def metrics_shown_in(place: Place) -> list[MetricInfo]:
    """The records of the metrics that appear in this place."""
    return [info for info in METRICS.values() if place in info.shown_in]


def recorded_metrics(*, final: bool) -> list[str]:
    """The names of the metrics that the recipe records: at the end of a run if `final`, or else after each epoch."""
    moments = ("every_epoch", "at_end") if final else ("every_epoch",)
    return [info.name for info in METRICS.values() if info.recorded in moments]
