"""What `adapt` fits: a calibrator for the changed images, and with labels new normalisation layers and a new head."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fgr_accel.calibrators import Calibrator, MatrixScaling, TemperatureScaling, VectorScaling
from fgr_accel.reference._changed import ChangedImages
from fgr_accel.reference._estimate import Estimate, nearest_map
from fgr_accel.reference._head import Head, Linear
from fgr_accel.reference._moments import Correction
from fgr_accel.reference._numerics import leading_directions, stratified_folds
from fgr_accel.reference._reference import Reference
from fgr_accel.reference._sample import Sample, batch_samples
from fgr_accel.reference._temperature import scale_for_accuracy, scale_for_labels

_PENALTIES = (1.0, 0.2, 0.04)  # on the squared change of the last layer, for features of length about 1
_FOLDS, _ROUNDS, _MOST_DIRECTIONS = 10, 40, 256
_DOUBT = 0.4  # how far labels may move the logarithm of a temperature from its estimate, as a standard deviation


def repair_confidence(
    base: Calibrator,
    head: Linear,
    reference: Reference,
    traffic: Sample,
    estimate: Estimate,
    *,
    keep_predictions: bool,
    known: Sample | None = None,
) -> ChangedImages:
    """The calibrator that follows `base` and gives the changed images the confidence that `estimate` has for them.

    `head` is the model's last layer, and `known` are labelled images, which correct the estimate.
    """
    summary, evidence = reference.statistics, estimate.evidence
    assert evidence is not None
    changed, calibrator, accuracy = traffic[estimate.changed], ChangedImages(base), evidence.accuracy()
    if reference.familiarity is not None and estimate.direction is not None:
        calibrator.remember(reference.familiarity, estimate.direction)
    scale, bias = min(scale_for_accuracy(changed.log_probs, accuracy), 1), torch.zeros_like(summary.bias)
    if not keep_predictions and evidence.is_common_move:
        centred = changed.features - changed.features.mean(0) + summary.mean
        scale, bias = nearest_map(changed.log_probs, summary.head(centred))
        if calibrator.is_changed(changed.recorded).float().mean() < 0.9:  # single images do not show that they moved
            calibrator = ChangedImages(base)
    calibrator.set_fitted({"inverse_temperature": scale, "bias": bias}, len(bias))

    if known is not None and len(few := known[calibrator.is_changed(known.recorded)]):
        factor = scale_for_labels(calibrator.repaired(few.log_probs, few.recorded), few.labels, _DOUBT)
        calibrator.inverse_temperature *= factor
        calibrator.bias *= factor
    served = calibrator.repaired(traffic.log_probs, traffic.recorded)
    bias = calibrator.bias / calibrator.inverse_temperature * calibrator.is_changed(traffic.recorded).float().mean()
    logits = head(traffic.features)
    if _affine(base) is None:  # the bias is then added to the model's own logits, which have another scale
        bias = bias / nearest_map(logits, traffic.log_probs)[0]
    calibrator.overall = one_temperature(base, logits, float(served.amax(1).exp().mean()), bias)
    return calibrator


def one_temperature(base: Calibrator, logits: Tensor, confidence: float, bias: Any = 0.0) -> Calibrator | None:
    """A linear calibrator with the predictions of `base` after `bias`, and this mean `confidence` on `logits` [N, K].

    None if `base` changes predictions and is not linear.
    """
    if (affine := _affine(base)) is None and not base.preserves_prediction:
        return None
    classes = logits.shape[1]
    weight, offset = affine or (torch.ones(classes), torch.zeros(classes))
    offset = offset + torch.as_tensor(bias).float().cpu()
    scale = scale_for_accuracy((logits * weight if weight.ndim == 1 else logits @ weight.T) + offset, confidence)
    if affine is None and not offset.any():
        return temperature(scale, classes)
    linear = VectorScaling() if weight.ndim == 1 else MatrixScaling()
    linear.set_fitted({"coefficients": scale * torch.column_stack([weight, offset]), "on_logits": 1.0}, classes)
    return linear


def temperature(inverse: float, classes: int) -> TemperatureScaling:
    calibrator = TemperatureScaling()
    calibrator.set_fitted({"inverse_temperature": inverse}, classes)
    return calibrator


def _affine(calibrator: Calibrator) -> tuple[Tensor, Tensor] | None:
    """The map of a linear calibrator that changes predictions."""
    affine = calibrator.affine() if calibrator.foldable and not calibrator.preserves_prediction else None
    return affine and (affine[0].float().cpu(), affine[1].float().cpu())


def served_head(head: Linear, calibrator: Calibrator) -> Linear:
    """The last layer, with the calibrator merged into it if that is linear and changes predictions."""
    if (affine := _affine(calibrator)) is None:
        return head
    matrix, bias = affine
    if matrix.ndim == 1:
        return Linear(matrix[:, None] * head.weight, matrix * head.bias + bias)
    return Linear(matrix @ head.weight, matrix @ head.bias + bias)


@dataclass
class Candidate:
    """One way to change a network, tried on labelled images.

    Attributes:
        corrections: Those of its first normalisation layers.
        head: Its last layer, which is calibrated but for `scale`.
        penalty: That under which the layer was fitted again, or infinity if it was not.
        features: The labelled images' features [L, D] after the corrections.
        logits: Their logits [L, K], each from a layer that was fitted without it.
        labels: Their classes [L].
    """

    corrections: Sequence[Correction]
    head: Linear
    penalty: float
    features: Tensor
    logits: Tensor
    labels: Tensor

    def __post_init__(self) -> None:
        self.scale = scale_for_labels(self.logits, self.labels, _DOUBT)
        self.losses = F.cross_entropy(self.logits * self.scale, self.labels, reduction="none")


def is_better(losses: Tensor, others: Tensor, standard_errors: float) -> bool:
    """Whether the `losses` [L] are lower than the `others` by more than this many standard errors."""
    return bool((others - losses).mean() > standard_errors * _standard_error(others - losses) + 1e-4)


def _standard_error(values: Tensor) -> float:
    return float(values.std()) / math.sqrt(len(values))


def best_candidate(
    network: nn.Module, head: Linear, corrections: Sequence[Correction], known: Sample, batches: Iterable[Any]
) -> Candidate:
    """Try none, a third, two thirds and all of the `corrections`, each with `head` as it is and fitted again.

    `known` is what the network gave for the labelled `batches`. A new last layer is as uncertain as its few labels, so
    its loss counts with one standard error added.
    """
    trials: list[tuple[float, Candidate]] = []
    for depth in sorted({round(len(corrections) * thirds / 3) for thirds in range(4)}):
        features = features_under(network, corrections[:depth], batches) if depth else known.features
        start = head.scaled(scale_for_labels(head(features), known.labels, 1.0))
        kept = Candidate(corrections[:depth], start, math.inf, features, start(features), known.labels)
        trials.append((float(kept.losses.mean()), kept))
        if all(layer.bias is not None for layer in Head(network).layers):
            for penalty, layer, logits in _refits(start, features, known.labels):
                new = Candidate(kept.corrections, layer, penalty, features, logits, known.labels)
                trials.append((float(new.losses.mean()) + _standard_error(kept.losses - new.losses), new))
    return min(trials, key=lambda trial: trial[0])[1]


def features_under(network: nn.Module, corrections: Sequence[Correction], batches: Iterable[Any]) -> Tensor:
    """The features of the labelled images of `batches` after these corrections. The network gets its weights back."""
    layers = nn.ModuleList({network.get_submodule(correction.name): None for correction in corrections})
    before = copy.deepcopy(layers.state_dict())
    for correction in corrections:
        correction.write(network)
    features = Sample.drawn(batch_samples(network, batches, labelled=True)).with_labels().features
    layers.load_state_dict(before)
    return features


def _refits(start: Linear, features: Tensor, labels: Tensor) -> Iterable[tuple[float, Linear, Tensor]]:
    """For each penalty, the layer that is fitted to all the labels, and the cross-validated logits [L, K]."""
    # The features are centred and scaled to a length near 1, so that a penalty means the same for any model.
    centre, length = features.mean(0), features.var(0).sum().sqrt().clamp_min(1e-12)
    inputs, offsets = F.pad((features - centre) / length, (0, 1), value=1.0), start(features)
    # The change lies in the span of the labelled images.
    _, basis = leading_directions(inputs, min(*inputs.shape, _MOST_DIRECTIONS))
    inputs, count = inputs @ basis, min(_FOLDS, max(2000 // len(labels), 3))
    folds = stratified_folds(labels, count)
    masks = folds != torch.arange(count + 1)[:, None]  # the last fit leaves nothing out
    for penalty in _PENALTIES:
        changes = ridge_softmax(inputs, offsets, labels, masks, penalty)
        change = basis @ changes[-1]
        weight = change[:-1].T / length
        layer = Linear(start.weight + weight, start.bias + change[-1] - weight @ centre)
        yield penalty, layer, offsets + (inputs @ changes)[folds, torch.arange(len(labels))]


def ridge_softmax(inputs: Tensor, offsets: Tensor, labels: Tensor, masks: Tensor, penalty: float) -> Tensor:
    """The W [F, R, K] with the least summed NLL of softmax(offsets + inputs @ W), plus `penalty` × |W|².

    All F fits run at once, each on the samples in its row of `masks` [F, L]. The columns of `inputs` [L, R] must be
    orthogonal. Böhning's bound on the Hessian is then diagonal, and gives the steps of Nesterov's method.
    """
    targets, step = F.one_hot(labels, offsets.shape[1]), 1 / (inputs.square().sum(0)[:, None] / 2 + 2 * penalty)
    current = ahead = torch.zeros(len(masks), inputs.shape[1], offsets.shape[1])
    for index in range(_ROUNDS):
        errors = ((offsets + inputs @ ahead).softmax(2) - targets) * masks[:, :, None]
        previous, current = current, ahead - step * (inputs.T @ errors + 2 * penalty * ahead)
        ahead = current + index / (index + 3) * (current - previous)
    return current


def kept_by_head(reference: Reference, old: Linear, new: Linear, traffic: Sample) -> float:
    """The fraction of predictions that a `new` last layer keeps, on features drawn like the reference's."""
    summary, generator = reference.statistics, torch.Generator().manual_seed(0)
    features = traffic.features - traffic.features.mean(0) + summary.mean
    if len(summary.class_means):
        classes = torch.multinomial(summary.class_counts[summary.has_mean], 1000, True, generator=generator)
        noise = torch.randn(len(classes), len(summary.mean), generator=generator)
        features = summary.class_means[classes] + noise * summary.within.sqrt()
    return float((new(features).argmax(1) == old(features).argmax(1)).float().mean())


def kept_by_corrections(network: nn.Module, head: Linear, candidate: Candidate, batches: Iterable[Any]) -> float:
    """The same for the candidate's corrections, roughly.

    A corrected image stands in for an old one, so the labelled images are corrected twice. Old images are mostly
    predicted with confidence, and so the confident ones count most.
    """
    if not candidate.corrections:
        return 1.0
    twice = features_under(network, 2 * list(candidate.corrections), batches)
    confidences, predictions = head(candidate.features).softmax(1).max(1)
    return float(confidences.square() @ (head(twice).argmax(1) == predictions).float() / confidences.square().sum())
