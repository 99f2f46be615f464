"""Calibration errors that use a kernel in place of bins."""

from statistics import fmean

import numpy as np

from fgr_accel._core.arrays import IGNORE, Values
from fgr_accel._core.score_maps import Ignored
from fgr_accel._core.tasks import Task
from fgr_accel.metrics._top_label_inputs import TopLabel, forecasts

_CELLS = 1 << 14
_NARROWEST = 1e-3


def smooth_ece(
    probs: Values | None = None,
    labels: Values | None = None,
    *,
    from_logits: bool = False,
    confidence: Values | None = None,
    correct: Values | None = None,
    task: Task = "multiclass",
    ignore_index: Ignored = IGNORE,
) -> float:
    """Smooth ECE (Błasiok and Nakkiran, arXiv 2309.12236), which has no bin count to choose.

    Correctness − confidence is smoothed over [0, 1] with a Gaussian of width σ, reflected at both ends, and its
    absolute value is integrated. The result is that integral at the σ which equals it, or at σ = 0.001 if it is
    smaller still. relplot treats the ends differently, and reads higher when confidences pile up near 1.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Rows labelled −100 are left out.
        from_logits: whether `probs` holds logits.
        confidence: the top class's probability [N]. Give it with `correct`, in place of `probs` and `labels`.
        correct: whether each prediction was right, [N].
        task: "binary" scores the probability of class 1, and "multilabel" each of K sigmoids against labels [N, K].
        ignore_index: another label to leave out, or several. Score maps [N, K, H, W] count each pixel as a row.

    Returns:
        A fraction from 0 to 1. Lower is better.
    """
    return fmean(map(_smooth_error, forecasts(probs, labels, from_logits, confidence, correct, task, ignore_index)))


def _smooth_error(rows: TopLabel) -> float:
    from scipy import fft, optimize

    residual = (rows.correct - rows.confidence) / len(rows.correct)
    fraction, cell = np.modf(rows.confidence * _CELLS)
    cell = cell.astype(np.int64)
    mass = np.bincount(cell, residual * (1 - fraction), _CELLS + 2) + np.bincount(
        cell + 1, residual * fraction, _CELLS + 2
    )
    mass[[0, _CELLS]] *= 2  # each end meets its own mirror image
    # A reflected Gaussian damps each cosine of [0, 1] by a factor of its own.
    spectrum, frequency = fft.dct(mass[:-1], 1), np.pi * np.arange(_CELLS + 1)

    def error(sigma: float) -> float:
        return float(np.trapezoid(np.abs(fft.idct(spectrum * np.exp(-0.5 * (sigma * frequency) ** 2), 1))))

    if error(_NARROWEST) <= _NARROWEST:
        return error(_NARROWEST)
    return min(float(optimize.brentq(lambda sigma: error(sigma) - sigma, _NARROWEST, 1.01, xtol=1e-9)), 1.0)


def mmce(
    probs: Values | None = None,
    labels: Values | None = None,
    *,
    from_logits: bool = False,
    confidence: Values | None = None,
    correct: Values | None = None,
    task: Task = "multiclass",
    ignore_index: Ignored = IGNORE,
) -> float:
    """Maximum mean calibration error (Kumar et al., ICML 2018), unweighted.

    The root of the mean over all pairs of rows of r_i r_j exp(−|c_i − c_j| / 0.4), where c is the confidence and
    r is correctness − c. It is exact, and takes a sort where netcal builds the N × N matrix.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Rows labelled −100 are left out.
        from_logits: whether `probs` holds logits.
        confidence: the top class's probability [N]. Give it with `correct`, in place of `probs` and `labels`.
        correct: whether each prediction was right, [N].
        task: "binary" scores the probability of class 1, and "multilabel" each of K sigmoids against labels [N, K].
        ignore_index: another label to leave out, or several. Score maps [N, K, H, W] count each pixel as a row.

    Returns:
        A fraction from 0 to 1. Lower is better.
    """
    return fmean(map(_kernel_error, forecasts(probs, labels, from_logits, confidence, correct, task, ignore_index)))


def _kernel_error(rows: TopLabel) -> float:
    order = np.argsort(rows.confidence)
    residual, growth = (rows.correct - rows.confidence)[order], np.exp(rows.confidence[order] / 0.4)
    total = 2 * (residual / growth) @ np.cumsum(residual * growth) - residual @ residual
    return float(np.sqrt(max(total, 0)) / len(order))
