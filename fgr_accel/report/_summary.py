"""The metrics that `fgr-accel measure` prints and the page shows, and their wording."""

import json
import math
from collections.abc import Sequence
from typing import Any

from fgr_accel._core.classes import warn_if_near_chance
from fgr_accel._core.files import stamp
from fgr_accel._core.text import markdown_table, printable
from fgr_accel.metrics._intervals import require_pairing, table_difference, table_floor, table_interval
from fgr_accel.metrics._measure import by_domain, measure_table, measure_table_labels, over_domains
from fgr_accel.metrics._registry import METRICS, metrics_shown_in
from fgr_accel.metrics._risk import risk_curve
from fgr_accel.metrics._statistics import proportion_interval
from fgr_accel.metrics._table import Table
from fgr_accel.metrics._tpcr import count_changes
from fgr_accel.predictions import Predictions
from fgr_accel.predictions._predictions import binary_if_two_classes, in_sample_order
from fgr_accel.report._findings import findings, judge

TextTable = tuple[list[str], list[list[str]]]  # the header and the rows

_ERRORS = ("risk_ece", "ece")
_LABEL_COLUMNS = ("prevalence", "mean_risk", "calibration_slope", "risk_ece", "high_risk_ece", "risk_brier", "auroc")


def measure_text(
    predictions: Predictions,
    baseline: Predictions | None = None,
    *,
    bins: int = 15,
    names: Sequence[str] = ("This", "the baseline"),
) -> str:
    """What `fgr-accel measure` prints. `names` are those of the predictions and of the baseline."""
    table, summary = _measured(predictions, baseline, bins)
    parts = ["\n".join(map(printable, findings(table, summary)))]
    if table.task != "multiclass":
        parts += [markdown_table(*risk_table(summary)), markdown_table(*_metric_table(summary, of_risks=True))]
    if table.task == "binary":
        parts.append("The rest is about the top class alone, whose errors can be small while the risk is far off.")
    if table.task != "multilabel":
        floor = "On this many samples, a calibrated model would show an ECE of {value:.2%}, and rarely over {high:.2%}."
        parts += [markdown_table(*_metric_table(summary, of_risks=False)), floor.format(**summary["ece_floor"])]
    if summary.get("nll") == math.inf:
        parts.append("The NLL is infinite because some true class has a probability of 0, perhaps from rounding.")
    if "domains" in summary:
        parts.append(markdown_table(*domain_table(summary)))
    if "against" in summary:
        parts += [printable(f"{names[0]} minus {names[1]}:"), markdown_table(*difference_table(summary["against"]))]
        parts.append(describe_changes(summary["against"]))
    return "\n\n".join(parts)


def measure_json(predictions: Predictions, baseline: Predictions | None = None, *, bins: int = 15) -> str:
    """What `fgr-accel measure --json` prints. JSON has no NaN or infinity, so they become null."""
    content = json.dumps(_measured(predictions, baseline, bins)[1] | stamp("metrics"))
    return json.dumps(json.loads(content, parse_constant=lambda _: None), indent=1)


def _measured(predictions: Predictions, baseline: Predictions | None, bins: int) -> tuple[Table, dict[str, Any]]:
    table, against = checked_table(predictions, bins), {}
    if baseline is not None:
        comparison = compare(table, checked_table(in_sample_order(baseline, predictions), bins))
        against["against"] = comparison | {"reading": baseline.reading}
    return table, summarise(predictions, table) | {"reading": predictions.reading} | against


def checked_table(predictions: Predictions, bins: int) -> Table:
    """The table that a report is about. It warns if the classes are probably mismatched."""
    table = Table.of(binary_if_two_classes(predictions), bins)
    if table.task != "multilabel":
        warn_if_near_chance(table.prediction, table.label, table.classes)
    return table


def summarise(predictions: Predictions, table: Table) -> dict[str, Any]:
    """`measure`, with 95% `intervals`, the `ece_floor`, the `finding` and, where there are domains, `measure_domains`.

    `table` is the `checked_table` of the predictions, which the caller keeps for comparisons and plots.
    """
    summary = summarise_table(table)
    if predictions.domains is not None:
        parts, errors = by_domain(binary_if_two_classes(predictions)), [name for name in _ERRORS if name in summary]
        summary |= over_domains({name: _with_intervals(Table.of(part, table.bins), errors) for name, part in parts})
    return summary


