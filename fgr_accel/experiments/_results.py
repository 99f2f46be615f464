"""The table and the diagram of a run folder, drawn from its files."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fgr_accel.data import CORRUPTIONS, EXTRA_CORRUPTIONS
from fgr_accel.experiments._methods import METHODS
from fgr_accel.experiments._post_hoc_names import title
from fgr_accel.experiments._setup import CLEAN, UNSEEN
from fgr_accel.predictions import Predictions
from fgr_accel.report import markdown_table, plot_reliability

_COLUMNS = {
    "Accuracy": ("test", "accuracy"),
    "ECE": ("test", "ece"),
    "Conf. − acc.": ("test", "overconfidence"),
    "ECE after T": ("test_after_temperature", "ece"),
}


def results_table(runs: Sequence[Mapping[str, Any]]) -> str:
    """Percentages, as mean ± standard deviation over the seeds. "Shifted" is the mean of the shifts' own values."""
    rows = []
    kinds = {name: _kind(name) for name in runs[0]["test"]}
    others = list(runs[0].get("post_hoc", {}))
    for images in dict.fromkeys(kinds.values()):
        cells = [name for name, kind in kinds.items() if kind == images]
        for method in dict.fromkeys(run["method"] for run in runs):
            seeds = [run | run.get("post_hoc", {}) for run in map(dict, runs) if run["method"] == method]
            gammas = ", ".join(f"{g:g}" for g in sorted({run["gamma"] for run in seeds} - {None}))
            columns = [*_COLUMNS.values(), *((name, "ece") for name in others)]
            values = [spread([_mean(run[part], metric, cells) for run in seeds]) for part, metric in columns]
            rows.append([images, METHODS[method].title + (f" (γ = {gammas})" if gammas else ""), *values])
    header = [*_COLUMNS, *(f"ECE, {title(name)}" for name in others)]
    return markdown_table(["Test images", "Method", *(f"{name} %" for name in header)], rows, text_columns=2)


def _kind(cell: str) -> str:
    return (
        "Clean" if cell == CLEAN else cell.replace(f"{UNSEEN}/", "Unseen: ") if cell.startswith(UNSEEN) else "Shifted"
    )


def _mean(figures: Mapping[str, Mapping[str, float]], metric: str, cells: Sequence[str]) -> float:
    return 100 * statistics.fmean(figures[cell][metric] for cell in cells)


def spread(values: Sequence[float], digits: int = 1) -> str:
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{deviation}"


def reliability_figure(folders: Mapping[str, Path], corruptions: str | None) -> Figure:
    tests: dict[str, Any] = {method: Predictions.load(path / "test.safetensors") for method, path in folders.items()}
    panels = {"Clean test images": True}
    if any((test.domains != CLEAN).any() for test in tests.values()):
        panels[f"{corruptions.capitalize()} corruptions, pooled" if corruptions else "Unseen domain"] = False
    figure = Figure(figsize=(4.5 * len(panels), 4.6), layout="constrained")
    for ax, (heading, clean) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for method, test in tests.items():
            plot_reliability(test[(test.domains == CLEAN) == clean], ax=ax, label=METHODS[method].title)
        ax.set_title(heading)
    return figure


def shifts_table(figures: Mapping[str, Any], maps: Sequence[str]) -> str:
    """One model's figures: a row for each corruption, over its severities, and the mean of the standard ones."""
    groups: dict[str, list[str]] = {}
    for cell in figures["test"]:
        groups.setdefault(cell if cell.startswith(UNSEEN) else cell.split("/")[0], []).append(cell)
    standard = [name for name in groups if name in CORRUPTIONS]
    if standard:
        groups[f"mean of {len(standard)}, {figures['corruptions']}"] = [c for name in standard for c in groups[name]]
    columns = [("test", metric) for metric in ("accuracy", "ece", "overconfidence")] + [(name, "ece") for name in maps]
    rows = [
        [
            name + " (extra)" * (name in EXTRA_CORRUPTIONS),
            *(f"{_mean(figures[part], metric, cells):.1f}" for part, metric in columns),
        ]
        for name, cells in groups.items()
    ]
    titles = [f"ECE, {'calibrated' if name == 'test_calibrated' else title(name)} %" for name in maps]
    return markdown_table(["Test images", "Accuracy %", "ECE %", "Conf. − acc. %", *titles], rows)
