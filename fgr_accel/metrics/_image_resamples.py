"""A bootstrap over whole images, in memory that does not grow with their number.

Each image joins each resample a Poisson(1) number of times, which needs no knowledge of the other images.
"""

import zlib

import numpy as np

from fgr_accel._core.arrays import Array
from fgr_accel.metrics._info import MetricInfo
from fgr_accel.metrics._intervals import Interval
from fgr_accel.metrics._registry import METRICS
from fgr_accel.metrics._statistics import gap_excess, tails

_RESAMPLES, _FEWEST_IMAGES = 1000, 10
_BINNED = ("ece", "risk_ece")


class ImageResamples:
    """The streamed sums of every metric that has an interval, once for each resample."""

    def __init__(self) -> None:
        self.images = 0
        self.pixels = 0
        self.sums: dict[str, Array] = {}

    def add_image(self, sums: dict[str, Array]) -> None:
        kept = {name: values for name, values in sums.items() if name == "rows" or METRICS[name].interval is not None}
        # The image seeds its own counts, so neither the order nor the division among processes matters.
        seed = zlib.crc32(b"".join(values.tobytes() for values in kept.values()))
        counts = np.random.default_rng(seed).poisson(1, _RESAMPLES)
        with np.errstate(invalid="ignore"):  # an infinite NLL
            self._add({name: np.multiply.outer(counts, values) for name, values in kept.items()})
        self.images += int(sums["rows"] > 0)
        self.pixels += int(sums["rows"])

    def merge(self, other: "ImageResamples") -> None:
        self._add(other.sums)
        self.images, self.pixels = self.images + other.images, self.pixels + other.pixels

    def interval(self, info: MetricInfo, totals: dict[str, Array], level: float) -> Interval:
        """`totals` are the sums of all images, each taken once."""
        if self.pixels != totals["rows"] or self.images < _FEWEST_IMAGES:
            raise ValueError(
                f"This interval resamples score maps. It needs {_FEWEST_IMAGES} of them or more, and no other rows; "
                f"there are {self.images}. For rows, use fgr_accel.metrics.interval."
            )
        if info.streaming is None or info.name not in self.sums:
            raise ValueError(f"There is no interval for {info.name!r}. Choose one of {list(self.sums)[1:]}.")
        value, filled = info.streaming.value(totals[info.name], self.pixels), self.sums["rows"] > 0
        resamples, rows = self.sums[info.name][filled], self.sums["rows"][filled]
        if info.name in _BINNED:
            gaps, drawn = _gaps(totals[info.name]), np.array([_gaps(sums) for sums in resamples])
            standard_errors = drawn.std(0)
            least, most = np.array([gap_excess(gaps, one, standard_errors) for one in drawn]).T
        else:
            least = most = value - np.array(list(map(info.streaming.value, resamples, rows)))
        lower, upper = tails(level)
        ends = min(value - np.quantile(most, upper), value), max(value - np.quantile(least, lower), value)
        return Interval(value, *np.clip(ends, *info.bounds).tolist())

    def _add(self, sums: dict[str, Array]) -> None:
        self.sums |= {name: self.sums.get(name, 0) + values for name, values in sums.items()}


def _gaps(sums: Array) -> Array:
    """The weighted gaps whose absolute values add up to the ECE, from bin sums [3, bins] or [labels, 3, bins]."""
    count, score, hits = np.moveaxis(sums.reshape(-1, *sums.shape[-2:]), 1, 0)
    rows = count.sum(1, keepdims=True)
    return ((hits - score) / np.maximum(rows, 1) / np.count_nonzero(rows)).ravel()
