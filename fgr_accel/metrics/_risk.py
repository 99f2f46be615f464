"""Metrics of a predicted risk, for one label at a time, and their mean over the labels.

Each estimate comes with its influence: what each sample adds to it, to first order, times the number of samples. The
mean of the influences over a resample stands in for a new fit, which makes a bootstrap cheap.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fgr_accel._core.arrays import Array
from fgr_accel._core.logistic import finite_logits, fit_logistic
from fgr_accel._core.tasks import Label, Risks
from fgr_accel.metrics._bins import Bins, width_edges

RowValues = Callable[[Label], Array]


class Estimate(NamedTuple):
    value: float
    influence: Array


_UNDEFINED = Estimate(math.nan, np.zeros(0))


def over_labels(risks: Risks, estimate: Callable[[Label], Estimate]) -> Estimate:
    """The mean over the labels for which the metric is defined, with the influence of each of the N samples."""
    values, influence = [], np.zeros(len(risks.risk))
    for label in risks.labels():
        value, own = estimate(label)
        if not math.isnan(value):
            values.append(value)
            influence[label.rows] += own * (len(influence) / len(own))
    return Estimate(float(np.mean(values)), influence / len(values)) if values else Estimate(math.nan, influence)


def mean_of(values: RowValues) -> Callable[[Label], Estimate]:
    def estimate(label: Label) -> Estimate:
        rows = values(label).astype(np.float64)
        with np.errstate(invalid="ignore"):  # an infinite NLL
            return Estimate(float(rows.mean()), rows - rows.mean())

    return estimate


def squared_errors(label: Label) -> Array:
    return (label.risk - label.present) ** 2


def log_losses(label: Label) -> Array:
    return np.logaddexp(0, np.where(label.present, -label.logit, label.logit))


def auroc(label: Label) -> Estimate:
    """The influences are DeLong's: the share of the other outcome that each sample is ranked correctly against."""
    if label.present.all() or not label.present.any():
        return _UNDEFINED
    correct_share, own_count = np.empty(len(label.rows)), np.empty(len(label.rows))
    for own, sign in ((label.present, 1), (~label.present, -1)):
        scores, others = sign * label.logit[own], np.sort(sign * label.logit[~own])
        beaten = np.searchsorted(others, scores, "left") + np.searchsorted(others, scores, "right")
        correct_share[own], own_count[own] = beaten / (2 * len(others)), len(scores)
    value = float(correct_share[label.present].mean())
    return Estimate(value, (correct_share - value) * len(own_count) / own_count)


def intercept(label: Label) -> Estimate:
    """The constant that, added to the log-odds, makes the mean risk equal the prevalence."""
    if label.present.all() or not label.present.any():
        return _UNDEFINED
    return _first_coefficient(np.ones((len(label.rows), 1)), label.present, finite_logits(label.logit))


def slope(label: Label) -> Estimate:
    """The factor on the log-odds in a logistic regression. It has no finite value unless the outcomes overlap."""
    logit = finite_logits(label.logit)
    yes, no = logit[label.present], logit[~label.present]
    if not (len(yes) and len(no)) or yes.min() >= no.max() or no.min() >= yes.max():
        return _UNDEFINED
    return _first_coefficient(np.stack([logit, np.ones_like(logit)], axis=1), label.present, 0.0)


def _first_coefficient(inputs: Array, present: Array, offset: Array | float) -> Estimate:
    fit = fit_logistic(inputs, present, offset=offset)
    influence = inputs @ np.linalg.pinv(fit.hessian)[0] * (present - fit.probabilities) * len(present)
    return Estimate(float(fit.coefficients[0]), influence)


def bin_sums(risks: Risks, bins: int, *, above: float = -1.0) -> Array:
    """Each label's `Bins` of the risks that exceed `above`, as [L, 3, bins]."""
    sums = []
    for label in map(risks.label, range(risks.risk.shape[1])):
        chosen = label.risk > above
        sums.append(Bins.of(label.risk[chosen], label.present[chosen], width_edges(bins)))
    return np.array(sums, np.float64)


def mean_binned_error(sums: Array) -> float:
    """The mean ECE over the labels of `bin_sums` that have samples."""
    errors = [Bins(*label).error() for label in sums if label[0].any()]
    return float(np.mean(errors)) if errors else math.nan


def row_sums(risks: Risks, values: RowValues) -> Array:
    """Each label's sum of `values` and its number of samples, as [L, 2]."""
    labels = map(risks.label, range(risks.risk.shape[1]))
    return np.array([(values(label).sum(), len(label.rows)) for label in labels], np.float64)


def mean_of_row_sums(sums: Array) -> float:
    total, count = sums[sums[:, 1] > 0].T
    return float((total / count).mean())


# About evenly spaced in log-odds, so that a risk of 0.1% is told from one of 1%, as 99% is from 99.9%.
_LOW_EDGES = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35])
_CURVE_EDGES = np.concatenate([_LOW_EDGES, [0.5], 1 - _LOW_EDGES[::-1]])
_FEWEST_EVENTS, _FEWEST_ROWS = 5, 20


def risk_curve(risk: Array, present: Array) -> tuple[Array, Bins]:
    """The inner edges and the sums of a calibration curve's bins.

    Neighbours are merged until each bin has 20 samples, and expects or observes 5 of either outcome.
    """
    edges, merged = [], np.zeros(3)
    for edge, sums in zip([*_CURVE_EDGES, 1.0], np.array(Bins.of(risk, present, _CURVE_EDGES)).T, strict=True):
        merged += sums
        count, expected, observed = merged
        rarer = max(min(expected, count - expected), min(observed, count - observed))
        if count >= _FEWEST_ROWS and rarer >= _FEWEST_EVENTS:
            edges.append(edge)
            merged = np.zeros(3)
    inner = np.array(edges[:-1])  # what is left over joins the last bin
    return inner, Bins.of(risk, present, inner)
