"""How well confidence separates right answers from wrong ones."""

import math

import numpy as np

from fgr_accel._core.arrays import IGNORE, Array, Values
from fgr_accel._core.score_maps import Ignored
from fgr_accel.metrics._top_label_inputs import TopLabel, forecasts


def aurc(
    probs: Values | None = None,
    labels: Values | None = None,
    *,
    from_logits: bool = False,
    confidence: Values | None = None,
    correct: Values | None = None,
    ignore_index: Ignored = IGNORE,
) -> float:
    """Area under the risk-coverage curve: the mean over k = 1..N of the error rate of the k most confident rows.

    Lower is better. Tied rows count as the average over their orders. torch-uncertainty integrates the same curve
    by the trapezoid rule and takes ties as they come.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Rows labelled −100 are left out.
        from_logits: whether `probs` holds logits.
        confidence: the top class's probability [N]. Give it with `correct`, in place of `probs` and `labels`.
        correct: whether each prediction was right, [N].
        ignore_index: another label to leave out, or several. Score maps [N, K, H, W] count each pixel as a row.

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
        labels: class indices [N]. Rows labelled −100 are left out.
        from_logits: whether `probs` holds logits.
        confidence: the top class's probability [N]. Give it with `correct`, in place of `probs` and `labels`.
        correct: whether each prediction was right, [N].
        ignore_index: another label to leave out, or several. Score maps [N, K, H, W] count each pixel as a row.

    Returns:
        A fraction from 0 to 1, where 0.5 means that confidence tells nothing about errors.
    """
    count, errors = _ties(*forecasts(probs, labels, from_logits, confidence, correct, "multiclass", ignore_index))
    right = count - errors
    pairs = right.sum() * errors.sum()
    return float(errors @ (right.cumsum() - right / 2) / pairs) if pairs else math.nan


def _ties(rows: TopLabel) -> tuple[Array, Array]:
    """The rows and the errors at each distinct confidence, from the highest down."""
    values, count = np.unique(rows.confidence, return_counts=True)
    errors = np.bincount(np.searchsorted(values, np.sort(rows.confidence[~rows.correct])), minlength=len(values))
    return count[::-1], errors[::-1].astype(np.float64)
