"""The table and the diagram of a run folder, drawn from its files."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fgr_accel.experiments._config import METHODS
from fgr_accel.experiments._scoring import CLEAN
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
                _spread([_value(run[part], metric, images == "Clean") for run in seeds])
                for part, metric in _COLUMNS.values()
            ]
            rows.append([images, METHODS[method].title + (f" (γ = {gammas})" if gammas else ""), *cells])
    return markdown_table(["Test images", "Method", *(f"{name} %" for name in _COLUMNS)], rows, text_columns=2)


def _value(domains: Mapping[str, Mapping[str, float]], metric: str, clean: bool) -> float:
    return statistics.fmean(100 * cell[metric] for name, cell in domains.items() if (name == CLEAN) == clean)


def _spread(values: list[float]) -> str:
    return f"{statistics.fmean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else "")


def reliability_figure(folders: Mapping[str, Path]) -> Figure:
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    clean, shifted = figure.subplots(1, 2)
    for method, folder in folders.items():
        test = Predictions.load(folder / "test.safetensors")
        plot_reliability(test[test.domains == CLEAN], ax=clean, label=METHODS[method].title)
        plot_reliability(test[test.domains != CLEAN], ax=shifted, label=METHODS[method].title)
    clean.set_title("Clean test images")
    shifted.set_title("Generated corruptions, pooled")
    return figure
