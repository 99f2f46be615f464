"""The calibration curve of a risk, on log-odds axes, where 0.1% and 1% are as far apart as 10% and 50%."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from fgr_accel._core.arrays import IGNORE
from fgr_accel.metrics._risk import risk_curve
from fgr_accel.metrics._statistics import proportion_interval
from fgr_accel.metrics._table import Table

_TICKS = (0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999)
_LEAST = 2e-4  # a share of 0 has no log-odds, and is drawn here


def draw_risk_curve(table: Table, ax: Axes, label: str | None, color: Any) -> None:
    """Several labels are pooled."""
    known = table.risks.outcome != IGNORE
    _, (count, score, hits) = risk_curve(table.risks.risk[known], table.risks.outcome[known])
    x, y, low, high = np.clip([score / count, hits / count, *proportion_interval(hits, count)], _LEAST, 1 - _LEAST)
    shown = [0.05, 0.6, *x, *y]
    if ax.lines:
        shown += [value for line in ax.lines[1:] for value in np.ravel(line.get_xydata())]
    else:
        ax.plot([_LEAST / 2, 1 - _LEAST / 2], [_LEAST / 2, 1 - _LEAST / 2], color="0.6", linestyle="--", linewidth=1)
    (line,) = ax.plot(x, y, marker="o", markersize=4, color=color, label=label)
    ax.vlines(x, low, high, color=line.get_color(), alpha=0.5)
    limits = min(shown) / 1.6, 1 - (1 - max(shown)) / 1.6
    ax.set(xscale="logit", yscale="logit", xlim=limits, ylim=limits, xlabel="Predicted risk", ylabel="Share positive")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(FixedLocator(_TICKS))
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:g}%"))
