"""How much of a figure is sampling noise."""

from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import numpy as np

from fgr_accel._core.arrays import Array, Values
from fgr_accel.metrics._bins import mass_edges, width_edges
from fgr_accel.metrics._selective import aurc, error_auroc
from fgr_accel.metrics._table import Table
from fgr_accel.metrics._top_label_inputs import top_label
from fgr_accel.predictions import Predictions

Metric = Literal["accuracy", "ece", "adaptive_ece", "overconfidence", "nll", "brier", "aurc", "error_auroc"]

# A resample has at most this many rows. Its deviation is scaled down to that of the whole by the root of their ratio.
_MOST_ROWS = 50_000
_RANGES = {"overconfidence": (-1, 1), "nll": (0, np.inf), "brier": (0, 2)}


class Interval(NamedTuple):
    """An estimate, and the ends of an interval around it."""

    value: float
    low: float
    high: float


class _Statistic(NamedTuple):
    value: float
    # From a resample's rows: how far the estimate may lie above the truth, at the least and at the most.
    excess: Callable[[Array], tuple[float, float]]
    gaps: Callable[[Array | slice], Array] | None = None  # of the bins, for an ECE


def interval(
    predictions: Predictions,
    metric: Metric = "ece",
    *,
    bins: int = 15,
    level: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> Interval:
    """A bootstrap interval for the value that `metric` would have on unlimited rows, taken to be independent.

    Noise only ever adds to an ECE, so its percentile interval excludes 0 even for a perfectly calibrated model.
    Here the lower end allows for that: bins whose gap could be 0 contribute their noise in absolute value, and the
    end is 0 if a calibrated model could show this ECE. Accuracy gets the exact Clopper–Pearson interval, which the
    bootstrap tends to. The other metrics get the percentile interval.
    """
    return table_interval(Table.of(predictions), metric, bins, level, resamples, seed)


def paired_interval(
    first: Predictions,
    second: Predictions,
    metric: Metric = "ece",
    *,
    bins: int = 15,
    level: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> Interval:
    """`metric` of `first` minus that of `second`, on the same rows in the same order, which are resampled together.

    If the interval holds 0, the difference may be noise from the choice of test rows. It says nothing about the
    noise from training seeds.
    """
    return table_difference(Table.of(first), Table.of(second), metric, bins, level, resamples, seed)


def ece_floor(
    probs: Values | None = None,
    labels: Values | None = None,
    bins: int = 15,
    from_logits: bool = False,
    *,
    confidence: Values | None = None,
    correct: Values | None = None,
    level: float = 0.95,
    seed: int = 0,
) -> Interval:
    """The `ece` that a perfectly calibrated model with these confidences would show on this many rows.

    Each row is made right with the probability of its confidence, 1,000 times over. The result is the mean of
    those ECEs and the range that holds `level` of them. An ECE within that range is no evidence of miscalibration.
    """
    scores = top_label(probs, labels, from_logits, confidence, correct).confidence
    errors = _calibrated_errors(scores, width_edges(bins), seed)
    return Interval(float(errors.mean()), *np.quantile(errors, _tails(level)).tolist())


def table_interval(
    table: Table, metric: str, bins: int, level: float = 0.95, resamples: int = 1000, seed: int = 0
) -> Interval:
    statistic, rows, (lower, upper) = _statistic(table, metric, bins), len(table.label), _tails(level)
    if metric == "accuracy":
        low, high = map(float, proportion_interval(table.correct.sum(), rows, level))
    else:
        low, high = _bootstrap(statistic, rows, (lower, upper), resamples, seed)
    if metric in ("ece", "adaptive_ece"):
        calibrated = _calibrated_errors(table.confidence, _edges(table, metric, bins), seed)
        low = 0 if statistic.value <= np.quantile(calibrated, upper) else low
    return Interval(statistic.value, *np.clip([low, high], *_RANGES.get(metric, (0, 1))).tolist())


def table_difference(
    first: Table, second: Table, metric: str, bins: int, level: float = 0.95, resamples: int = 1000, seed: int = 0
) -> Interval:
    if not np.array_equal(first.label, second.label):
        raise ValueError("A paired comparison needs the same rows in the same order, but the labels differ.")
    a, b = _statistic(first, metric, bins), _statistic(second, metric, bins)

    def excess(rows: Array) -> tuple[float, float]:
        (least_a, most_a), (least_b, most_b) = a.excess(rows), b.excess(rows)
        return least_a - most_b, most_a - least_b

    difference = _Statistic(a.value - b.value, excess)
    sampling = len(first.label), _tails(level), resamples, seed
    low, high = _bootstrap(difference, *sampling)
    if (gaps_a := a.gaps) is not None and (gaps_b := b.gaps) is not None:
        # Two ECEs differ by no more than their bins do. For models that are nearly the same, that bound is tighter.
        apart = gaps_a(slice(None)) - gaps_b(slice(None))
        distance = _Statistic(np.abs(apart).sum(), lambda rows: (-np.abs(gaps_a(rows) - gaps_b(rows) - apart).sum(), 0))
        bound = _bootstrap(distance, *sampling)[1]
        low, high = max(low, 0.0 - bound), min(high, bound)
    return Interval(difference.value, low, high)


def proportion_interval(hits: Array, count: Array | int, level: float = 0.95) -> tuple[Array, Array]:
    """Clopper–Pearson."""
    from scipy.special import betaincinv

    lower, upper = _tails(level)
    low, high = betaincinv(hits, count - hits + 1, lower), betaincinv(hits + 1, count - hits, upper)
    return np.where(hits > 0, low, 0), np.where(hits < count, high, 1)


def _tails(level: float) -> tuple[float, float]:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95; got {level!r}.")
    return (1 - level) / 2, (1 + level) / 2


def _bootstrap(
    statistic: _Statistic, rows: int, tails: tuple[float, float], count: int, seed: int
) -> tuple[float, float]:
    if count < 1:
        raise ValueError(f"resamples must be at least 1, got {count!r}.")
    generator, size = np.random.default_rng(seed), min(rows, _MOST_ROWS)
    draws = np.array([statistic.excess(generator.integers(rows, size=size)) for _ in range(count)])
    draws = draws[np.isfinite(draws).all(1)] * np.sqrt(size / rows)
    if not len(draws):  # an infinite NLL, or an AUROC without errors
        return np.nan, np.nan
    low, high = (
        statistic.value - np.quantile(draws[:, 1], tails[1]),
        statistic.value - np.quantile(draws[:, 0], tails[0]),
    )
    return float(min(low, statistic.value)), float(max(high, statistic.value))


def _statistic(table: Table, metric: str, bins: int) -> _Statistic:
    if metric not in get_args(Metric):
        raise ValueError(f"There is no interval for {metric!r}. Choose one of {get_args(Metric)}.")
    confidence, correct = table.confidence, table.correct
    if metric in ("ece", "adaptive_ece"):
        return _binned(correct - confidence, np.searchsorted(_edges(table, metric, bins), confidence), bins)
    if metric in ("aurc", "error_auroc"):
        function = aurc if metric == "aurc" else error_auroc
        return _percentile(lambda rows: function(confidence=confidence[rows], correct=correct[rows]))
    values = {"accuracy": correct, "overconfidence": confidence - correct, "nll": table.nll, "brier": table.brier}[
        metric
    ]
    if values is None:
        raise ValueError(f"{metric} needs every class's score, but these predictions hold the top class's alone.")
    return _percentile(lambda rows: float(values[rows].mean()))


def _edges(table: Table, metric: str, bins: int) -> Array:
    return width_edges(bins) if metric == "ece" else mass_edges(table.confidence, bins)


def _percentile(function: Callable[[Array | slice], float]) -> _Statistic:
    value = function(slice(None))
    return _Statistic(value, lambda rows: (value - function(rows),) * 2)


def _binned(residual: Array, index: Array, bins: int) -> _Statistic:
    """An ECE is Σ|gap|. Noise in a gap of known sign adds with that sign; in a gap near 0 it may add either way."""

    def gaps_of(rows: Array | slice) -> Array:
        chosen = index[rows]
        return np.bincount(chosen, residual[rows], bins) / len(chosen)

    gaps = gaps_of(slice(None))
    unsure = np.abs(gaps) < 2 * np.sqrt(np.bincount(index, residual**2, bins)) / len(index)

    def excess(rows: Array) -> tuple[float, float]:
        noise = gaps_of(rows) - gaps
        signed = np.sign(gaps) * noise
        return signed.sum(), np.where(unsure, np.abs(noise), signed).sum()

    return _Statistic(float(np.abs(gaps).sum()), excess, gaps_of)


def _calibrated_errors(confidence: Array, edges: Array, seed: int) -> Array:
    """1,000 ECEs of a calibrated model. Rows of a bin within 0.001 of each other are drawn as one binomial."""
    index = np.searchsorted(edges, confidence)
    group = index + (confidence * 1000).astype(np.int64)  # both rise with the confidence
    count = np.bincount(group)
    expected, bin_of = (np.bincount(group, weights)[count > 0] for weights in (confidence, index))
    count = count[count > 0]
    gaps = np.random.default_rng(seed).binomial(count, np.minimum(expected / count, 1), (1000, len(count))) - expected
    starts = np.flatnonzero(np.diff(bin_of / count, prepend=-1))
    return np.abs(np.add.reduceat(gaps, starts, axis=1)).sum(1) / len(confidence)
