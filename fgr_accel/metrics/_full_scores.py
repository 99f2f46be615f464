"""Metrics that need every class's score: the proper scoring rules, and the class-wise calibration errors."""

from collections.abc import Iterator

import numpy as np
import torch

from fgr_accel._core.arrays import IGNORE, Array, Scores, Values, as_array, pick, softmax
from fgr_accel._core.score_maps import Ignored, as_rows
from fgr_accel._core.tasks import Risks, Task
from fgr_accel.metrics._bins import mass_ranks, width_edges
from fgr_accel.metrics._risk import log_losses, mean_of, over_labels, squared_errors
from fgr_accel.metrics._top_label import adaptive_ece, ece


def nll(
    probs: Values,
    labels: Values,
    *,
    from_logits: bool = False,
    task: Task = "multiclass",
    ignore_index: Ignored = IGNORE,
) -> float:
    """Negative log-likelihood: the mean of −ln p_label.

    It is infinite if a label has probability 0, where scikit-learn clips to the machine epsilon. From logits it
    uses log-softmax and stays finite.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Samples labelled −100 are left out.
        from_logits, task, ignore_index: as for `ece`.

    Returns:
        The mean in nats, 0 or more. Lower is better.

    Examples:
        >>> from fgr_accel.metrics import nll
        >>> round(nll([[0.5, 0.5]], [0]), 4)
        0.6931
    """
    probs, labels = as_rows(probs, labels, task, ignore_index)
    if task != "multiclass":
        return over_labels(Risks.of(probs, labels, from_logits, task).require_rows(), mean_of(log_losses)).value
    scores = Scores(probs, labels, from_logits).require_rows()
    total = 0.0
    for rows, block, top in scores.blocks():
        total += row_nll(block, softmax(block) if from_logits else None, top, scores.labels[rows]).sum()
    return float(total / len(scores))


def brier(
    probs: Values,
    labels: Values,
    *,
    from_logits: bool = False,
    task: Task = "multiclass",
    ignore_index: Ignored = IGNORE,
) -> float:
    """Brier score: the mean of Σ_k (p_k − [label = k])², in [0, 2].

    It is not divided by K. For two classes, scikit-learn's default is half of it, and so is `task="binary"`.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Samples labelled −100 are left out.
        from_logits, task, ignore_index: as for `ece`.

    Returns:
        A number from 0 to 2. Lower is better.

    Examples:
        >>> from fgr_accel.metrics import brier
        >>> brier([[0.75, 0.25]], [0])
        0.125
    """
    probs, labels = as_rows(probs, labels, task, ignore_index)
    if task != "multiclass":
        return over_labels(Risks.of(probs, labels, from_logits, task).require_rows(), mean_of(squared_errors)).value
    scores = Scores(probs, labels, from_logits).require_rows()
    total = sum(row_brier(block, scores.labels[rows]).sum() for rows, block, _ in scores.probabilities())
    return float(total / len(scores))


def row_nll(block: Array, softmaxed: Array | None, top: Array, labels: Array) -> Array:
    """`block` holds probabilities, or logits whose softmax is given too."""
    own = pick(block, labels).astype(np.float64)
    if softmaxed is not None:
        return pick(block, top) - own - np.log(pick(softmaxed, top))
    with np.errstate(divide="ignore"):
        return 0.0 - np.log(own.clip(0, 1))


def row_brier(probs: Array, labels: Array) -> Array:
    error = probs.astype(np.float64)
    error[np.arange(len(error)), labels] -= 1
    return np.einsum("ij,ij->i", error, error)


def classwise_ece(
    probs: Values,
    labels: Values,
    bins: int = 15,
    from_logits: bool = False,
    *,
    task: Task = "multiclass",
    ignore_index: Ignored = IGNORE,
) -> float:
    """Class-wise ECE, the FGR paper's CECE: the mean over the classes k of the ECE of p_k against "the label is k".

    Bins have equal width. Every sample counts for every class, with no threshold, and so does a class that never
    occurs. The value shrinks roughly as 1/K, so do not compare it across data sets. The focal-loss authors' code
    takes K from the largest label and puts a probability of exactly 0 in no bin.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Samples labelled −100 are left out.
        bins, from_logits, task, ignore_index: as for `ece`.

    Returns:
        A fraction from 0 to 1. Lower is better.

    Examples:
        >>> from fgr_accel.metrics import classwise_ece
        >>> classwise_ece([[0.5, 0.25, 0.25]] * 4, [0, 0, 1, 2])  # each class occurs as often as predicted
        0.0
    """
    probs, labels = as_rows(probs, labels, task, ignore_index)
    if task != "multiclass":
        return ece(probs, labels, bins, from_logits, task=task)
    scores = Scores(probs, labels, from_logits).require_rows()
    edges, gaps = width_edges(bins), np.zeros((scores.classes, bins))
    for rows, block, _ in scores.probabilities():
        add_class_gaps(gaps, block, scores.labels[rows], edges)
    return classwise_error(gaps, len(scores))


def classwise_error(gaps: Array, rows: int) -> float:
    return float(np.abs(gaps).sum() / rows / len(gaps))


