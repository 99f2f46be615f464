"""Logistic regression on a few columns, by Newton's method. Platt scaling and the calibration slope both use it."""

from typing import NamedTuple

import numpy as np

from fgr_accel._core.arrays import Array

_MOST_STEPS = 100


class LogisticFit(NamedTuple):
    """The coefficients [D], each sample's fitted probability [N], and the Hessian [D, D] of the summed loss."""

    coefficients: Array
    probabilities: Array
    hessian: Array


def fit_logistic(
    inputs: Array,
    targets: Array,
    *,
    offset: Array | float = 0.0,
    centre: Array | float = 0.0,
    ridge: Array | float = 0.0,
) -> LogisticFit:
    """Minimise the summed NLL of sigmoid(inputs @ w + offset), plus Σ ridge × (w − centre)² / 2.

    `inputs` is [N, D], and `targets` [N] lie in [0, 1]. The caller makes sure that a minimum exists.
    """
    from scipy.special import expit

    weights = np.zeros(inputs.shape[1])
    ridges = weights + ridge

    def loss(weights: Array) -> float:
        logits = inputs @ weights + offset
        return float((np.logaddexp(0, logits) - targets * logits).sum() + ridges @ (weights - centre) ** 2 / 2)

    for _ in range(_MOST_STEPS):
        probabilities = expit(inputs @ weights + offset)
        gradient = inputs.T @ (probabilities - targets) + ridges * (weights - centre)
        hessian = (inputs.T * (probabilities * (1 - probabilities))) @ inputs + np.diag(ridges + 1e-12)
        step, before = np.linalg.lstsq(hessian, gradient)[0], loss(weights)
        if gradient @ step < 1e-14 * len(targets):
            break
        while loss(weights - step) > before:
            step /= 2
        weights = weights - step
    return LogisticFit(weights, probabilities, hessian)


def finite_logits(logits: Array) -> Array:
    """The log-odds of a probability of 0 or 1 become the most extreme of the finite ones."""
    finite = np.abs(logits[np.isfinite(logits)])
    limit = finite.max(initial=1.0)
    return logits.clip(-limit, limit)
