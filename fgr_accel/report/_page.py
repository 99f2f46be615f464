"""One self-contained HTML page that compares predictions."""

import base64
import io
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from fgr_accel._core.files import StrPath, write_text
from fgr_accel.metrics import METRICS, Table
from fgr_accel.predictions import Predictions
from fgr_accel.report import _plots, _summary

_MOST_MODELS = 10  # as many as have a colour of their own


def write_report(models: Mapping[str, Predictions], path: StrPath, *, bins: int = 15) -> None:
    """Write a page that compares up to 10 named sets of predictions. It loads nothing and runs no script.

    Those that have the same rows as the first are also compared with it pairwise.

    Args:
        models: each model's predictions, under the name to show. The first is the baseline.
        path: the HTML file to write. An existing one is replaced atomically.
        bins: the number of equal-width bins.
    """
    if not 1 <= len(models) <= _MOST_MODELS:
        raise ValueError(f"A report compares 1 to {_MOST_MODELS} sets of predictions, got {len(models)}.")
    tables = [Table.of(predictions, bins) for predictions in models.values()]
    entries = []
    for index, ((name, predictions), table) in enumerate(zip(models.items(), tables, strict=True)):
        table.warn_if_near_chance()
        summary, color = _summary.summarise(predictions, table), f"C{index}"
        paired = index > 0 and tables[0].paired_with(table) is not None
        entries.append(
            {
                "name": name,
                "color": matplotlib.colors.to_hex(color),
                "summary": summary,
                "comparison": _summary.compare(table, tables[0]) if paired else None,
                "reliability": _reliability(table, color),
                "classes": _classes(table, color),
            }
        )
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
        Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    )
    page = template.render(models=entries, severity=_severity(entries), bins=bins, metrics=METRICS, words=_summary)
    write_text(path, page)


def _reliability(table: Table, color: str) -> str:
    figure = Figure(figsize=(4.4, 5.2), layout="constrained")
    diagram, histogram = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    _plots.draw_reliability(table, diagram, label=None, color=color).set_xlabel("")
    _plots.draw_confidence(table, histogram, label=None, color=color)
    return _embed(figure)


def _classes(table: Table, color: str) -> str:
    figure = Figure(figsize=(4.8, 3.8), layout="constrained")
    _plots.draw_worst_classes(table, figure.subplots(), color)
    return _embed(figure)


def _severity(entries: list[dict[str, Any]]) -> str | None:
    graded = [entry for entry in entries if any(map(_plots.severity_of, entry["summary"].get("domains", ())))]
    if not graded:
        return None
    figure = Figure(figsize=(9.6, 3.6), layout="constrained")
    for ax, metric in zip(figure.subplots(1, 2), ("ece", "accuracy"), strict=True):
        for entry in graded:
            label = entry["name"][-40:] if metric == "ece" else None
            _plots.draw_severity(entry["summary"]["domains"], ax, label, metric, entry["color"])
    figure.axes[0].set_ylim(bottom=0)
    return _embed(figure)


def _embed(figure: Figure) -> str:
    file = io.BytesIO()
    # Text stays text, so the browser's fonts draw the scripts that matplotlib's lack.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(file, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
