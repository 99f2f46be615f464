"""Plots of predictions."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator, PercentFormatter

from fgr_accel._core.arrays import IGNORE
from fgr_accel.metrics import measure_domains
from fgr_accel.metrics._registry import METRICS
from fgr_accel.metrics._risk import risk_curve
from fgr_accel.metrics._statistics import proportion_interval
from fgr_accel.metrics._table import Table
from fgr_accel.predictions import Predictions
from fgr_accel.report._findings import worst_classes

_FEW_ROWS = 10
_TICKS = (0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999)
_LEAST = 2e-4  # a share of 0 has no log-odds, and is drawn here


def plot_reliability(
    predictions: Predictions, *, ax: Axes | None = None, label: str | None = None, bins: int = 15, color: Any = None
) -> Axes:
    """Accuracy against mean confidence in each equal-width bin, with 95% Clopper–Pearson intervals.

    Below the diagonal the model is over-confident. Bins of fewer than 10 samples are faint and left off the line.
    Call it again with the same axes to add a model. For a binary or multi-label task, it draws the prevalence
    against the risk, in bins and on axes that suit rare events.

    Args:
        predictions: the scores and labels.
        ax: the matplotlib axes to draw on. By default a new figure is made.
        label: the model's name in the legend.
        bins: the number of equal-width bins.
        color: any matplotlib colour.

    Returns:
        The axes that were drawn on.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from fgr_accel.predictions import Predictions
        >>> from fgr_accel.report import plot_reliability
        >>> predictions = Predictions(probs=[[0.25, 0.75]] * 20, labels=[1, 0] * 10)
        >>> ax = plot_reliability(predictions, ax=Figure().subplots(), label="my model")
        >>> ax.get_xlabel(), ax.get_ylabel()
        ('Confidence', 'Accuracy')
    """
    return draw_reliability(Table.of(predictions, bins), _axes(ax), label, color)


def diagram_bins(rows: int) -> int:
    """As many bins as leave most of them a readable number of samples: 4 for 60 samples, and 15 from about 3,000."""
    return min(max(round(rows ** (1 / 3)), 4), 15)


def draw_reliability(table: Table, ax: Axes, label: str | None, color: Any) -> Axes:
    """`plot_reliability`, for a table that is already built."""
    if table.task != "multiclass":
        return _draw_risk_curve(table, ax, label, color)
    binned = table.binned
    count, score, hits = (values[binned.count > 0] for values in binned)
    x, y, solid = score / count, hits / count, count >= _FEW_ROWS
    if not ax.lines:
        ax.plot([0, 1], [0, 1], color="0.6", linestyle="--", linewidth=1)
    (line,) = ax.plot(x[solid], y[solid], marker="o", markersize=4, color=color, label=_plain(label))
    ax.plot(x[~solid], y[~solid], "o", markersize=3, color=line.get_color(), alpha=0.3)
    ax.vlines(x, *proportion_interval(hits, count), color=line.get_color(), alpha=np.where(solid, 0.5, 0.12))
    ax.set(xlim=(0, 1.02), ylim=(-0.02, 1.02), xlabel="Confidence", ylabel="Accuracy")
    return _finish(ax, label, "xy")


def plot_confidence(
    predictions: Predictions, *, ax: Axes | None = None, label: str | None = None, bins: int = 15, color: Any = None
) -> Axes:
    """The share of the samples in each bin of `plot_reliability`.

    Args:
        predictions: the scores and labels.
        ax, label, bins, color: as for `plot_reliability`.

    Returns:
        The axes that were drawn on.
    """
    return draw_confidence(Table.of(predictions, bins), _axes(ax), label, color)


def draw_confidence(table: Table, ax: Axes, label: str | None, color: Any) -> Axes:
    """`plot_confidence`, for a table that is already built."""
    _require_top_class(table)
    bins, shares = table.bins, table.binned.count / len(table)
    ax.bar((np.arange(bins) + 0.5) / bins, shares, 0.92 / bins, alpha=0.7, color=color, label=_plain(label))
    ax.set(xlim=(0, 1.02), xlabel="Confidence", ylabel="Samples")
    return _finish(ax, label, "xy")


def plot_severity(
    predictions: Predictions,
    *,
    ax: Axes | None = None,
    label: str | None = None,
    metric: str = "ece",
    bins: int = 15,
    color: Any = None,
) -> Axes:
    """A metric of `measure` against shift severity: the mean over the domains of each severity.

    A domain named "fog/3" has severity 3, and one named "clean" has severity 0.

    Args:
        predictions: scores and labels with domains.
        metric: one of `list_metrics()`.
        ax, label, bins, color: as for `plot_reliability`.

    Returns:
        The axes that were drawn on.
    """
    return draw_severity(measure_domains(predictions, bins)["domains"], _axes(ax), label, metric, color)


def severity_of(domain: str) -> int | None:
    """The severity in a domain's name, or None if it has none."""
    if domain.lower() == "clean":
        return 0
    match = re.fullmatch(r"\D.*/([0-9]{1,2})", domain)
    return int(match[1]) if match else None


