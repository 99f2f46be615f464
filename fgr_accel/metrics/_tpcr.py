"""How often a calibrator changes the predicted class."""

import numpy as np

from fgr_accel.predictions._arrays import Array, Scores, Values


def tpcr(before: Values, after: Values, *, from_logits: bool = False) -> float:
    """Top-1 prediction change rate (arXiv 2609.01072): the share of rows whose top class differs.

    It needs no labels and is at least the change in accuracy. With `from_logits=True`, each side may be logits,
    log-probabilities or probabilities (but a single column must be a logit), since only their order matters.
    """
    first, second = top_classes(before, after, None, from_logits)
    return float((first != second).mean())


def top_classes(before: Values, after: Values, labels: Values | None, from_logits: bool) -> list[Array]:
    sides = [Scores(side, labels, from_logits) for side in (before, after)]
    shapes = [list(side.matrix.shape) for side in sides]
    if shapes[0] != shapes[1]:
        raise ValueError(f"before and after must score the same rows and classes, got {shapes[0]} and {shapes[1]}.")
    return [np.concatenate([top for *_, top in side.require_rows().blocks()]) for side in sides]
