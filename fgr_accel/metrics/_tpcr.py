"""How often a calibrator changes the predicted class."""

import numpy as np

from fgr_accel._core.arrays import IGNORE, Array, Scores, Values


def tpcr(before: Values, after: Values, *, from_logits: bool = False) -> float:
    """Top-1 prediction change rate (arXiv 2609.01072): the share of samples whose top class differs.

    It needs no labels and is at least the change in accuracy. With `from_logits=True`, each side may be logits,
    log-probabilities or probabilities (but a single column must be a logit), since only their order matters.

    Args:
        before: probabilities [N, K] without the calibrator.
        after: probabilities [N, K] with it.
        from_logits: whether `before` and `after` may hold logits.

    Returns:
        A fraction from 0 to 1.

    Examples:
        >>> from fgr_accel.metrics import tpcr
        >>> tpcr([[0.9, 0.1], [0.4, 0.6]], [[0.7, 0.3], [0.6, 0.4]])
        0.5
    """
    first, second, _ = top_classes(before, after, None, from_logits)
    return float((first != second).mean())


def prediction_changes(before: Values, after: Values, labels: Values, *, from_logits: bool = False) -> dict[str, float]:
    """Count the predictions that a calibrator changed, by their effect.

    Args:
        before: probabilities [N, K] without the calibrator.
        after: probabilities [N, K] with it.
        labels: class indices [N]. Samples labelled −100 are left out.
        from_logits: whether `before` and `after` may hold logits.

    Returns:
        `tpcr`, and the counts of changes that `helped` (wrong to right), `hurt` (right to wrong) or were `neutral`.
    """
    return count_changes(*top_classes(before, after, labels, from_logits))


def count_changes(before: Array, after: Array, labels: Array) -> dict[str, float]:
    if labels.ndim == 2:  # each known label of a multi-label task is one prediction
        before, after, labels = (values[labels != IGNORE] for values in (before, after, labels))
    changed = before != after
    helped, hurt = (int((changed & (side == labels)).sum()) for side in (after, before))
    return {
        "tpcr": float(changed.mean()),
        "helped": helped,
        "hurt": hurt,
        "neutral": int(changed.sum()) - helped - hurt,
    }


def top_classes(before: Values, after: Values, labels: Values | None, from_logits: bool) -> tuple[Array, Array, Array]:
    """The top class on each side, and the label, of every sample that is not ignored."""
    sides = [Scores(side, labels, from_logits, doubt=False).require_rows() for side in (before, after)]
    shapes = [list(side.matrix.shape) for side in sides]
    if shapes[0] != shapes[1]:
        raise ValueError(f"before and after must score the same samples and classes, got {shapes[0]} and {shapes[1]}.")
    first, second = (np.concatenate([top for *_, top in side.blocks()]) for side in sides)
    return first, second, sides[0].labels
