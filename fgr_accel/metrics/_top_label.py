"""Metrics of the top class's confidence and whether it was right: binned, with a kernel, and by rank."""

import math
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from fgr_accel._core.arrays import (
    BLOCK_ENTRIES,
    IGNORE,
    NO_LABELS,
    Array,
    Scores,
    Values,
    as_array,
    fractions,
    pick,
    softmax,
    vector,
)
from fgr_accel._core.score_maps import Ignored, as_rows
from fgr_accel._core.tasks import Risks, Task
from fgr_accel.metrics._bins import Bins, mass_edges, width_edges

# Confidences worked out in float32 are off by far less than this.
_FLOAT32_MARGIN = 1e-5
# If a row's largest logit is no farther than this from 0, exp neither overflows nor underflows where it matters.
_LARGEST_PLAIN_LOGIT = 60
_CELLS = 1 << 14  # of the grid on which `smooth_ece` smooths
_NARROWEST = 1e-3

Norm = Literal["l1", "l2", "max"]


class TopLabel(NamedTuple):
    confidence: Array  # float64
    correct: Array  # bool


def forecasts(
    probs: Values | None,
    labels: Values | None,
    from_logits: bool,
    confidence: Values | None,
    correct: Values | None,
    task: Task,
    ignore_index: Ignored,
    *,
    edges: Array | None = None,
) -> list[TopLabel]:
    """What a metric averages over: the top class, or else each label's risk with whether the label is present.

    A caller that only sums the confidences within bins can give the bins' `edges`, which allows a faster softmax.
    """
    if probs is None or labels is None or confidence is not None or correct is not None:
        if task != "multiclass" or ignore_index != IGNORE:
            raise ValueError("task and ignore_index are about probs and labels. Give those two.")
        top = given_top_label(probs, labels, from_logits, confidence, correct)
        if not len(top.correct):
            raise ValueError(NO_LABELS)
        return [top]
    probs, labels = as_rows(probs, labels, task, ignore_index)
    if task == "multiclass":
        return [top_label(Scores(probs, labels, from_logits).require_rows(), edges)]
    return [
        TopLabel(label.risk, label.present)
        for label in Risks.of(probs, labels, from_logits, task).require_rows().labels()
    ]


def top_label(scores: Scores, edges: Array | None = None) -> TopLabel:
    """Each sample's confidence and correctness."""
    large = scores.classes >= 32 and len(scores) * scores.classes > BLOCK_ENTRIES
    if edges is not None and scores.from_logits and large and scores.matrix.dtype != torch.float64:
        return _in_float32(scores, edges)
    result = TopLabel(np.empty(len(scores)), np.empty(len(scores), bool))
    for rows, block, top in scores.probabilities():
        result.confidence[rows] = np.minimum(pick(block, top), 1)
        result.correct[rows] = top == scores.labels[rows]
    return result


def given_top_label(probs: Any, labels: Any, from_logits: bool, confidence: Any, correct: Any) -> TopLabel:
    """The checked `confidence` and `correct` of a caller who gave no scores. Every sample may be ignored."""
    if probs is not None or labels is not None or confidence is None or correct is None or from_logits:
        raise ValueError("Give either probs and labels (with from_logits=True for logits), or confidence and correct.")
    values = fractions(confidence, "confidence")
    outcomes = vector(correct, "correct", len(values))
    if outcomes.dtype == bool:
        return TopLabel(values, outcomes)
    if not np.isin(outcomes, (0, 1, IGNORE)).all():
        raise ValueError("correct must hold booleans, or 0 and 1: whether each prediction was right.")
    kept = outcomes != IGNORE
    return TopLabel(values[kept], outcomes[kept] == 1)


