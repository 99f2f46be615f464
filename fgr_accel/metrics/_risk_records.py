"""The records of the metrics of a binary or multi-label task. With several labels, each is a mean over them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fgr_accel._core.tasks import Label
from fgr_accel.metrics import _risk, _statistics
from fgr_accel.metrics._info import MetricInfo, Streaming
from fgr_accel.metrics._table import Table


def _estimated(estimate: Callable[[Label], _risk.Estimate]) -> dict[str, Any]:
    return {
        "compute": lambda table: _risk.over_labels(table.risks, estimate).value,
        "interval": lambda table: _statistics.linearised(*_risk.over_labels(table.risks, estimate)),
    }


def _mean(values: _risk.RowValues, **others: Any) -> dict[str, Any]:
    streaming = Streaming(
        lambda table: _risk.row_sums(table.risks, values), lambda sums, _: _risk.mean_of_row_sums(sums)
    )
    return _estimated(_risk.mean_of(values)) | {"streaming": streaming} | others


def _binned(above: float = -1.0) -> dict[str, Any]:
    streaming = Streaming(
        lambda table: _risk.bin_sums(table.risks, table.bins, above=above),
        lambda sums, _: _risk.mean_binned_error(sums),
    )
    return {"compute": lambda table: streaming.value(streaming.sums(table), len(table)), "streaming": streaming}


def _prevalence_interval(table: Table) -> _statistics.Statistic:
    if table.task == "binary":
        return _statistics.proportion(table.label == 1)
    return _statistics.linearised(*_risk.over_labels(table.risks, _risk.mean_of(lambda label: label.present)))


_RECORDS = (
    MetricInfo(
        name="prevalence",
        title="Prevalence",
        meaning="The share of rows that are positive.",
        better="neither",
        shown_in=("intervals", "domains", "card"),
        **_mean(lambda label: label.present, interval=_prevalence_interval),
    ),
    MetricInfo(
        name="mean_risk",
        title="Mean risk",
        meaning="The mean predicted probability of a positive. It should equal the prevalence.",
        better="neither",
        shown_in=("intervals", "domains", "card"),
        **_mean(lambda label: label.risk),
    ),
    MetricInfo(
        name="risk_gap",
        title="Risk - prevalence",
        meaning="Positive if the risk is over-predicted on the whole, and negative if it is under-predicted.",
        better="zero",
        bounds=(-1, 1),
        shown_in=("intervals",),
        **_mean(lambda label: label.risk - label.present),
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
        meaning="The mean gap between the risk and the share of positives, over bins of equal width.",
        interval=_statistics.risk_error,
        shown_in=("intervals", "domains", "card"),
        **_binned(),
    ),
    MetricInfo(
        name="high_risk_ece",
        title="ECE of risks above 50%",
        meaning="The same gap among the rows that are called positive, where easy negatives cannot hide it.",
        **_binned(above=0.5),
    ),
    MetricInfo(
        name="risk_brier",
        title="Brier of the risk",
        meaning="The mean squared difference between the risk and the outcome.",
        percent=False,
        shown_in=("intervals", "card"),
        **_mean(_risk.squared_errors),
    ),
    MetricInfo(
        name="risk_nll",
        title="NLL of the risk",
        meaning="Binary cross-entropy. It punishes confident mistakes most.",
        percent=False,
        bounds=(0, math.inf),
        shown_in=("intervals", "card"),
        **_mean(_risk.log_losses),
    ),
    MetricInfo(
        name="auroc",
        title="AUROC",
        meaning="The chance that a positive row has a higher risk than a negative one.",
        better="higher",
        shown_in=("intervals", "domains", "card"),
        **_estimated(_risk.auroc),
    ),
)

RISK_RECORDS = tuple(replace(info, of_risks=True) for info in _RECORDS)
