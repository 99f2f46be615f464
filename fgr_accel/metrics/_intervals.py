"""How much of a metric is sampling noise."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fgr_accel._core.arrays import IGNORE, Array, Values
from fgr_accel.metrics._bins import width_edges
from fgr_accel.metrics._registry import METRICS, metric_info
from fgr_accel.metrics._statistics import Statistic, calibrated_errors, interval_ends, tails
from fgr_accel.metrics._table import Table
from fgr_accel.metrics._top_label import forecasts
from fgr_accel.predictions import Predictions
from fgr_accel.predictions._predictions import in_sample_order

# The largest size of a resample. Its deviation is scaled to that of all samples by the root of the two sizes' ratio.
_MOST_ROWS = 50_000


class Interval(NamedTuple):
    """An estimate, and the ends of an interval around it.

    Args:
        value: the estimate.
        low: the lower end.
        high: the upper end.
    """

    value: float
    low: float
    high: float


class Bootstrap(NamedTuple):
    """The settings of an interval."""

    level: float = 0.95
    resamples: int = 1000
    seed: int = 0

    def ends(self, statistic: Statistic, rows: int) -> tuple[float, float]:
        """The ends of the interval, or NaN if no resample gives a finite value."""
        if self.resamples < 1:
            raise ValueError(f"resamples must be at least 1, got {self.resamples!r}.")
        generator, size = np.random.default_rng(self.seed), min(rows, _MOST_ROWS // min(statistic.width, 10))
        draws = np.array([statistic.excess(generator.integers(rows, size=size)) for _ in range(self.resamples)])
        least, most = draws.T * np.sqrt(size / rows)
        return interval_ends(statistic.value, least, most, self.level)


_USUAL = Bootstrap()


def interval(
    predictions: Predictions,
    metric: str = "ece",
    *,
    bins: int = 15,
    level: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> Interval:
    """A bootstrap interval for the value that `metric` would have on unlimited samples, taken to be independent.

    Noise only ever adds to an ECE, so its percentile interval excludes 0 even for a perfectly calibrated model.
    Here the lower end allows for that: bins whose gap could be 0 contribute their noise in absolute value, and the
    end is 0 if a calibrated model could show this ECE. Accuracy gets the exact Clopper–Pearson interval, which the
    bootstrap tends to. The other metrics get the percentile interval.

    Metrics without an interval have the same upward bias as an ECE, which a plain interval would hide. Past 50,000
    samples, resamples have that many, and their spread is scaled down to fit.

    Args:
        predictions: the scores and labels.
        metric: "accuracy", "ece", "adaptive_ece", "overconfidence", "nll", "brier", "aurc" or "error_auroc"; or, for a
            binary or multi-label task, any metric of the risk but "high_risk_ece".
        bins: the number of bins of an ECE.
        level: the fraction of such intervals that should hold the true value.
        resamples: the number of bootstrap resamples.
        seed: the seed of the resamples.

    Returns:
        The metric on these samples, and the ends of the interval. The ends are NaN if the metric is not finite.

    Examples:
        >>> from fgr_accel.metrics import interval
        >>> from fgr_accel.predictions import Predictions
        >>> predictions = Predictions(probs=[[0.1, 0.9]] * 100, labels=[1] * 80 + [0] * 20)
        >>> [round(number, 3) for number in interval(predictions, "accuracy")]
        [0.8, 0.708, 0.873]
    """
    return table_interval(Table.of(predictions, bins), metric, Bootstrap(level, resamples, seed))


def paired_interval(
    first: Predictions,
    second: Predictions,
    metric: str = "ece",
    *,
    bins: int = 15,
    level: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> Interval:
    """An interval for the difference between two models on the same samples, which are resampled together.

    If the interval holds 0, the difference may be noise from the choice of test samples. It says nothing about the
    noise from training seeds.

    For an ECE it errs on the wide side when both models are nearly calibrated. NLL and Brier tell such models apart
    sooner.

    Args:
        first: one model's scores and labels.
        second: the other's, on the same samples. They are matched by `row_names` if both have them, and else by order.
        metric: any metric that `interval` takes.
        level: the fraction of such intervals that should hold the true difference.
        bins, resamples, seed: as for `interval`.

    Returns:
        The metric of `first` minus that of `second`, and the ends of the interval.
    """
    tables = Table.of(first, bins), Table.of(in_sample_order(second, first), bins)
    return table_difference(*tables, metric, Bootstrap(level, resamples, seed))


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
    """The `ece` that a perfectly calibrated model with these confidences would show on this many samples.

    Each sample is made right with the probability of its confidence, 1,000 times over. An ECE within the range of
    those simulations is no evidence of miscalibration.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Samples labelled −100 are left out.
        level: the fraction of the simulated ECEs that the range holds.
        seed: the seed of the simulation.
        bins, from_logits, confidence, correct: as for `ece`.

    Returns:
        The mean of the simulated ECEs, and the ends of their range.
    """
    scores = forecasts(probs, labels, from_logits, confidence, correct, "multiclass", IGNORE)[0].confidence
    return _mean_and_range(calibrated_errors(scores, width_edges(bins), seed), level)


def table_floor(table: Table, metric: str) -> Interval:
    """`ece_floor` for "ece" or "risk_ece"."""
    simulate: Any = _statistic(table, metric).if_calibrated
    return _mean_and_range(simulate(0), _USUAL.level)


def _mean_and_range(errors: Array, level: float) -> Interval:
    return Interval(float(errors.mean()), *np.quantile(errors, tails(level)).tolist())


def table_interval(table: Table, metric: str, bootstrap: Bootstrap = _USUAL) -> Interval:
    """`interval`, for a table that is already built."""
    statistic = _statistic(table, metric)
    if statistic.exact is not None:
        low, high = map(float, statistic.exact(bootstrap.level))
    else:
        low, high = table.once((metric, bootstrap), lambda: bootstrap.ends(statistic, len(table)))
    if statistic.if_calibrated is not None:
        floor = _mean_and_range(statistic.if_calibrated(bootstrap.seed), bootstrap.level)
        low = 0 if statistic.value <= floor.high else low
    return Interval(statistic.value, *np.clip([low, high], *METRICS[metric].bounds).tolist())


def table_difference(first: Table, second: Table, metric: str, bootstrap: Bootstrap = _USUAL) -> Interval:
    """`paired_interval`, for tables that are already built."""
    a, b = _statistic(first, metric), _statistic(require_pairing(second, first), metric)

    def excess(rows: Array) -> tuple[float, float]:
        (least_a, most_a), (least_b, most_b) = a.excess(rows), b.excess(rows)
        return least_a - most_b, most_a - least_b

    difference = Statistic(a.value - b.value, excess, width=a.width)
    low, high = bootstrap.ends(difference, len(first))
    if (gaps_a := a.gaps) is not None and (gaps_b := b.gaps) is not None:
        # Two ECEs differ by no more than their bins do. For models that are nearly the same, that bound is tighter.
        apart = gaps_a(slice(None)) - gaps_b(slice(None))
        distance = Statistic(np.abs(apart).sum(), lambda rows: (-np.abs(gaps_a(rows) - gaps_b(rows) - apart).sum(), 0))
        _, bound = bootstrap.ends(distance, len(first))
        low, high = max(low, 0.0 - bound), min(high, bound)
    return Interval(difference.value, low, high)


def require_pairing(table: Table, other: Table) -> Table:
    """`table.paired_with(other)`, or an error if the two hold different samples."""
    paired = table.paired_with(other)
    if paired is None:
        raise ValueError("A paired comparison needs the same samples, but the labels or the ids differ.")
    return paired


def _statistic(table: Table, metric: str) -> Statistic:
    info = metric_info(metric, table.task)
    if info.interval is None:
        choices = [name for name, other in METRICS.items() if other.interval is not None and other.suits(table.task)]
        raise ValueError(f"There is no interval for {metric!r}. Choose one of {choices}.")
    return table.once(metric, partial(info.interval, table))
