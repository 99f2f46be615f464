"""The table of one score map. It reads the scores class by class, as they lie in memory."""

import numpy as np
from torch import Tensor

from fgr_accel._core.arrays import BLOCK_ENTRIES, IGNORE, Array, Scores, as_array
from fgr_accel.metrics._table import FullScores, Table

_SUM_TOLERANCE = 0.01


def map_table(scores: Tensor, labels: Tensor, from_logits: bool, bins: int) -> Table:
    """The table of the pixels of `scores` [K ≥ 2, ...] against `labels` [...]. The softmax keeps their precision."""
    checked = Scores(scores.flatten(1).cpu().T, labels.flatten(), from_logits, doubt=False)
    planes, targets = as_array(checked.matrix.T), as_array(labels.flatten()).astype(np.int64, copy=False)
    classes, pixels = planes.shape
    confidence, nll, brier = np.empty((3, pixels))
    prediction, gaps = np.empty(pixels, np.int64), np.zeros((classes, bins))
    countdown = np.arange(classes, 0, -1, dtype=np.min_scalar_type(classes))[:, None]
    size = max(1, 2 * BLOCK_ENTRIES // classes)
    for part in (slice(start, start + size) for start in range(0, pixels, size)):
        block, ignored = planes[:, part], targets[part] == IGNORE
        own = np.where(ignored, 0, targets[part]), np.arange(block.shape[1])
        largest = block.max(0)
        prediction[part] = classes - ((block == largest) * countdown).max(0)  # the first of any ties
        with np.errstate(all="ignore"):
            probs = np.exp(block - largest) if from_logits else block.copy()
            total = probs.sum(0)
            valid = np.isfinite(total)
            if from_logits:
                probs /= total
                confidence[part], nll[part] = 1 / total, largest - block[own] + np.log(total)
            else:
                valid &= (np.abs(total - 1) <= _SUM_TOLERANCE) & (block.min(0) >= 0)
                confidence[part], nll[part] = np.minimum(largest, 1), -np.log(block[own].clip(0, 1))
        if not (valid | ignored).all():
            return Table.of_scores(checked, bins)  # it names the fault, or takes what is only rounding
        if ignored.any():
            np.copyto(probs, 0, where=ignored)
        of_label = probs[own]
        brier[part] = np.einsum("kp,kp->p", probs, probs) - 2 * of_label + 1
        _add_class_gaps(gaps, probs, own[0][~ignored], of_label[~ignored])
    kept = slice(None) if checked.kept is None else checked.kept
    full = FullScores(checked, nll[kept], brier[kept], gaps)
    return Table(confidence[kept], prediction[kept], checked.labels, bins, full)


def _add_class_gaps(gaps: Array, probs: Array, labels: Array, of_label: Array) -> None:
    """As `add_class_gaps`, for `probs` [K, pixels]."""
    bins = gaps.shape[1]

    def cells(classes: Array, values: Array) -> Array:
        return classes * bins + (np.ceil(values.astype(np.float64) * bins) - 1).clip(0, bins - 1).astype(np.int64)

    moved = np.flatnonzero(probs > 0.99 / bins)
    classes, values = moved // probs.shape[1], probs.take(moved)
    added = np.bincount(cells(classes, values), values, gaps.size).reshape(gaps.shape)
    gaps += added - np.bincount(cells(labels, of_label), minlength=gaps.size).reshape(gaps.shape)
    gaps[:, 0] += probs.sum(1) - added.sum(1)
