"""The metrics that `fgr-accel measure` prints and the page shows, and their wording."""

import math
from collections.abc import Sequence
from typing import Any

from fgr_accel.metrics._intervals import require_pairing, table_difference, table_floor, table_interval
from fgr_accel.metrics._measure import by_domain, measure_table, over_domains
from fgr_accel.metrics._registry import METRICS, metrics_shown_in
from fgr_accel.metrics._table import Table
from fgr_accel.metrics._tpcr import count_changes
from fgr_accel.predictions import Predictions
from fgr_accel.report._risk_summary import risk_details

TextTable = tuple[list[str], list[list[str]]]  # the header and the rows


def summarise(predictions: Predictions, table: Table) -> dict[str, Any]:
    """`measure`, with 95% `intervals`, the `ece_floor` and, where there are domains, `measure_domains`.

    `table` is `Table.of(predictions, bins)`, which the caller keeps for comparisons and plots.
    """
    summary = summarise_table(table)
    if predictions.domains is not None:
        parts, errors = by_domain(predictions), [name for name in ("risk_ece", "ece") if name in summary]
        summary |= over_domains({name: _with_intervals(Table.of(part, table.bins), errors) for name, part in parts})
    return summary


def summarise_table(table: Table) -> dict[str, Any]:
    """`summarise`, for all the rows together."""
    summary = _with_intervals(table, _compared(table)) | {"bins": table.bins}
    return summary if table.task == "multiclass" else summary | risk_details(table)


def _compared(*tables: Table) -> list[str]:
    return [info.name for info in metrics_shown_in("intervals") if all(map(info.applies_to, tables))]


def _with_intervals(table: Table, names: Sequence[str]) -> dict[str, Any]:
    return {
        **measure_table(table),
        "intervals": {name: list(table_interval(table, name)[1:]) for name in names},
        **{f"{name}_floor": table_floor(table, name)._asdict() for name in ("risk_ece", "ece") if name in names},
    }


def compare(table: Table, baseline: Table) -> dict[str, Any]:
    """The paired `differences` from a baseline on the same rows, and how the predictions changed."""
    baseline = require_pairing(baseline, table)
    differences = {name: table_difference(table, baseline, name)._asdict() for name in _compared(table, baseline)}
    return {"differences": differences, **count_changes(baseline.prediction, table.prediction, table.label)}


def show(metric: str, value: float | None, *, signed: bool = False) -> str:
    """A metric's value as text."""
    return METRICS[metric].format(value, signed=signed)


def show_range(metric: str, ends: Sequence[float] | None, *, signed: bool = False) -> str:
    """An interval as text, which is empty if there is none."""
    if ends is None or math.isnan(ends[0]):
        return ""
    return " to ".join(show(metric, end, signed=signed) for end in ends)


def verdict(summary: dict[str, Any]) -> str:
    """One sentence that says whether the ECE is more than noise."""
    floor = summary["ece_floor"]
    if summary["ece"] <= floor["high"]:
        finding = "within sampling noise"
    elif abs(summary["overconfidence"]) < summary["ece"] / 2:
        finding = "more than noise, with over- and under-confidence mixed"
    else:
        finding = f"more than noise, and mostly {'over' if summary['overconfidence'] > 0 else 'under'}-confidence"
    rows = "1 row" if summary["rows"] == 1 else f"{summary['rows']:,} rows"
    return (
        f"The ECE of {summary['ece']:.2%} is {finding}: on {rows}, a perfectly calibrated model would show "
        f"{floor['value']:.2%}, and rarely more than {floor['high']:.2%}."
    )


def metric_table(summary: dict[str, Any], *, of_risks: bool = False) -> TextTable:
    """Every metric of the top class, or of the risk, with its interval and the direction in which it is better."""
    rows = [
        [info.title, info.format(summary[name]), show_range(name, summary["intervals"].get(name)), info.direction]
        for name, info in METRICS.items()
        if name in summary and info.of_risks == of_risks
    ]
    return ["Metric", "Value", "95% interval", "Better"], rows


def domain_table(summary: dict[str, Any]) -> TextTable:
    """The main metrics of each domain, with their mean and worst values."""
    of_risks = "risk_ece" in summary
    error = "risk_ece" if of_risks else "ece"
    shown = [info for info in metrics_shown_in("domains") if info.name in summary and info.of_risks == of_risks]
    header = ["Domain", "Rows", *(info.title for info in shown), "ECE, 95% interval", "ECE if calibrated"]
    rows = []
    for domain, metrics in summary["domains"].items():
        noise = [show_range(error, metrics["intervals"][error]), show(error, metrics[f"{error}_floor"]["value"])]
        rows.append([domain, f"{metrics['rows']:,}", *(info.format(metrics[info.name]) for info in shown), *noise])
    for title, key in (("Mean of domains", "mean"), ("Worst", "worst")):
        rows.append([title, "", *(info.format(summary[key][info.name]) for info in shown), "", ""])
    return header, rows


def difference_table(comparison: dict[str, Any]) -> TextTable:
    """The paired differences of `compare`, each with what it amounts to."""
    rows = []
    for name, difference in comparison["differences"].items():
        ends = show_range(name, (difference["low"], difference["high"]), signed=True)
        finding = _finding(METRICS[name].better, **difference)
        rows.append([METRICS[name].title, show(name, difference["value"], signed=True), ends, finding])
    return ["Metric", "Difference", "95% interval", "Finding"], rows


def _finding(better: str, value: float, low: float, high: float) -> str:
    if not math.isfinite(value):
        return "n/a"
    if value == low == high == 0:
        return "the same"
    if not (low > 0 or high < 0):
        return "may be noise"
    direction = "higher" if low > 0 else "lower"
    if better not in ("lower", "higher"):  # the difference alone does not say which is nearer to the ideal
        return direction
    return f"{direction} ({'better' if direction == better else 'worse'})"


def describe_changes(comparison: dict[str, Any]) -> str:
    """One sentence on the result of `count_changes`."""
    return (
        f"{comparison['tpcr']:.2%} of the predictions changed (TPCR): {comparison['helped']:,} from wrong to right, "
        f"{comparison['hurt']:,} from right to wrong, {comparison['neutral']:,} from wrong to wrong."
    )
