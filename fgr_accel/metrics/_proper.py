"""Proper scoring rules."""

import numpy as np

from fgr_accel._core.arrays import Array, Scores, Values, pick, softmax


def nll(probs: Values, labels: Values, *, from_logits: bool = False) -> float:
    """Negative log-likelihood: the mean of −ln p_label.

    It is infinite if a label has probability 0, where scikit-learn clips to the machine epsilon. From logits it
    uses log-softmax and stays finite.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Rows labelled −100 are left out.
        from_logits: whether `probs` holds logits.

    Returns:
        The mean in nats, 0 or more. Lower is better.

    Example:
        >>> from fgr_accel.metrics import nll
        >>> round(nll([[0.5, 0.5]], [0]), 4)
        0.6931
    """
    scores = Scores(probs, labels, from_logits).require_rows()
    total = 0.0
    for rows, block, top in scores.blocks():
        total += row_nll(block, softmax(block) if from_logits else None, top, scores.labels[rows]).sum()
    return float(total / len(scores))


def brier(probs: Values, labels: Values, *, from_logits: bool = False) -> float:
    """Brier score: the mean of Σ_k (p_k − [label = k])², in [0, 2].

    It is not divided by K. For two classes, scikit-learn's default is half of it.

    Args:
        probs: probabilities [N, K], or one column [N] that scores class 1.
        labels: class indices [N]. Rows labelled −100 are left out.
        from_logits: whether `probs` holds logits.

    Returns:
        A number from 0 to 2. Lower is better.

    Example:
        >>> from fgr_accel.metrics import brier
        >>> brier([[0.75, 0.25]], [0])
        0.125
    """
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