def summarise_table(table: Table) -> dict[str, Any]:
    """`summarise`, for all the samples together."""
    summary = _with_intervals(table, _compared(table)) | {"bins": table.bins}
    if table.task == "multilabel":
        summary["labels"] = measure_table_labels(table)
    elif table.task == "binary":
        summary |= {"positive_class": table.label_names[0], "risk_curve": _curve(table)}
    return summary


def _compared(*tables: Table) -> list[str]:
    return [info.name for info in metrics_shown_in("intervals") if all(map(info.applies_to, tables))]


def _with_intervals(table: Table, names: Sequence[str]) -> dict[str, Any]:
    return {
        **measure_table(table),
        "intervals": {name: list(table_interval(table, name)[1:]) for name in names},
        **{f"{name}_floor": table_floor(table, name)._asdict() for name in _ERRORS if name in names},
        **dict(zip(("finding", "verdict"), judge(table), strict=True)),
    }


def _curve(table: Table) -> list[dict[str, Any]]:
    label = table.risks.label(0)
    edges, (count, score, hits) = risk_curve(label.risk, label.present)
    columns: dict[str, Any] = {"rows": count.tolist(), "from": [0.0, *edges], "to": [*edges, 1.0]}
    low, high = proportion_interval(hits, count)
    columns |= {"mean_risk": score / count, "prevalence": hits / count, "low": low, "high": high}
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def compare(table: Table, baseline: Table) -> dict[str, Any]:
    """The paired `differences` from a baseline on the same samples, and how the predictions changed."""
    baseline = require_pairing(baseline, table)
    differences = {name: table_difference(table, baseline, name)._asdict() for name in _compared(table, baseline)}
    return {"differences": differences, **count_changes(baseline.prediction, table.prediction, table.label)}


def risk_table(summary: dict[str, Any]) -> TextTable:
    """The metrics of each label or, for a binary task, the calibration curve."""
    if "labels" in summary:
        shown = [METRICS[name] for name in _LABEL_COLUMNS]
        rows = [
            [name, f"{metrics['rows']:,}", *(info.format(metrics[info.name]) for info in shown)]
            for name, metrics in summary["labels"].items()
        ]
        rows.append(["Mean of labels", "", *(info.format(summary[info.name]) for info in shown)])
        return ["Label", "Samples", *(info.title for info in shown)], rows
    cells = ("{rows:,}", "{mean_risk:.2%}", "{prevalence:.2%}", "{low:.2%} to {high:.2%}")
    rows = [
        [f"{100 * part['from']:g}% to {100 * part['to']:g}%", *(cell.format(**part) for cell in cells)]
        for part in summary["risk_curve"]
    ]
    return ["Risk", "Samples", "Mean risk", "Positive", "95% interval"], rows


def _metric_table(summary: dict[str, Any], *, of_risks: bool) -> TextTable:
    """Every metric of the top class, or of the risk, with its interval and the direction in which it is better."""
    rows = [
        [info.title, info.format(summary[name]), info.format_range(summary["intervals"].get(name)), info.direction]
        for name, info in METRICS.items()
        if name in summary and info.of_risks == of_risks
    ]
    return ["Metric", "Value", "95% interval", "Better"], rows


def domain_table(summary: dict[str, Any]) -> TextTable:
    """The main metrics of each domain, with their mean and worst values."""
    of_risks = "risk_ece" in summary
    error = METRICS["risk_ece" if of_risks else "ece"]
    shown = [info for info in metrics_shown_in("domains") if info.name in summary and info.of_risks == of_risks]
    header = ["Domain", "Samples", *(info.title for info in shown), "ECE, 95% interval", "ECE if calibrated"]
    rows = []
    for domain, metrics in summary["domains"].items():
        ends, floor = metrics["intervals"][error.name], metrics[f"{error.name}_floor"]["value"]
        noise = [error.format_range(ends), error.format(floor)]
        rows.append([domain, f"{metrics['rows']:,}", *(info.format(metrics[info.name]) for info in shown), *noise])
    for title, key in (("Mean of domains", "mean"), ("Worst", "worst")):
        rows.append([title, "", *(info.format(summary[key][info.name]) for info in shown), "", ""])
    return header, rows


def difference_table(comparison: dict[str, Any]) -> TextTable:
    """The paired differences of `compare`, each with what it amounts to."""
    rows = []
    for name, difference in comparison["differences"].items():
        info, (value, *ends) = METRICS[name], difference.values()
        shown = info.format(value, signed=True), info.format_range(ends, signed=True)
        rows.append([info.title, *shown, _finding(info.better, **difference)])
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
