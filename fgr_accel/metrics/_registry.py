"""The metrics of `measure`, in the order in which they are shown."""

import difflib
import math
from fnmatch import fnmatchcase

import numpy as np

from fgr_accel._core.tasks import Task, check_task
from fgr_accel.metrics import _statistics
from fgr_accel.metrics._bins import Bins, mass_edges, width_edges
from fgr_accel.metrics._classwise import ace_of, classwise_error
from fgr_accel.metrics._info import MetricInfo, Place, Streaming
from fgr_accel.metrics._kernel import mmce, smooth_ece
from fgr_accel.metrics._risk_records import RISK_RECORDS
from fgr_accel.metrics._selective import aurc, error_auroc
from fgr_accel.metrics._top_label import accuracy, adaptive_ece, debiased_ece, overconfidence


def _from_bin_sums(norm: str) -> Streaming:
    return Streaming(lambda table: np.array(table.binned, np.float64), lambda sums, _: Bins(*sums).error(norm))


_RECORDS = (
    MetricInfo(
        name="accuracy",
        title="Accuracy",
        meaning="The share of rows whose top class is the label.",
        compute=lambda table: accuracy(**table.top),
        better="higher",
        interval=lambda table: _statistics.proportion(table.correct),
        streaming=Streaming.mean(lambda table: table.correct),
        recorded="every_epoch",
        shown_in=("intervals", "domains", "card"),
    ),
    MetricInfo(
        name="ece",
        title="ECE",
        meaning="Expected calibration error: the mean gap between confidence and accuracy, over bins of equal width.",
        compute=lambda table: table.binned.error("l1"),
        interval=lambda table: _statistics.binned_error(table, width_edges(table.bins)),
        streaming=_from_bin_sums("l1"),
        recorded="every_epoch",
        shown_in=("intervals", "domains", "card"),
    ),
    MetricInfo(
        name="overconfidence",
        title="Confidence - accuracy",
        meaning="Positive if the model is over-confident on the whole, and negative if it is under-confident.",
        compute=lambda table: overconfidence(**table.top),
        better="zero",
        bounds=(-1, 1),
        interval=lambda table: _statistics.mean(table.confidence - table.correct),
        streaming=Streaming.mean(lambda table: table.confidence - table.correct),
        recorded="every_epoch",
        shown_in=("intervals", "domains", "card"),
    ),
    MetricInfo(
        name="adaptive_ece",
        title="Equal-mass ECE",
        meaning="The ECE over bins that hold equally many rows.",
        compute=lambda table: adaptive_ece(bins=table.bins, **table.top),
        interval=lambda table: _statistics.binned_error(table, mass_edges(table.confidence, table.bins)),
        shown_in=("intervals",),
    ),
    MetricInfo(
        name="nll",
        title="NLL",
        meaning="Negative log-likelihood, or cross-entropy. It punishes confident mistakes most.",
        compute=lambda table: float(table.full.nll.mean()),
        percent=False,
        digits=3,
        bounds=(0, math.inf),
        needs_all_scores=True,
        interval=lambda table: _statistics.mean(table.full.nll),
        streaming=Streaming.mean(lambda table: table.full.nll),
        recorded="every_epoch",
        shown_in=("intervals", "domains", "card"),
    ),
    MetricInfo(
        name="brier",
        title="Brier",
        meaning="The squared error of the probabilities, summed over the classes.",
        compute=lambda table: float(table.full.brier.mean()),
        percent=False,
        digits=3,
        bounds=(0, 2),
        needs_all_scores=True,
        interval=lambda table: _statistics.mean(table.full.brier),
        streaming=Streaming.mean(lambda table: table.full.brier),
        recorded="at_end",
        shown_in=("intervals", "card"),
    ),
    MetricInfo(
        name="classwise_ece",
        title="Class-wise ECE",
        meaning="The ECE of each class's probability, averaged. It shrinks as the number of classes grows.",
        compute=lambda table: classwise_error(table.full.class_gaps, len(table)),
        digits=2,
        needs_all_scores=True,
        streaming=Streaming(lambda table: table.full.class_gaps, classwise_error),
        recorded="at_end",
    ),
    MetricInfo(
        name="ace",
        title="ACE",
        meaning="Adaptive calibration error: the class-wise ECE over bins that hold equally many rows.",
        compute=lambda table: ace_of(table.full.scores, table.bins),
        digits=2,
        needs_all_scores=True,
        recorded="at_end",
    ),
    MetricInfo(
        name="ece_l2",
        title="ECE (L2)",
        meaning="The root mean square of the gaps between confidence and accuracy, so large gaps count for more.",
        compute=lambda table: table.binned.error("l2"),
        streaming=_from_bin_sums("l2"),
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
        meaning="The gap between confidence and accuracy in the worst bin, however few rows it holds.",
        compute=lambda table: table.binned.error("max"),
        streaming=_from_bin_sums("max"),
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
        meaning="Area under the risk-coverage curve: the mean error rate when only the most confident rows are kept.",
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

METRICS = {info.name: info for info in (*RISK_RECORDS, *_RECORDS)}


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
