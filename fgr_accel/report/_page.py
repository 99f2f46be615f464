"""One self-contained HTML page that compares predictions."""

import io
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from fgr_accel._core.files import StrPath, write_text
from fgr_accel._core.text import printable
from fgr_accel.metrics._registry import METRICS
from fgr_accel.metrics._table import Table
from fgr_accel.predictions import Predictions
from fgr_accel.predictions._predictions import binary_if_two_classes, in_sample_order
from fgr_accel.report import _plots, _summary
from fgr_accel.report._findings import excess_error, findings
from fgr_accel.report._pictures import Picture, data_url, thumbnail

_MOST_MODELS = 10  # as many as have a colour of their own
_MOST_DOMAINS_IN_FULL, _MOST_LABEL_CURVES, _MOST_MISTAKES = 4, 6, 12
_MAIN_METRICS = ("accuracy", "ece", "overconfidence")
_MAIN_RISK_METRICS = ("prevalence", "mean_risk", "calibration_intercept", "calibration_slope", "risk_brier", "auroc")


def write_report(
    models: Mapping[str, Predictions], path: StrPath, *, bins: int = 15, images: Callable[[int], Picture] | None = None
) -> str:
    """Write a page that compares up to 10 named sets of predictions. It loads nothing and runs no script.

    Those that have the same samples as the first are also compared with it pairwise. Domains are never pooled.

    Args:
        models: each model's predictions, under the name to show. The first is the baseline.
        path: the HTML file to write. An existing one is replaced atomically.
        bins: the number of equal-width bins. A diagram has at most 15, and fewer for few samples.
        images: gives the image of a sample, as a PIL image or a path, from its index in the first predictions. The
            page then shows the most confident mistakes, so it holds small copies of up to 12 images for each model.

    Returns:
        The sentences that open the page, as text to print.
    """
    if not 1 <= len(models) <= _MOST_MODELS:
        raise ValueError(f"A report compares 1 to {_MOST_MODELS} sets of predictions, got {len(models)}.")
    entries: list[dict[str, Any]] = []
    first = next(iter(models.values()))
    for index, (name, given) in enumerate(models.items()):
        predictions = binary_if_two_classes(in_sample_order(given, first))
        table = _summary.checked_table(predictions, bins)
        summary = _summary.summarise(predictions, table)
        entry = {"name": name, "color": matplotlib.colors.to_hex(f"C{index}"), "summary": summary, "table": table}
        entries.append(entry | {"predictions": predictions, "findings": findings(table, summary)})
        if images is not None and predictions.labelled.equal(first.labelled) and table.paired_with(entries[0]["table"]):
            entries[-1]["mistakes"] = _mistakes(predictions, table, images)

    pooled = [entry for entry in entries if "domains" not in entry["summary"]]
    sections = [_section(None, pooled)] if pooled else []
    sections += [_section(domain, _in_domain(entries, domain)) for domain in _domains_in_full(entries)]
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
        Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    )
    write_text(path, template.render(models=entries, sections=sections, severity=_severity(entries), words=_summary))
    return "\n\n".join("\n  ".join(map(printable, [f"{entry['name']}:", *entry["findings"]])) for entry in entries)


def _mistakes(predictions: Predictions, table: Table, images: Callable[[int], Picture]) -> list[dict[str, Any]]:
    """The samples with the most confident mistakes. Of several labels, each sample's worst is shown."""
    samples = np.flatnonzero(predictions.labelled.numpy())
    wrong = np.where(table.correct, 0, table.confidence).reshape(len(table), -1)
    worst, shown = wrong.max(1), []
    for row in np.argsort(-worst, kind="stable")[: min(_MOST_MISTAKES, np.count_nonzero(worst))]:
        if table.task == "multilabel":
            name = table.class_name(column := wrong[row].argmax())
            said, truth = (f"no {name}", name) if table.label[row, column] else (name, f"no {name}")
        else:
            said, truth = table.class_name(table.prediction[row]), table.class_name(table.label[row])
        sample = int(samples[row])
        name = f"sample {sample}" if predictions.row_names is None else predictions.row_names[sample]
        shown.append(
            {"name": name, "said": said, "truth": truth, "confidence": worst[row], "image": thumbnail(images(sample))}
        )
    return shown


def _domains_in_full(entries: list[dict[str, Any]]) -> list[str]:
    """The worst domains of any model, the very worst first; and the clean one, which the others are set against."""
    errors: dict[str, float] = {}
    for entry in entries:
        for domain, metrics in entry["summary"].get("domains", {}).items():
            errors[domain] = max(excess_error(metrics), errors.get(domain, -1.0))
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
    """The plots and tables of one domain, or of all samples."""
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
    return data_url(file.getvalue(), "image/svg+xml")
