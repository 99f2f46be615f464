"""The ways in which a metric can be resampled. A record in the registry names one of them as its interval."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from fgr_accel._core.arrays import IGNORE, Array
from fgr_accel.metrics._bins import width_edges
from fgr_accel.metrics._table import Table

Rows = Array | slice


@dataclass(frozen=True)
class Statistic:
    """A metric on one table, in the form that the bootstrap needs.

    Attributes:
        value: the metric on all samples.
        excess: from a resample's samples, the least and the most by which the estimate may lie above the truth.
        exact: the interval at a given level, where a formula makes the bootstrap unnecessary.
        gaps: for an ECE, each bin's weighted gap on the given samples.
        if_calibrated: for an ECE, the values that a calibrated model would show, simulated from a given seed.
        width: how many values of each sample a resample reads.
    """

    value: float
    excess: Callable[[Array], tuple[float, float]]
    exact: Callable[[float], tuple[Array, Array]] | None = None
    gaps: Callable[[Rows], Array] | None = None
    if_calibrated: Callable[[int], Array] | None = None
    width: int = 1


def percentile(function: Callable[[Rows], float]) -> Statistic:
    """The plain bootstrap of any function of the chosen samples."""
    value = function(slice(None))

    def excess(rows: Array) -> tuple[float, float]:
        difference = value - function(rows)
        return difference, difference

    return Statistic(value, excess)


def mean(values: Array) -> Statistic:
    """The mean of one value a sample."""
    return percentile(lambda rows: float(values[rows].mean()))


def linearised(value: float, influence: Array) -> Statistic:
    """An estimate that a resample moves by the mean of its samples' `influence`."""
    return percentile(lambda rows: value if isinstance(rows, slice) else value + float(influence[rows].mean()))


def proportion(hits: Array) -> Statistic:
    """The share of true values, which has an exact interval."""
    return replace(mean(hits), exact=lambda level: proportion_interval(hits.sum(), len(hits), level))


def resampled(metric: Callable[..., float], table: Table) -> Statistic:
    """Any metric that takes `confidence=` and `correct=`, computed again on each resample."""
    return percentile(lambda rows: metric(confidence=table.confidence[rows], correct=table.correct[rows]))


def binned_error(table: Table, edges: Array) -> Statistic:
    """The ECE of the top class."""
    statistic = _sum_of_gaps(table.correct - table.confidence, np.searchsorted(edges, table.confidence), table.bins)
    return replace(statistic, if_calibrated=cache(partial(calibrated_errors, table.confidence, edges)))


def risk_error(table: Table) -> Statistic:
    """The mean over the labels of the ECE of the risk."""
    risks, edges = table.risks, width_edges(table.bins)
    known, width = risks.outcome != IGNORE, risks.risk.shape[1]
    weight = len(table) / np.maximum(known.sum(0), 1) / known.any(0).sum()
    index = np.searchsorted(edges, risks.risk) + table.bins * np.arange(width)

    @cache
    def if_calibrated(seed: int) -> Array:
        groups = 1000 if width == 1 else 30  # the mean over several labels hides what coarser groups lose
        return np.mean(
            [calibrated_errors(label.risk, edges, seed + at, groups) for at, label in enumerate(risks.labels())], 0
        )

    statistic = _sum_of_gaps((risks.outcome - risks.risk) * known * weight, index, table.bins * width)
    return replace(statistic, if_calibrated=if_calibrated, width=width)


def _sum_of_gaps(residual: Array, index: Array, bins: int) -> Statistic:
    """An ECE, which is Σ|gap|, from the residuals [N, ...] and their bins."""
    residual, index = np.ascontiguousarray(residual), np.ascontiguousarray(index)  # a resample takes whole rows

    def gaps_of(rows: Rows) -> Array:
        chosen = index[rows]
        return np.bincount(chosen.ravel(), residual[rows].ravel(), bins) / len(chosen)

    gaps = gaps_of(slice(None))
    standard_errors = np.sqrt(np.bincount(index.ravel(), residual.ravel() ** 2, bins)) / len(index)
    return Statistic(
        float(np.abs(gaps).sum()), lambda rows: gap_excess(gaps, gaps_of(rows), standard_errors), gaps=gaps_of
    )


def gap_excess(gaps: Array, resampled: Array, standard_errors: Array) -> tuple[float, float]:
    """`Statistic.excess` of an ECE. Noise in a gap of known sign adds with that sign; near 0 it may add either way."""
    noise = resampled - gaps
    signed = np.sign(gaps) * noise
    return signed.sum(), np.where(np.abs(gaps) < 2 * standard_errors, np.abs(noise), signed).sum()


def calibrated_errors(confidence: Array, edges: Array, seed: int, groups: int = 1000) -> Array:
    """1,000 ECEs of a calibrated model. A bin's samples within 1 / `groups` of each other are one binomial."""
    index = np.searchsorted(edges, confidence)
    group = index + (confidence * groups).astype(np.int64)  # both rise with the confidence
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


def interval_ends(value: float, least: Array, most: Array, level: float) -> tuple[float, float]:
    """The interval around `value`, from each resample's `Statistic.excess`. It is NaN if none of them is finite."""
    lower, upper = tails(level)
    finite = np.isfinite(least) & np.isfinite(most)
    if not finite.any():  # an infinite NLL, or an AUROC without errors
        return np.nan, np.nan
    low, high = value - np.quantile(most[finite], upper), value - np.quantile(least[finite], lower)
    return float(min(low, value)), float(max(high, value))


def tails(level: float) -> tuple[float, float]:
    """The two quantiles between which `level` of a distribution lies."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95; got {level!r}.")
    return (1 - level) / 2, (1 + level) / 2
