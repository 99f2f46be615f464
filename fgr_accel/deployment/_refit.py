"""Fits a temperature, and perhaps the last layer, to traffic: from the second opinion, a few labels, or both."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fgr_accel.deployment._change import Change
from fgr_accel.deployment._estimate import class_probabilities, share_bias
from fgr_accel.reference._head import Linear
from fgr_accel.reference._sample import Sample
from fgr_accel.reference._summary import Summary
from fgr_accel.reference._temperature import scale_for_accuracy, scale_for_labels

# Penalties on the squared change of the layer, for features of length about 1. Infinity leaves the layer alone.
_PENALTY_WITHOUT_LABELS = 0.03
_PENALTIES = (math.inf, 0.3, 0.1, 0.03, 0.01)
_FOLDS = 10
# How far labels may move the logarithm of a temperature from its estimate, as a standard deviation.
_DOUBT = {"unchanged": 0.05, "class_shares": 0.1, "images": 0.4}
# The gain in held-out NLL, in standard errors, for which labels overrule what was fitted without them.
_EVIDENCE = {"unchanged": 2.5, "class_shares": 2.5, "images": 0.5}


@dataclass
class Adaptation:
    """What `adapt_head` fitted.

    Attributes:
        head: The new last layer, or None if it stays.
        scale: The inverse temperature for that layer's logits.
        accuracy_before: On the labelled images if there are any, and otherwise an estimate.
        accuracy_after: The same. Each labelled image is scored by a fit without it.
    """

    head: Linear | None
    scale: float
    accuracy_before: float
    accuracy_after: float


def adapt_head(
    summary: Summary, head: Linear, traffic: Tensor, change: Change, labelled: Sample | None, keep_predictions: bool
) -> Adaptation:
    """`head` gives the predictions that are served now, and `traffic` [N, D] are the features in random order."""
    probs = class_probabilities(summary, traffic, change)

    def estimate(layer: Linear) -> float:
        return float(probs.gather(1, layer(traffic).argmax(1, keepdim=True)).mean())

    def calibrated(layer: Linear) -> Linear:
        return layer.scaled(scale_for_accuracy(layer(traffic), estimate(layer)))

    scale = scale_for_accuracy(head(traffic), estimate(head))
    space, kept = _Space(traffic), head.scaled(scale)
    starts = [kept]
    if not keep_predictions and change.kind == "class_shares":
        starts.insert(0, Linear(summary.weight, summary.bias + share_bias(summary, change)))
    elif not keep_predictions and change.kind == "images":
        starts.insert(0, calibrated(space.refit(kept, traffic, probs, _PENALTY_WITHOUT_LABELS)))

    if labelled is None:
        best, factor, accuracies = starts[0], 1.0, (estimate(head), estimate(starts[0]))
    else:
        penalties = _PENALTIES[:1] if keep_predictions else _PENALTIES
        best, held_out = _best_for_labels(space, starts, penalties, labelled, _EVIDENCE[change.kind])
        factor = scale_for_labels(held_out, labelled.labels, _DOUBT[change.kind])
        accuracies = _accuracy(head(labelled.features), labelled.labels), _accuracy(held_out, labelled.labels)
    return Adaptation(None, scale * factor, *accuracies) if best is kept else Adaptation(best, factor, *accuracies)


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    return float((logits.argmax(1) == labels).float().mean())


def _best_for_labels(
    space: "_Space", starts: list[Linear], penalties: tuple[float, ...], labelled: Sample, evidence: float
) -> tuple[Linear, Tensor]:
    """The layer that cross-validation picks, and its held-out logits. The first start, as it is, is the default."""
    features, labels = labelled.features, labelled.labels
    targets = F.one_hot(labels, len(starts[0].bias)).float()
    folds = torch.empty_like(labels)
    folds[labels.argsort(stable=True)] = torch.arange(len(labels)) % _FOLDS

    trials = []
    for start in starts:
        for penalty in penalties:
            logits = torch.empty_like(targets)
            for held in (folds == fold for fold in folds.unique()):
                logits[held] = space.refit(start, features[~held], targets[~held], penalty)(features[held])
            losses = F.cross_entropy(logits * scale_for_labels(logits, labels, 0.5), labels, reduction="none")
            trials.append((losses, start, penalty, logits))
    losses, start, penalty, logits = min(trials, key=lambda trial: float(trial[0].mean()))
    gains = trials[0][0] - losses
    if not gains.mean() > evidence * gains.std() / math.sqrt(len(gains)):
        _, start, penalty, logits = trials[0]
    return space.refit(start, features, targets, penalty), logits


class _Space:
    """Features centred on the traffic and scaled to a length near 1, so that a penalty means the same for any model."""

    def __init__(self, traffic: Tensor) -> None:
        self.centre, self.length = traffic.mean(0), traffic.var(0).sum().sqrt().clamp_min(1e-12)

    def refit(self, start: Linear, features: Tensor, targets: Tensor, penalty: float) -> Linear:
        """The layer with the least summed NLL for the probabilities `targets` [N, K], plus `penalty` × |change|²."""
        if penalty == math.inf:
            return start
        inputs = F.pad((features - self.centre) / self.length, (0, 1), value=1.0)
        basis = torch.eye(inputs.shape[1])
        if len(inputs) < len(basis):  # the change lies in the span of the rows
            basis = torch.linalg.qr(inputs.T).Q
        change = basis @ _ridge_softmax(inputs @ basis, start(features), targets, penalty)
        weight = change[:-1].T / self.length
        return Linear(start.weight + weight, start.bias + change[-1] - weight @ self.centre)


def _ridge_softmax(inputs: Tensor, offsets: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """The W [D, K] for which softmax(offsets + inputs @ W) fits `targets` best."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    x, z, y = (tensor.double().numpy() for tensor in (inputs, offsets, targets))
    shape = x.shape[1], z.shape[1]

    def loss_and_gradient(flat: Any) -> tuple[float, Any]:
        log_probs = log_softmax(z + x @ flat.reshape(shape), axis=1)
        gradient = (x.T @ (np.exp(log_probs) - y)).ravel() + 2 * penalty * flat
        return -(y * log_probs).sum() + penalty * flat @ flat, gradient

    options = {"maxiter": 200, "ftol": 1e-6}
    found = minimize(loss_and_gradient, np.zeros(math.prod(shape)), jac=True, method="L-BFGS-B", options=options)
    return torch.from_numpy(found.x.reshape(shape)).float()
