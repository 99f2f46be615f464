"""One self-contained HTML page that compares predictions."""

import base64
import io
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from fgr_accel._core.files import StrPath, write_text
from fgr_accel.metrics._registry import METRICS
from fgr_accel.metrics._table import Table
from fgr_accel.predictions import Predictions
from fgr_accel.predictions._predictions import binary_if_two_classes
from fgr_accel.report import _plots, _risk_summary, _summary
from fgr_accel.report._findings import findings, main_error

_MOST_MODELS = 10  # as many as have a colour of their own
_MOST_DOMAINS_IN_FULL, _MOST_LABEL_CURVES = 4, 6
_MAIN_METRICS = ("accuracy", "ece", "overconfidence")
_MAIN_RISK_METRICS = ("prevalence", "mean_risk", "calibration_intercept", "calibration_slope", "risk_brier", "auroc")


def write_report(models: Mapping[str, Predictions], path: StrPath, *, bins: int = 15) -> None:
    """Write a page that compares up to 10 named sets of predictions. It loads nothing and runs no script.

    Those that have the same rows as the first are also compared with it pairwise. Domains are never pooled.

    Args:
        models: each model's predictions, under the name to show. The first is the baseline.
        path: the HTML file to write. An existing one is replaced atomically.
        bins: the number of equal-width bins. A diagram has at most 15, and fewer for few rows.
    """
    if not 1 <= len(models) <= _MOST_MODELS:
        raise ValueError(f"A report compares 1 to {_MOST_MODELS} sets of predictions, got {len(models)}.")
    entries: list[dict[str, Any]] = []
    for index, (name, predictions) in enumerate(models.items()):
        predictions = binary_if_two_classes(predictions)
        table = Table.of(predictions, bins)
        table.warn_if_near_chance()
        summary = _summary.summarise(predictions, table)
        entry = {"name": name, "color": matplotlib.colors.to_hex(f"C{index}"), "summary": summary, "table": table}
        entries.append(entry | {"predictions": predictions, "findings": findings(table, summary)})

    pooled = [entry for entry in entries if "domains" not in entry["summary"]]
    sections = [_section(None, pooled)] if pooled else []
    sections += [_section(domain, _in_domain(entries, domain)) for domain in _domains_in_full(entries)]
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
        Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    )
    page = template.render(
        models=entries, sections=sections, severity=_severity(entries), words=_summary, risk_words=_risk_summary
    )
    write_text(path, page)


def _domains_in_full(entries: list[dict[str, Any]]) -> list[str]:
    """The worst domains of any model, the very worst first; and the clean one, which the others are set against."""
    errors: dict[str, float] = {}
    for entry in entries:
        for domain, metrics in entry["summary"].get("domains", {}).items():
            error = metrics[main_error(metrics)] - metrics[f"{main_error(metrics)}_floor"]["value"]
            errors[domain] = max(error, errors.get(domain, error))
    worst = sorted(errors, key=lambda domain: -errors[domain])[:_MOST_DOMAINS_IN_FULL]
    return [*worst[:-1], "clean"] if "clean" in errors and "clean" not in worst else worst


def _in_domain(entries: list[dict[str, Any]], domain: str) -> list[dict[str, Any]]:
    parts = []
    for entry in entries:
        if domain in entry["summary"].get("domains", ()):
            predictions = entry["predictions"]
            table = Table.of(predictions[predictions.domains.astype(str) == domain], entry["table"].bins)
            parts.append(entry | {"table": table, "summary": _summary.summarise_table(table)})
    return parts


def _section(domain: str | None, entries: list[dict[str, Any]]) -> dict[str, Any]:
    """The plots and tables of one domain, or of all rows."""
    baseline, models = entries[0]["table"], []
    for index, entry in enumerate(entries):
        table, color = entry["table"], entry["color"]
        paired = index > 0 and baseline.paired_with(table) is not None
        drawn = replace(table, bins=min(_plots.diagram_bins(len(table)), table.bins))
        models.append(
            entry
            | {
                "comparison": _summary.compare(table, baseline) if paired else None,
                "reliability": _reliability(drawn, entry["summary"], color),
                "classes": _classes(table, color) if table.task == "multiclass" else None,
            }
        )
    of_risks = any(entry["table"].task != "multiclass" for entry in entries)
    present = [info for name, info in METRICS.items() if any(name in entry["summary"] for entry in entries)]
    main = [info for info in present if info.name in (_MAIN_RISK_METRICS if of_risks else _MAIN_METRICS)]
    return {
        "domain": domain,
        "models": models,
        "of_risks": of_risks,
        "precision": _precision([entry for entry in entries if entry["table"].task == "multiclass"]),
        "main": main,
        "others": [info for info in present if info not in main],
    }


def _reliability(table: Table, summary: dict[str, Any], color: str) -> str:
    figure = Figure(figsize=(4.4, 4.4 if table.task == "binary" else 5.2), layout="constrained")
    if table.task == "binary":
        _plots.draw_reliability(table, figure.subplots(), label=None, color=color)
    elif table.task == "multilabel":
        labels = summary["labels"]
        worst = sorted(labels, key=lambda name: -labels[name]["risk_ece"])[:_MOST_LABEL_CURVES]
        for place, name in enumerate(worst, 1):
            ax = figure.add_subplot(-(-len(worst) // 2), 2, place)
            _plots.draw_label(table, table.label_names.index(name), ax, color)
        figure.supxlabel("Predicted risk", fontsize="medium")
        figure.supylabel("Share positive", fontsize="medium")
    else:
        diagram, histogram = figure.subplots(2, sharex=True, height_ratios=(3, 1))
        _plots.draw_reliability(table, diagram, label=None, color=color).set_xlabel("")
        _plots.draw_confidence(table, histogram, label=None, color=color)
    return _embed(figure)


def _classes(table: Table, color: str) -> str:
    figure = Figure(figsize=(4.8, 3.8), layout="constrained")
    _plots.draw_worst_classes(table, figure.subplots(), color)
    return _embed(figure)


def _precision(entries: list[dict[str, Any]]) -> str | None:
    if not entries:
        return None
    figure = Figure(figsize=(4.8, 3.6), layout="constrained")
    ax = figure.subplots()
    for entry in entries:
        _plots.draw_precision(entry["table"], ax, entry["name"][-40:] if len(entries) > 1 else None, entry["color"])
    return _embed(figure)


def _severity(entries: list[dict[str, Any]]) -> list[str]:
    graded = [entry for entry in entries if any(map(_plots.severity_of, entry["summary"].get("domains", ())))]
    if not graded:
        return []
    drawings = []
    for metric in ("risk_ece", "auroc") if any("risk_ece" in e["summary"] for e in graded) else ("ece", "accuracy"):
        figure = Figure(figsize=(4.8, 3.6), layout="constrained")
        ax = figure.subplots()
        for entry in (entry for entry in graded if metric in entry["summary"]):
            label = entry["name"][-40:] if metric.endswith("ece") else None
            _plots.draw_severity(entry["summary"]["domains"], ax, label, metric, entry["color"])
        if metric.endswith("ece"):
            ax.set_ylim(bottom=0)
        drawings.append(_embed(figure))
    return drawings


def _embed(figure: Figure) -> str:
    file = io.BytesIO()
    # Text stays text, so the browser's fonts draw the scripts that matplotlib's lack.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(file, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
