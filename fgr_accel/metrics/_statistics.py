"""The ways in which a metric can be resampled. A record in the registry names one of them as its interval."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fgr_accel._core.arrays import Array
from fgr_accel.metrics._table import Table

Rows = Array | slice


@dataclass(frozen=True)
class Statistic:
    """A metric on one table, in the form that the bootstrap needs.

    Attributes:
        value: the metric on all rows.
        excess: from a resample's rows, the least and the most by which the estimate may lie above the truth.
        exact: the interval at a given level, where a formula makes the bootstrap unnecessary.
        gaps: for an ECE, each bin's weighted gap on the given rows.
        if_calibrated: for an ECE, the values that a calibrated model would show, simulated from a given seed.
    """

    value: float
    excess: Callable[[Array], tuple[float, float]]
    exact: Callable[[float], tuple[Array, Array]] | None = None
    gaps: Callable[[Rows], Array] | None = None
    if_calibrated: Callable[[int], Array] | None = None


def percentile(function: Callable[[Rows], float]) -> Statistic:
    """The plain bootstrap of any function of the chosen rows."""
    value = function(slice(None))

    def excess(rows: Array) -> tuple[float, float]:
        difference = value - function(rows)
        return difference, difference

    return Statistic(value, excess)


def mean(values: Array) -> Statistic:
    """The mean of one value a row."""
    return percentile(lambda rows: float(values[rows].mean()))


def proportion(hits: Array) -> Statistic:
    """The share of true values, which has an exact interval."""
    return replace(mean(hits), exact=lambda level: proportion_interval(hits.sum(), len(hits), level))


def resampled(metric: Callable[..., float], table: Table) -> Statistic:
    """Any metric that takes `confidence=` and `correct=`, computed again on each resample."""
    return percentile(lambda rows: metric(confidence=table.confidence[rows], correct=table.correct[rows]))


def binned_error(table: Table, edges: Array) -> Statistic:
    """An ECE, which is Σ|gap|. Noise in a gap of known sign adds with that sign; near 0 it may add either way."""
    residual, index = table.correct - table.confidence, np.searchsorted(edges, table.confidence)

    def gaps_of(rows: Rows) -> Array:
        chosen = index[rows]
        return np.bincount(chosen, residual[rows], table.bins) / len(chosen)

    gaps = gaps_of(slice(None))
    unsure = np.abs(gaps) < 2 * np.sqrt(np.bincount(index, residual**2, table.bins)) / len(index)

    def excess(rows: Array) -> tuple[float, float]:
        noise = gaps_of(rows) - gaps
        signed = np.sign(gaps) * noise
        return signed.sum(), np.where(unsure, np.abs(noise), signed).sum()

    return Statistic(
        float(np.abs(gaps).sum()),
        excess,
        gaps=gaps_of,
        if_calibrated=lambda seed: calibrated_errors(table.confidence, edges, seed),
    )


def calibrated_errors(confidence: Array, edges: Array, seed: int) -> Array:
    """1,000 ECEs of a calibrated model. Rows of a bin within 0.001 of each other are drawn as one binomial."""
    index = np.searchsorted(edges, confidence)
    group = index + (confidence * 1000).astype(np.int64)  # both rise with the confidence
    count = np.bincount(group)
    expected, bin_of = (np.bincount(group, weights)[count > 0] for weights in (confidence, index))
    count = count[count > 0]
    gaps = np.random.default_rng(seed).binomial(count, np.minimum(expected / count, 1), (1000, len(count))) - expected
    starts = np.flatnonzero(np.diff(bin_of / count, prepend=-1))
    return np.abs(np.add.reduceat(gaps, starts, axis=1)).sum(1) / len(confidence)


def proportion_interval(hits: Array, count: Array | int, level: float = 0.95) -> tuple[Array, Array]:
    """The ends of the Clopper–Pearson interval for `hits` out of `count`."""
    from scipy.special import betaincinv

    lower, upper = tails(level)
    low, high = betaincinv(hits, count - hits + 1, lower), betaincinv(hits + 1, count - hits, upper)
    return np.where(hits > 0, low, 0), np.where(hits < count, high, 1)


def tails(level: float) -> tuple[float, float]:
    """The two quantiles between which `level` of a distribution lies."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95; got {level!r}.")
    return (1 - level) / 2, (1 + level) / 2
