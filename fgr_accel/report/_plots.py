"""Plots of predictions."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from scipy.stats import beta

from fgr_accel.metrics._bins import Bins, width_edges
from fgr_accel.metrics._rows import top_label_of
from fgr_accel.predictions import Predictions


def plot_reliability(
    predictions: Predictions, *, ax: Axes | None = None, label: str | None = None, bins: int = 15
) -> Axes:
    """Accuracy against mean confidence in each equal-width bin, with 95% Clopper–Pearson intervals.

    Below the diagonal the model is over-confident. Call it again with the same axes to add a model.
    """
    ax = _axes(ax)
    binned = Bins.of(*top_label_of(predictions), width_edges(bins))
    count, score, hits = (values[binned.count > 0] for values in binned)
    low = np.nan_to_num(beta.ppf(0.025, hits, count - hits + 1), nan=0)
    high = np.nan_to_num(beta.ppf(0.975, hits + 1, count - hits), nan=1)
    if not ax.lines:
        ax.plot([0, 1], [0, 1], color="0.6", linestyle="--", linewidth=1)
    (line,) = ax.plot(score / count, hits / count, marker="o", markersize=4, label=_plain(label))
    ax.vlines(score / count, low, high, color=line.get_color(), alpha=0.35)
    ax.set(xlim=(0, 1.02), ylim=(0, 1.02), xlabel="Confidence", ylabel="Accuracy")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return _finish(ax, label)


def _axes(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(layout="constrained")[1]
    return ax


def _plain(text: str | None) -> str | None:
    """A name as matplotlib must be given it: dollars would start maths, and a leading underscore would hide it."""
    return None if text is None else (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def _finish(ax: Axes, label: str | None) -> Axes:
    ax.grid(color="0.92")
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)
    if label is not None:
        ax.legend(frameon=False, loc="upper left")
    return ax
