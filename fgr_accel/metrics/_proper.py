"""Proper scoring rules."""

import numpy as np

from fgr_accel._core.arrays import IGNORE, Array, Scores, Values, pick, softmax
from fgr_accel._core.score_maps import Ignored, as_rows
from fgr_accel._core.tasks import Risks, Task
from fgr_accel.metrics._risk import log_losses, mean_of, over_labels, squared_errors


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
        labels: class indices [N]. Rows labelled −100 are left out.
        from_logits: whether `probs` holds logits.
        task: "binary" scores the probability of class 1, and "multilabel" each of K sigmoids against labels [N, K].
        ignore_index: another label to leave out, or several. Score maps [N, K, H, W] count each pixel as a row.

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
        labels: class indices [N]. Rows labelled −100 are left out.
        from_logits: whether `probs` holds logits.
        task: "binary" scores the probability of class 1, and "multilabel" each of K sigmoids against labels [N, K].
        ignore_index: another label to leave out, or several. Score maps [N, K, H, W] count each pixel as a row.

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
