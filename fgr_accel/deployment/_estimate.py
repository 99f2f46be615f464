"""The best guess, without labels, at each image's class."""

from torch import Tensor

from fgr_accel.deployment._change import Change
from fgr_accel.reference._opinion import second_opinion
from fgr_accel.reference._summary import Summary


def class_probabilities(summary: Summary, features: Tensor, change: Change) -> Tensor:
    """[N, K]. The mean probability of any predictions is the estimate of their accuracy."""
    logits = summary.head(features)
    if change.kind == "class_shares":
        logits = logits + share_bias(summary, change)
    if change.kind != "images":
        return logits.softmax(1)
    return logits.softmax(1).lerp(second_opinion(summary, features), change.strength)


def share_bias(summary: Summary, change: Change) -> Tensor:
    """What Bayes' rule adds to calibrated logits for the new class shares, [K]."""
    return (change.shares / summary.class_shares).log()
