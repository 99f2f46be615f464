"""Stored results as one tidy table, and the tables and the diagram of a run folder."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from fgr_accel._core.text import markdown_table
from fgr_accel.data import CORRUPTIONS, EXTRA_CORRUPTIONS
from fgr_accel.experiments._methods import method_info
from fgr_accel.experiments._post_hoc_methods import post_hoc_title
from fgr_accel.experiments._scoring import UNCALIBRATED, kind_of_images
from fgr_accel.experiments._task import CLEAN, UNSEEN
from fgr_accel.metrics._registry import METRICS
from fgr_accel.predictions import Predictions
from fgr_accel.report import plot_reliability
from fgr_accel.report._plots import diagram_bins

# The scale and the decimals in tables of what a run records besides the metrics of the registry.
_OTHER_METRICS = {"tpcr": (100, 2), "worst_group": (100, 1), "macro_f1": (100, 1), "pearson": (100, 1), "mse": (1, 3)}
_KEYS_OF_RESULTS = {"test": UNCALIBRATED, "test_after_temperature": "temperature"}
_UNCALIBRATED_COLUMNS = {"Accuracy %": "accuracy", "ECE %": "ece", "Conf. − acc. %": "overconfidence"}


def scale_of(metric: str) -> int:
    """The factor from a stored value to the unit of the tables."""
    return METRICS[metric].scale if metric in METRICS else _OTHER_METRICS[metric][0]


def digits_of(metric: str) -> int:
    return METRICS[metric].digits if metric in METRICS else _OTHER_METRICS[metric][1]


def spread(values: Iterable[float], digits: int = 1) -> str:
    """The mean, and for several values their standard deviation."""
    values = list(values)
    mean = f"{statistics.fmean(values):.{digits}f}"
    return mean if len(values) == 1 else f"{mean} ± {statistics.stdev(values):.{digits}f}"


def _tidy_rows(metrics: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [
        {"post_hoc": post_hoc, "test_set": test_set, **values}
        for post_hoc, by_test_set in metrics.items()
        for test_set, values in by_test_set.items()
    ]


def tidy_runs(runs: Sequence[Mapping[str, Any]]) -> Any:
    """A data frame with one row for each run, post-hoc method and test set.

    Its columns are `run` (an index into `runs`), `method`, `seed`, `post_hoc`, `test_set`, and each stored metric.
    """
    rows = []
    for index, run in enumerate(runs):
        metrics = {name: run[key] for key, name in _KEYS_OF_RESULTS.items() if key in run} | run.get("post_hoc", {})
        rows += [{"run": index, "method": run["method"], "seed": run["seed"], **row} for row in _tidy_rows(metrics)]
    return pd.DataFrame(rows)


def results_table(runs: Sequence[Mapping[str, Any]]) -> str:
    """Percentages: the mean ± standard deviation over seeds, or one seed's value with its 95% interval.

    "Shifted" is the mean of the shifts' own values.
    """
    frame = tidy_runs(runs)
    frame["images"] = frame.test_set.map(kind_of_images)
    columns = {title: (UNCALIBRATED, metric) for title, metric in _UNCALIBRATED_COLUMNS.items()}
    columns["ECE after T %"] = "temperature", "ece"
    if "macro_f1" in frame and frame.macro_f1.notna().all():
        columns["Macro F1 %"] = UNCALIBRATED, "macro_f1"
    others = [name for name in frame.post_hoc.unique() if name not in _KEYS_OF_RESULTS.values()]
    titled = [*columns.items(), *((f"ECE, {post_hoc_title(name)} %", (name, "ece")) for name in others)]

    rows = []
    for images, of_images in frame.groupby("images", sort=False):
        for method, part in of_images.groupby("method", sort=False):
            texts = []
            for _, (post_hoc, metric) in titled:
                by_seed = 100 * part[part.post_hoc == post_hoc].groupby("seed")[metric].mean()
                texts.append(spread(by_seed) if len(by_seed) else "")
                ends = (runs[part.run.iloc[0]].get("intervals") or {}).get(images, {}).get(metric)
                if len(by_seed) == 1 and post_hoc == UNCALIBRATED and ends:
                    texts[-1] += " ({:.1f} to {:.1f})".format(*(100 * end for end in ends))
            rows.append([images, _title_with_gammas(method, runs), *texts])
    return markdown_table(["Test images", "Method", *(title for title, _ in titled)], rows, text_columns=2)


def _title_with_gammas(method: str, runs: Sequence[Mapping[str, Any]]) -> str:
    title = method_info(method).title
    gammas = sorted({run["gamma"] for run in runs if run["method"] == method} - {None})
    kept = [entry.get("fine_tuning_kept") for run in runs if run["method"] == method for entry in run["validation"]]
    if set(kept) == {0}:
        title += " (undone: the first head alone)"
    return f"{title} (γ = {', '.join(f'{gamma:g}' for gamma in gammas)})" if gammas else title


def shifts_table(metrics: Mapping[str, Any], titles: Mapping[str, str], corruptions: str | None) -> str:
    """One model's metrics: a row for each corruption, over its severities, and the mean of the standard ones.

    Args:
        metrics: By post-hoc method, then by test set, then by metric.
        titles: The title of each post-hoc method that gets a column of its ECE.
        corruptions: "generated" or "official".
    """
    frame = pd.DataFrame(_tidy_rows(metrics))
    kinds = frame.test_set.str.partition("/")[0]
    frame["images"] = frame.test_set.where(kinds == UNSEEN, kinds)
    groups = {}
    for name, part in frame.groupby("images", sort=False):
        groups[f"{name} (extra)" if name in EXTRA_CORRUPTIONS else str(name)] = part
    standard = frame[frame.images.isin(CORRUPTIONS)]
    if len(standard):
        groups[f"mean of {standard.images.nunique()}, {corruptions}"] = standard

    rows = []
    for name, part in groups.items():
        means = 100 * part.groupby("post_hoc").mean(numeric_only=True)
        values = [*means.loc[UNCALIBRATED, list(_UNCALIBRATED_COLUMNS.values())], *means.loc[list(titles), "ece"]]
        rows.append([name, *(f"{value:.1f}" for value in values)])
    return markdown_table(
        ["Test images", *_UNCALIBRATED_COLUMNS, *(f"ECE, {title} %" for title in titles.values())], rows
    )


def reliability_figure(folders: Mapping[str, Path], corruptions: str | None) -> Figure:
    """A panel for the clean test images and one for the shifted, with a curve for each method's folder."""
    tests: dict[str, Any] = {method: Predictions.load(path / "test.safetensors") for method, path in folders.items()}
    panels = {"Clean test images": True}
    if any((test.domains != CLEAN).any() for test in tests.values()):
        panels[f"{corruptions.capitalize()} corruptions, pooled" if corruptions else "Unseen domain"] = False
    figure = Figure(figsize=(4.5 * len(panels), 4.6), layout="constrained")
    for ax, (heading, clean) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for method, test in tests.items():
            rows = test[(test.domains == CLEAN) == clean]
            plot_reliability(rows, ax=ax, label=method_info(method).title, bins=diagram_bins(len(rows)))
        ax.set_title(heading)
    return figure
