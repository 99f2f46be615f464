"""The table and the diagram of a run folder, drawn from its files."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fgr_accel.data import CORRUPTIONS, EXTRA_CORRUPTIONS
from fgr_accel.experiments._methods import METHODS
from fgr_accel.experiments._setup import CLEAN, UNSEEN
from fgr_accel.predictions import Predictions
from fgr_accel.report import plot_reliability
from fgr_accel.report._tables import markdown_table

_COLUMNS = {
    "Accuracy": ("test", "accuracy"),
    "ECE": ("test", "ece"),
    "Conf. − acc.": ("test", "overconfidence"),
    "ECE after T": ("test_after_temperature", "ece"),
}


def results_table(runs: Sequence[Mapping[str, Any]]) -> str:
    """Percentages, as mean ± standard deviation over the seeds. "Shifted" is the mean of the shifts' own values."""
    rows = []
    for images in ("Clean", "Shifted"):
        for method in dict.fromkeys(run["method"] for run in runs):
            seeds = [run for run in runs if run["method"] == method]
            gammas = ", ".join(f"{g:g}" for g in sorted({run["gamma"] for run in seeds} - {None}))
            cells = [
                spread([_value(run[part], metric, images == "Clean") for run in seeds])
                for part, metric in _COLUMNS.values()
            ]
            rows.append([images, METHODS[method].title + (f" (γ = {gammas})" if gammas else ""), *cells])
    return markdown_table(["Test images", "Method", *(f"{name} %" for name in _COLUMNS)], rows, text_columns=2)


def _value(domains: Mapping[str, Mapping[str, float]], metric: str, clean: bool) -> float:
    return statistics.fmean(100 * cell[metric] for name, cell in domains.items() if (name == CLEAN) == clean)


def spread(values: Sequence[float], digits: int = 1) -> str:
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{deviation}"


def reliability_figure(folders: Mapping[str, Path], corruptions: str | None) -> Figure:
    tests: dict[str, Any] = {method: Predictions.load(path / "test.safetensors") for method, path in folders.items()}
    panels = {"Clean test images": True}
    if any((test.domains != CLEAN).any() for test in tests.values()):
        panels[f"{corruptions.capitalize()} corruptions, pooled" if corruptions else "Unseen domain"] = False
    figure = Figure(figsize=(4.5 * len(panels), 4.6), layout="constrained")
    for ax, (title, clean) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for method, test in tests.items():
            plot_reliability(test[(test.domains == CLEAN) == clean], ax=ax, label=METHODS[method].title)
        ax.set_title(title)
    return figure


def shifts_table(figures: Mapping[str, Any]) -> str:
    """One model's figures: a row for each corruption, over its severities, and the mean of the standard ones."""
    groups: dict[str, list[str]] = {}
    for cell in figures["test"]:
        groups.setdefault(cell if cell.startswith(UNSEEN) else cell.split("/")[0], []).append(cell)
    standard = [name for name in groups if name in CORRUPTIONS]
    if standard:
        groups[f"mean of {len(standard)}, {figures['corruptions']}"] = [c for name in standard for c in groups[name]]
    columns = [("test", metric) for metric in ("accuracy", "ece", "overconfidence")] + [("test_calibrated", "ece")]
    rows = [
        [name + " (extra)" * (name in EXTRA_CORRUPTIONS)]
        + [f"{100 * statistics.fmean(figures[part][cell][metric] for cell in cells):.1f}" for part, metric in columns]
        for name, cells in groups.items()
    ]
    return markdown_table(["Test images", "Accuracy %", "ECE %", "Conf. − acc. %", "ECE calibrated %"], rows)