def add_class_gaps(gaps: Array, probs: Array, labels: Array, edges: Array) -> None:
    """Add each (class, bin)'s sum of probability − outcome to `gaps` [K, M].

    At most M entries of a sample lie past the first bin, so all go there as column sums, and those few are moved.
    """
    gaps[:, 0] += probs.sum(0, dtype=np.float64)
    np.subtract.at(gaps, (labels, np.searchsorted(edges, pick(probs, labels))), 1)
    if len(edges):
        moved = np.flatnonzero(probs >= np.nextafter(probs.dtype.type(edges[0]), 0))
        classes, values = moved % probs.shape[1], probs.take(moved).astype(np.float64)
        gaps[:, 0] -= np.bincount(classes, values, len(gaps))
        np.add.at(gaps.reshape(-1), classes * gaps.shape[1] + np.searchsorted(edges, values), values)


def ace(
    probs: Values,
    labels: Values,
    bins: int = 15,
    from_logits: bool = False,
    *,
    task: Task = "multiclass",
    ignore_index: Ignored = IGNORE,
) -> float:
    """Adaptive calibration error (Nixon et al., arXiv 1904.01685): `classwise_ece` over bins of equal mass.

    Each class has its own edges, its sorted probabilities at ranks ⌈m N / M⌉. Tied probabilities share a bin, and
    bins are weighted by their samples. The FGR paper's ACE values behave like this quantity; its code has none.

    The name means other things elsewhere: in torch-uncertainty it is `adaptive_ece`, and in netcal it is the
    unweighted mean of the top-label gaps over equal-width bins.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Samples labelled −100 are left out.
        bins, from_logits, task, ignore_index: as for `ece`.

    Returns:
        A fraction from 0 to 1. Lower is better.
    """
    probs, labels = as_rows(probs, labels, task, ignore_index)
    if task != "multiclass":
        return adaptive_ece(probs, labels, bins, from_logits, task=task)
    return ace_of(Scores(probs, labels, from_logits).require_rows(), bins)


def ace_of(scores: Scores, bins: int) -> float:
    """`ace`, for scores whose labels are already checked."""
    ranks, total = mass_ranks(len(scores), bins), 0.0
    order = np.argsort(scores.labels, kind="stable")
    starts = np.searchsorted(scores.labels, np.arange(scores.classes + 1), sorter=order)
    for k, column in enumerate(class_columns(scores)):
        edges, sums = _equal_mass_sums(column, ranks)
        hits = np.bincount(np.searchsorted(edges, column[order[starts[k] : starts[k + 1]]]), minlength=bins)
        total += np.abs(sums - hits).sum()
    return float(total / len(scores) / scores.classes)


def _equal_mass_sums(values: Array, ranks: Array) -> tuple[Array, Array]:
    """The values at `ranks` in sorted order, and the sum of each bin that they bound, in linear time.

    The leading bits of a positive float order it. They put the values into 32 buckets an octave, and only the
    buckets that hold an edge are sorted.
    """
    bucket = np.right_shift(values.view(f"i{values.itemsize}"), np.finfo(values.dtype).nmant - 5, dtype=np.int64)
    bucket -= np.maximum(bucket, 0, out=bucket).min()  # −0 joins 0
    counts, sums = np.bincount(bucket), np.bincount(bucket, values)
    holders = np.searchsorted(counts.cumsum(), ranks, side="right")
    opened = np.zeros(len(counts), bool)
    opened[holders], counts[holders], sums[holders] = True, 0, 0
    near = np.sort(values[opened.take(bucket)])
    edges = near[ranks - counts.cumsum()[holders]]
    running = np.concatenate([[0], near.cumsum(dtype=np.float64)])
    up_to = sums.cumsum()[holders] + running[np.searchsorted(near, edges, side="right")]
    return edges, np.diff(np.concatenate([[0], up_to, [sums.sum() + running[-1]]]))


def class_columns(scores: Scores, inverse_temperature: float = 1.0) -> Iterator[Array]:
    """Each class's probabilities, contiguous. A band of columns is held at a time."""
    largest, total = np.zeros(len(scores)), np.ones(len(scores))
    for rows, block, top in scores.blocks():
        if scores.from_logits:
            largest[rows] = pick(block, top)
            total[rows] = torch.from_numpy(block - largest[rows, None]).mul_(inverse_temperature).exp_().sum(1).numpy()
    width = min(64, -(-scores.classes // 16))
    dtype = np.float64 if scores.from_logits or scores.matrix.dtype == torch.float64 else np.float32
    band, step = np.empty((width, len(scores)), dtype), (1 << 14) // width
    for first in range(0, scores.classes, width):
        part = scores.matrix[:, first : first + width]
        columns = band[: part.shape[1]]
        for start in range(0, len(scores), step):  # transposing in tiles stays within the cache
            columns[:, start : start + step] = as_array(part[scores.source_rows(slice(start, start + step))]).T
        for column in columns:
            yield np.exp((column - largest) * inverse_temperature) / total if scores.from_logits else column
