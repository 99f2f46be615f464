"""Metrics of the top class's confidence and whether it was right."""

from statistics import fmean
from typing import Literal

import numpy as np

from fgr_accel._core.arrays import IGNORE, Values
from fgr_accel._core.score_maps import Ignored
from fgr_accel._core.tasks import Task
from fgr_accel.metrics._bins import Bins, mass_edges, width_edges
from fgr_accel.metrics._top_label_inputs import TopLabel, forecasts

Norm = Literal["l1", "l2", "max"]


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
    """The share of rows whose top class is the label.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Rows labelled −100 are left out.
        from_logits: whether `probs` holds logits.
        confidence: the top class's probability [N]. Give it with `correct`, in place of `probs` and `labels`.
        correct: whether each prediction was right, [N].
        task: "binary" scores the probability of class 1, and "multilabel" each of K sigmoids against labels [N, K].
        ignore_index: another label to leave out, or several. Score maps [N, K, H, W] count each pixel as a row.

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
        labels: class indices [N]. Rows labelled −100 are left out.
        from_logits: whether `probs` holds logits.
        confidence: the top class's probability [N]. Give it with `correct`, in place of `probs` and `labels`.
        correct: whether each prediction was right, [N].
        task: "binary" scores the probability of class 1, and "multilabel" each of K sigmoids against labels [N, K].
        ignore_index: another label to leave out, or several. Score maps [N, K, H, W] count each pixel as a row.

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
    """Expected calibration error: the mean of |accuracy − confidence| over equal-width bins, weighted by their rows.

    Bin m of M is ((m − 1)/M, m/M], and 0 belongs to the first. The defaults are the FGR paper's ECE. `norm="l2"`
    gives the root of the weighted mean square, and `norm="max"` the largest gap of a bin (MCE).

    torchmetrics and netcal close their bins on the left. torchmetrics also gives a confidence of exactly 1 a bin of
    its own and sums in float32, and netcal defaults to 10 bins. For two classes both bin the probability of
    class 1 and not the confidence; that is `task="binary"` here.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Rows labelled −100 are left out.
        bins: the number of bins.
        from_logits: whether `probs` holds logits.
        norm: how the gaps of the bins are combined: "l1", "l2" or "max".
        confidence: the top class's probability [N]. Give it with `correct`, in place of `probs` and `labels`.
        correct: whether each prediction was right, [N].
        task: "binary" scores the probability of class 1, and "multilabel" each of K sigmoids against labels [N, K].
        ignore_index: another label to leave out, or several. Score maps [N, K, H, W] count each pixel as a row.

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

    Tied confidences share a bin, so the order of the rows changes nothing. torch-uncertainty calls this ACE and
    splits ties by position. The focal-loss authors' code interpolates its edges and drops the least confident row.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Rows labelled −100 are left out.
        bins: the number of bins.
        from_logits: whether `probs` holds logits.
        norm: how the gaps of the bins are combined: "l1", "l2" or "max".
        confidence: the top class's probability [N]. Give it with `correct`, in place of `probs` and `labels`.
        correct: whether each prediction was right, [N].
        task: "binary" scores the probability of class 1, and "multilabel" each of K sigmoids against labels [N, K].
        ignore_index: another label to leave out, or several. Score maps [N, K, H, W] count each pixel as a row.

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

    From each bin's squared gap, a(1 − a)/(n − 1) is subtracted, where a is its accuracy and n its rows; a bin of
    one row counts as 0. The result is the root of the weighted mean, or 0 if that is negative. The
    uncertainty-calibration package computes the same, but gives any surplus rows to the lowest bins.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Rows labelled −100 are left out.
        bins: the number of bins.
        from_logits: whether `probs` holds logits.
        confidence: the top class's probability [N]. Give it with `correct`, in place of `probs` and `labels`.
        correct: whether each prediction was right, [N].
        task: "binary" scores the probability of class 1, and "multilabel" each of K sigmoids against labels [N, K].
        ignore_index: another label to leave out, or several. Score maps [N, K, H, W] count each pixel as a row.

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
