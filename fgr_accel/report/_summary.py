"""The figures that `fgr-accel measure` prints and the page shows, and their wording."""

import math
from typing import Any, NamedTuple

from fgr_accel.metrics import (
    Table,
    by_domain,
    count_changes,
    ece_floor,
    measure,
    measure_domains,
    table_difference,
    table_interval,
)
from fgr_accel.predictions import Predictions


class Shown(NamedTuple):
    title: str
    percent: bool = True


METRICS = {
    "accuracy": Shown("Accuracy"),
    "ece": Shown("ECE"),
    "overconfidence": Shown("Confidence - accuracy"),
    "adaptive_ece": Shown("Equal-mass ECE"),
    "nll": Shown("NLL", percent=False),
    "brier": Shown("Brier", percent=False),
    "classwise_ece": Shown("Class-wise ECE"),
    "ace": Shown("ACE"),
    "ece_l2": Shown("ECE (L2)"),
    "debiased_ece": Shown("Debiased ECE (L2)"),
    "mce": Shown("Largest bin gap (MCE)"),
    "smooth_ece": Shown("Smooth ECE"),
    "mmce": Shown("MMCE"),
    "aurc": Shown("AURC"),
    "error_auroc": Shown("Error AUROC"),
}
_WITH_INTERVAL = ("accuracy", "ece", "overconfidence", "adaptive_ece", "nll", "brier")
_BY_DOMAIN = ("accuracy", "ece", "overconfidence", "nll")


def summarise(predictions: Predictions, bins: int) -> dict[str, Any]:
    """`measure`, with 95% `intervals`, the `ece_floor` and, where there are domains, `measure_domains`."""
    summary: dict[str, Any] = measure(predictions, bins)
    summary |= {"bins": bins, **_noise(predictions, bins, [name for name in _WITH_INTERVAL if name in summary])}
    if predictions.domains is not None:
        summary |= measure_domains(predictions, bins)
        for name, part in by_domain(predictions):
            summary["domains"][name] |= _noise(part, bins, ["ece"])
    return summary


def _noise(predictions: Predictions, bins: int, names: list[str]) -> dict[str, Any]:
    table = Table.of(predictions)
    return {
        "intervals": {name: list(table_interval(table, name, bins)[1:]) for name in names},
        "ece_floor": ece_floor(bins=bins, **table.top)._asdict(),
    }


def compare(predictions: Predictions, baseline: Predictions, bins: int) -> dict[str, Any]:
    """The paired `differences` from a baseline on the same rows, and how the predictions changed."""
    new, old = Table.of(predictions), Table.of(baseline)
    names = [
        name for name in _WITH_INTERVAL if name not in ("nll", "brier") or not (new.nll is None or old.nll is None)
    ]
    differences = {name: table_difference(new, old, name, bins)._asdict() for name in names}
    return {"differences": differences, **count_changes(old.prediction, new.prediction, new.label)}


def show(metric: str, value: float | None, sign: str = "") -> str:
    if value is None or math.isnan(value):
        return "n/a"
    sign = "+" if metric == "overconfidence" else sign
    return f"{value:{sign}.2%}" if METRICS[metric].percent else f"{value:{sign}.4f}"


def show_range(metric: str, ends: Any, sign: str = "") -> str:
    return "" if ends is None or math.isnan(ends[0]) else " to ".join(show(metric, end, sign) for end in ends)


def verdict(summary: dict[str, Any]) -> str:
    floor = summary["ece_floor"]
    if summary["ece"] <= floor["high"]:
        finding = "within sampling noise"
    elif abs(summary["overconfidence"]) < summary["ece"] / 2:
        finding = "more than noise, with over- and under-confidence mixed"
    else:
        finding = f"more than noise, and mostly {'over' if summary['overconfidence'] > 0 else 'under'}-confidence"
    return (
        f"The ECE of {summary['ece']:.2%} is {finding}: on {summary['rows']:,} row{'s' * (summary['rows'] > 1)}, a "
        f"perfectly calibrated model would show {floor['value']:.2%}, and rarely more than {floor['high']:.2%}."
    )


def domain_table(summary: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    names = [name for name in _BY_DOMAIN if name in summary]
    header = ["Domain", "Rows", *(METRICS[name].title for name in names), "ECE, 95% interval", "ECE if calibrated"]
    rows = []
    for domain, figures in summary["domains"].items():
        noise = [show_range("ece", figures["intervals"]["ece"]), show("ece", figures["ece_floor"]["value"])]
        rows.append([domain, f"{figures['rows']:,}", *(show(name, figures[name]) for name in names), *noise])
    for title, key in (("Mean of domains", "mean"), ("Worst", "worst")):
        rows.append([title, "", *(show(name, summary[key][name]) for name in names), "", ""])
    return header, rows


def difference_table(comparison: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    rows = []
    for name, (value, low, high) in ((name, ends.values()) for name, ends in comparison["differences"].items()):
        finding = "higher" if low > 0 else "lower" if high < 0 else "may be noise" if math.isfinite(value) else "n/a"
        rows.append([METRICS[name].title, show(name, value, "+"), show_range(name, (low, high), "+"), finding])
    return ["Metric", "Difference", "95% interval", "Finding"], rows


def describe_changes(comparison: dict[str, Any]) -> str:
    return (
        f"{comparison['tpcr']:.2%} of the predictions changed (TPCR): {comparison['helped']:,} from wrong to right, "
        f"{comparison['hurt']:,} from right to wrong, {comparison['neutral']:,} from wrong to wrong."
    )