def _in_float32(scores: Scores, edges: Array) -> TopLabel:
    """Confidences to about 1e-7. Samples near an edge are redone in float64, so that none lands in another bin."""
    confidence, prediction = np.empty(len(scores)), np.empty(len(scores), np.int64)
    scratch = torch.empty(max(BLOCK_ENTRIES, scores.classes), dtype=torch.float32, device="cpu")
    for rows, block, top in scores.blocks():
        largest, powers = pick(block, top), scratch[: block.size].view(block.shape)
        if np.abs(largest).max() > _LARGEST_PLAIN_LOGIT:
            torch.sub(torch.from_numpy(block), torch.from_numpy(largest)[:, None], out=powers).exp_()
        else:
            torch.exp(torch.from_numpy(block), out=powers)
        confidence[rows], prediction[rows] = pick(powers.numpy(), top) / powers.sum(1).numpy(), top
    below, above = (np.searchsorted(edges, confidence + step) for step in (-_FLOAT32_MARGIN, _FLOAT32_MARGIN))
    near, size = np.flatnonzero(below != above), max(1, BLOCK_ENTRIES // scores.classes)
    for start in range(0, len(near), size):
        chosen = near[start : start + size]
        source = chosen if scores.kept is None else scores.kept[chosen]
        confidence[chosen] = pick(softmax(as_array(scores.matrix[torch.from_numpy(source)])), prediction[chosen])
    return TopLabel(np.minimum(confidence, 1), prediction == scores.labels)


def accuracy(
    probs: Values | None = None,
    labels: Values | None = None,
    *,
    from_logits: bool = False,
    confidence: Values | None = None,
    correct: Values | None = None,
    task: Task = "multiclass",
    ignore_index: Ignored = IGNORE,
) -> float:
    """The share of samples whose top class is the label.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Samples labelled −100 are left out.
        from_logits, confidence, correct, task, ignore_index: as for `ece`.

    Returns:
        A fraction from 0 to 1. A tie for the top class goes to the lowest index.

    Examples:
        >>> from fgr_accel.metrics import accuracy
        >>> accuracy([[0.9, 0.1], [0.4, 0.6]], [0, 0])
        0.5
    """
    parts = forecasts(probs, labels, from_logits, confidence, correct, task, ignore_index)
    if task == "multiclass":
        return float(parts[0].correct.mean())
    return fmean(((rows.confidence > 0.5) == rows.correct).mean() for rows in parts)


def overconfidence(
    probs: Values | None = None,
    labels: Values | None = None,
    *,
    from_logits: bool = False,
    confidence: Values | None = None,
    correct: Values | None = None,
    task: Task = "multiclass",
    ignore_index: Ignored = IGNORE,
) -> float:
    """Mean confidence minus accuracy.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Samples labelled −100 are left out.
        from_logits, confidence, correct, task, ignore_index: as for `ece`.

    Returns:
        A number from −1 to 1: positive for an over-confident model, and negative for an under-confident one.
    """
    parts = forecasts(probs, labels, from_logits, confidence, correct, task, ignore_index)
    return fmean(rows.confidence.mean() - rows.correct.mean() for rows in parts)


def ece(
    probs: Values | None = None,
    labels: Values | None = None,
    bins: int = 15,
    from_logits: bool = False,
    *,
    norm: Norm = "l1",
    confidence: Values | None = None,
    correct: Values | None = None,
    task: Task = "multiclass",
    ignore_index: Ignored = IGNORE,
) -> float:
    """Expected calibration error: the mean of |accuracy − confidence| over equal-width bins, weighted by their samples.

    Bin m of M is ((m − 1)/M, m/M], and 0 belongs to the first. The defaults are the FGR paper's ECE. `norm="l2"`
    gives the root of the weighted mean square, and `norm="max"` the largest gap of a bin (MCE).

    torchmetrics and netcal close their bins on the left. torchmetrics also gives a confidence of exactly 1 a bin of
    its own and sums in float32, and netcal defaults to 10 bins. For two classes both bin the probability of
    class 1 and not the confidence; that is `task="binary"` here.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Samples labelled −100 are left out.
        bins: the number of bins.
        from_logits: whether `probs` holds logits.
        norm: how the gaps of the bins are combined: "l1", "l2" or "max".
        confidence: the top class's probability [N]. Give it with `correct`, in place of `probs` and `labels`.
        correct: whether each prediction was right, [N].
        task: "binary" scores the probability of class 1, and "multilabel" each of K sigmoids against labels [N, K].
        ignore_index: another label to leave out, or several. Score maps [N, K, H, W] count each pixel as a sample.

    Returns:
        A fraction from 0 to 1. Lower is better.

    Examples:
        >>> from fgr_accel.metrics import ece
        >>> ece([[0.25, 0.75]] * 4, [1, 1, 0, 0])  # 75% confident, and right half of the time
        0.25
        >>> logits = torch.tensor([[2.0, 0.0, 0.0], [0.0, 3.0, 0.0]])
        >>> round(ece(logits, torch.tensor([0, 1]), from_logits=True), 4)
        0.1518
        >>> round(ece(confidence=[0.9, 0.6], correct=[True, False]), 4)
        0.35
    """
    edges = width_edges(bins)
    parts = forecasts(probs, labels, from_logits, confidence, correct, task, ignore_index, edges=edges)
    return fmean(Bins.of(*rows, edges).error(norm) for rows in parts)


def adaptive_ece(
    probs: Values | None = None,
    labels: Values | None = None,
    bins: int = 15,
    from_logits: bool = False,
    *,
    norm: Norm = "l1",
    confidence: Values | None = None,
    correct: Values | None = None,
    task: Task = "multiclass",
    ignore_index: Ignored = IGNORE,
) -> float:
    """`ece` over bins of equal mass: the inner edges are the sorted confidences at ranks ⌈m N / M⌉.

    Tied confidences share a bin, so the order of the samples changes nothing. torch-uncertainty calls this ACE and
    splits ties by position. The focal-loss authors' code interpolates its edges and drops the least confident sample.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Samples labelled −100 are left out.
        bins, from_logits, norm, confidence, correct, task, ignore_index: as for `ece`.

    Returns:
        A fraction from 0 to 1. Lower is better.
    """
    parts = forecasts(probs, labels, from_logits, confidence, correct, task, ignore_index)
    return fmean(Bins.of(*rows, mass_edges(rows.confidence, bins)).error(norm) for rows in parts)


def debiased_ece(
    probs: Values | None = None,
    labels: Values | None = None,
    bins: int = 15,
    from_logits: bool = False,
    *,
    confidence: Values | None = None,
    correct: Values | None = None,
    task: Task = "multiclass",
    ignore_index: Ignored = IGNORE,
) -> float:
    """The L2 `adaptive_ece` with the sampling noise taken out (Kumar et al., arXiv 1909.10155).

    From each bin's squared gap, a(1 − a)/(n − 1) is subtracted, where a is its accuracy and n its samples; a bin of
    one sample counts as 0. The result is the root of the weighted mean, or 0 if that is negative. The
    uncertainty-calibration package computes the same, but gives any surplus samples to the lowest bins.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Samples labelled −100 are left out.
        bins, from_logits, confidence, correct, task, ignore_index: as for `ece`.

    Returns:
        A fraction from 0 to 1. Lower is better.
    """
    parts = forecasts(probs, labels, from_logits, confidence, correct, task, ignore_index)
    return fmean(_debiased_error(rows, bins) for rows in parts)


def _debiased_error(rows: TopLabel, bins: int) -> float:
    binned = Bins.of(*rows, mass_edges(rows.confidence, bins))
    count, score, hits = (values[binned.count > 1] for values in binned)
    squared = (hits - score) ** 2 / count - hits * (1 - hits / count) / (count - 1)
    return float(np.sqrt(max(squared.sum(), 0) / len(rows.correct)))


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
        labels: class indices [N]. Samples labelled −100 are left out.
        from_logits, confidence, correct, task, ignore_index: as for `ece`.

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

    The root of the mean over all pairs of samples of r_i r_j exp(−|c_i − c_j| / 0.4), where c is the confidence and
    r is correctness − c. It is exact, and takes a sort where netcal builds the N × N matrix.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Samples labelled −100 are left out.
        from_logits, confidence, correct, task, ignore_index: as for `ece`.

    Returns:
        A fraction from 0 to 1. Lower is better.
    """
    return fmean(map(_kernel_error, forecasts(probs, labels, from_logits, confidence, correct, task, ignore_index)))


def _kernel_error(rows: TopLabel) -> float:
    order = np.argsort(rows.confidence)
    residual, growth = (rows.correct - rows.confidence)[order], np.exp(rows.confidence[order] / 0.4)
    total = 2 * (residual / growth) @ np.cumsum(residual * growth) - residual @ residual
    return float(np.sqrt(max(total, 0)) / len(order))


def aurc(
    probs: Values | None = None,
    labels: Values | None = None,
    *,
    from_logits: bool = False,
    confidence: Values | None = None,
    correct: Values | None = None,
    ignore_index: Ignored = IGNORE,
) -> float:
    """Area under the risk-coverage curve: the mean over k = 1..N of the error rate of the k most confident samples.

    Lower is better. Tied samples count as the average over their orders. torch-uncertainty integrates the same curve
    by the trapezoid rule and takes ties as they come.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Samples labelled −100 are left out.
        from_logits, confidence, correct, ignore_index: as for `ece`.

    Returns:
        A fraction from 0 to 1.
    """
    count, errors = _ties(*forecasts(probs, labels, from_logits, confidence, correct, "multiclass", ignore_index))
    expected = np.repeat(errors / count, count).cumsum()
    return float((expected / np.arange(1, len(expected) + 1)).mean())


def error_auroc(
    probs: Values | None = None,
    labels: Values | None = None,
    *,
    from_logits: bool = False,
    confidence: Values | None = None,
    correct: Values | None = None,
    ignore_index: Ignored = IGNORE,
) -> float:
    """The chance that a right answer is more confident than a wrong one, a tie counting half. Higher is better.

    It equals scikit-learn's `roc_auc_score(correct, confidence)`, and is NaN if all answers are right or all wrong.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Samples labelled −100 are left out.
        from_logits, confidence, correct, ignore_index: as for `ece`.

    Returns:
        A fraction from 0 to 1, where 0.5 means that confidence tells nothing about errors.
    """
    count, errors = _ties(*forecasts(probs, labels, from_logits, confidence, correct, "multiclass", ignore_index))
    right = count - errors
    pairs = right.sum() * errors.sum()
    return float(errors @ (right.cumsum() - right / 2) / pairs) if pairs else math.nan


def _ties(rows: TopLabel) -> tuple[Array, Array]:
    """The samples and the errors at each distinct confidence, from the highest down."""
    values, count = np.unique(rows.confidence, return_counts=True)
    errors = np.bincount(np.searchsorted(values, np.sort(rows.confidence[~rows.correct])), minlength=len(values))
    return count[::-1], errors[::-1].astype(np.float64)