def draw_severity(domains: dict[str, Any], ax: Axes, label: str | None, metric: str, color: Any) -> Axes:
    """`plot_severity`, for metrics that are already computed."""
    values = defaultdict(list)
    for name, metrics in domains.items():
        if metric not in metrics.keys() & METRICS.keys():
            raise ValueError(f"These predictions have no metric {metric!r}. Choose one of {list(metrics)[1:]}.")
        if (severity := severity_of(name)) is not None:
            values[severity].append(metrics[metric])
    if not any(values):
        raise ValueError('No domain has a severity. Name them as shift/severity, such as "fog/3".')
    levels = sorted(values)
    ax.plot(levels, [np.mean(values[level]) for level in levels], marker="o", color=color, label=_plain(label))
    ax.set(xlabel="Severity (0 is clean)", ylabel=METRICS[metric].title)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _finish(ax, label, "y" if METRICS[metric].percent else "", "best")


def plot_worst_classes(predictions: Predictions, *, ax: Axes | None = None, count: int = 10, color: Any = "C0") -> Axes:
    """Mean confidence beside accuracy, for the predicted classes in which the two are furthest apart.

    Classes are ranked by that gap in standard errors, so that a class of a few samples does not lead by chance.

    Args:
        predictions: the scores and labels.
        count: the most classes to show.
        ax, color: as for `plot_reliability`.

    Returns:
        The axes that were drawn on.
    """
    return draw_worst_classes(Table.of(predictions), _axes(ax), color, count)


def draw_worst_classes(table: Table, ax: Axes, color: Any, count: int = 10) -> Axes:
    """`plot_worst_classes`, for a table that is already built."""
    _require_top_class(table)
    worst = worst_classes(table, count)
    ticks = [_plain(f"{entry.name[:24]} ({entry.rows:,})") for entry in worst]
    places, accuracy, mean = np.arange(len(worst)), [c.accuracy for c in worst], [c.confidence for c in worst]
    ax.hlines(places, accuracy, mean, color="0.7", zorder=1)
    ax.plot(accuracy, places, "o", color="0.15", label="Accuracy")
    ax.plot(mean, places, "D", markersize=5, color=color, label="Confidence")
    ax.set_yticks(places, ticks)
    ax.set(ylim=(len(worst) - 0.5, -0.5), ylabel="Predicted class (samples)")
    ax.legend(frameon=False, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.08))
    return _finish(ax, None, "x")


def draw_precision(table: Table, ax: Axes, label: str | None, color: Any) -> Axes:
    """The accuracy of the most confident samples against their share, at each threshold that keeps 10 or more."""
    order = np.argsort(-table.confidence, kind="stable")
    kept = np.flatnonzero(np.diff(table.confidence[order], append=-1)) + 1  # a threshold cannot split a tie
    kept = kept[kept >= min(_FEW_ROWS, len(table))]
    kept = kept[np.unique(np.linspace(0, len(kept) - 1, 300).round().astype(int))]
    precision = table.correct[order].cumsum()[kept - 1] / kept
    ax.plot(kept / len(table), precision, color=color, marker="o" if len(kept) < 20 else None, label=_plain(label))
    ax.set(xlim=(0, 1.02), xlabel="Samples accepted (coverage)", ylabel="Right among those (precision)")
    return _finish(ax, label, "xy", "lower left")


def draw_label(table: Table, column: int, ax: Axes, color: Any) -> None:
    """The calibration curve of one label, under its name."""
    draw_reliability(table.of_label(column), ax, None, color).set(xlabel="", ylabel="")
    ax.set_title(_plain(table.label_names[column][:24]), fontsize="medium")
    ax.tick_params(labelsize="x-small")


def _require_top_class(table: Table) -> None:
    if table.task == "multilabel":
        raise ValueError("This plot is about the top class, which a multi-label task lacks. Use plot_reliability.")


def _axes(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(layout="constrained")[1]
    return ax


def _plain(text: str | None) -> str:
    """A name as matplotlib must be given it: dollars would start maths, and a leading underscore would hide it."""
    text = "".join(character if character.isprintable() else " " for character in text or "")
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def _finish(ax: Axes, label: str | None, percent_axes: str, legend: Any = "upper left") -> Axes:
    for name in percent_axes:
        getattr(ax, f"{name}axis").set_major_formatter(PercentFormatter(1))
    ax.grid(color="0.92")
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)
    if label is not None:
        ax.legend(frameon=False, loc=legend)
    return ax


def _draw_risk_curve(table: Table, ax: Axes, label: str | None, color: Any) -> Axes:
    """A risk's calibration curve, on log-odds axes, which spread out rare events. Several labels are pooled."""
    known = table.risks.outcome != IGNORE
    _, (count, score, hits) = risk_curve(table.risks.risk[known], table.risks.outcome[known])
    x, y, low, high = np.clip([score / count, hits / count, *proportion_interval(hits, count)], _LEAST, 1 - _LEAST)
    shown = [0.05, 0.6, *x, *y]
    if ax.lines:
        shown += [value for line in ax.lines[1:] for value in np.ravel(line.get_xydata())]
    else:
        ax.plot([_LEAST / 2, 1 - _LEAST / 2], [_LEAST / 2, 1 - _LEAST / 2], color="0.6", linestyle="--", linewidth=1)
    (line,) = ax.plot(x, y, marker="o", markersize=4, color=color, label=_plain(label))
    ax.vlines(x, low, high, color=line.get_color(), alpha=0.5)
    limits = min(shown) / 1.6, 1 - (1 - max(shown)) / 1.6
    ax.set(xscale="logit", yscale="logit", xlim=limits, ylim=limits, xlabel="Predicted risk", ylabel="Share positive")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(FixedLocator(_TICKS))
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:g}%"))
    return _finish(ax, label, "")
