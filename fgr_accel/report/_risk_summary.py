"""What reports say about a binary or multi-label task."""

import math
from typing import Any

from fgr_accel.metrics._intervals import table_floor, table_interval
from fgr_accel.metrics._measure import measure_table, measure_table_labels
from fgr_accel.metrics._registry import METRICS
from fgr_accel.metrics._risk import risk_curve
from fgr_accel.metrics._statistics import proportion_interval
from fgr_accel.metrics._table import Table

_LABEL_COLUMNS = ("prevalence", "mean_risk", "calibration_slope", "risk_ece", "high_risk_ece", "risk_brier", "auroc")


def risk_details(table: Table) -> dict[str, Any]:
    """The metrics of each of the `labels`, or the bins of a binary task's `risk_curve`."""
    if table.task == "multilabel":
        return {"labels": measure_table_labels(table)}
    label = table.risks.label(0)
    edges, (count, score, hits) = risk_curve(label.risk, label.present)
    columns: dict[str, Any] = {
        "from": [0, *edges],
        "to": [*edges, 1],
        "mean_risk": score / count,
        "prevalence": hits / count,
    }
    columns |= dict(zip(("low", "high"), proportion_interval(hits, count), strict=True))
    curve = [
        {"rows": int(rows), **{key: float(values[at]) for key, values in columns.items()}}
        for at, rows in enumerate(count)
    ]
    return {"positive_class": table.label_names[0], "risk_curve": curve}


def curve_table(summary: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    rows = [
        [
            f"{100 * part['from']:g}% to {100 * part['to']:g}%",
            f"{part['rows']:,}",
            f"{part['mean_risk']:.2%}",
            f"{part['prevalence']:.2%}",
            f"{part['low']:.2%} to {part['high']:.2%}",
        ]
        for part in summary["risk_curve"]
    ]
    return ["Risk", "Rows", "Mean risk", "Positive", "95% interval"], rows


def label_table(summary: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    shown = [METRICS[name] for name in _LABEL_COLUMNS]
    rows = [
        [name, f"{metrics['rows']:,}", *(info.format(metrics[info.name]) for info in shown)]
        for name, metrics in summary["labels"].items()
    ]
    rows.append(["Mean of labels", "", *(info.format(summary[info.name]) for info in shown)])
    return ["Label", "Rows", *(info.title for info in shown)], rows


def risk_findings(table: Table) -> list[str]:
    """Three sentences: whether the risk is right on the whole, how well it ranks the rows, and where it is worst."""
    worst = _worst_label(table) if table.task == "multilabel" else _worst_bin(table)
    return [describe_risk_level(table), _ranking(table), worst]


def describe_risk_level(table: Table) -> str:
    """Whether the risk is right on the whole."""
    values = measure_table(table, ["mean_risk", "prevalence", "risk_ece"])
    risk, prevalence, gap = values["mean_risk"], values["prevalence"], table_interval(table, "risk_gap")
    subject = "The risk, over all labels," if table.task == "multilabel" else f"The risk of {table.label_names[0]}"
    if table.task == "binary" and prevalence > 0.75:  # the same error is plainer to see in the rare class
        subject = f"The risk of the rarer class, {'class 0' if table.classes is None else table.classes[0]},"
        risk, prevalence = 1 - risk, 1 - prevalence
    figures = f"it averages {100 * risk:.3g}%, and the true share is {100 * prevalence:.3g}%"
    # A count that is far from any that the risks could give is no noise, even where the bootstrap sees no spread.
    spread = math.sqrt(max(risk * (1 - risk), 0) / len(table))
    if (gap.low > 0 or gap.high < 0) and (0 < prevalence < 1 or abs(risk - prevalence) > 2 * spread):
        low, high = sorted((risk, prevalence))
        size = f" about {high / low:.{int(high < 10 * low)}f}-fold" if low > 0 and high >= 1.5 * low else ""
        return f"{subject} is {'over' if risk > prevalence else 'under'}-predicted{size}: {figures}."
    if values["risk_ece"] > table_floor(table, "risk_ece").high:
        error = f"its ECE of {values['risk_ece']:.2%} is more than noise"
        return f"{subject} is right only on average: {figures}, but {error}."
    return f"{subject} is calibrated, as far as {len(table):,} rows can tell: {figures}."


def _ranking(table: Table) -> str:
    value, low, high = table_interval(table, "auroc")
    if math.isnan(value):
        return "All rows have the same outcome, so nothing shows how well the risk ranks them."
    return (
        f"A positive row has a higher risk than a negative one {value:.1%} of the time "
        f"(AUROC, {low:.1%} to {high:.1%})."
    )


def _worst_bin(table: Table) -> str:
    def standard_errors(part: dict[str, Any]) -> float:
        variance = part["rows"] * part["mean_risk"] * (1 - part["mean_risk"])
        return part["rows"] * abs(part["mean_risk"] - part["prevalence"]) / math.sqrt(variance + 1)

    worst = max(risk_details(table)["risk_curve"], key=standard_errors)
    if standard_errors(worst) < 3:
        return "No range of risks is clearly off."
    return (
        f"It is worst for risks of {table.label_names[0]} from {100 * worst['from']:g}% to {100 * worst['to']:g}%: "
        f"those {worst['rows']:,} rows average {worst['mean_risk']:.1%}, and {worst['prevalence']:.1%} are positive."
    )


def _worst_label(table: Table) -> str:
    name, worst = max(measure_table_labels(table).items(), key=lambda item: item[1]["risk_ece"])
    return (
        f"It is worst for {name}, with an ECE of {worst['risk_ece']:.2%}: that risk averages {worst['mean_risk']:.1%}, "
        f"and the true share is {worst['prevalence']:.1%}."
    )
