"""A copy of a model, fitted to new traffic."""

import copy
import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fgr_accel._core.inference import split_calibrated
from fgr_accel._core.models import unwrap
from fgr_accel.calibrators import Calibrator, PriorShift, TemperatureScaling
from fgr_accel.calibrators._prior_shift import estimate_shares
from fgr_accel.deployment._change import Change, ChangeKind, find_change
from fgr_accel.deployment._inputs import labelled_sample, traffic_sample
from fgr_accel.deployment._refit import Adaptation, adapt_head
from fgr_accel.hub import Calibrated
from fgr_accel.hub._model_libraries import folded_weights, mark_folded
from fgr_accel.reference._head import Head, Linear
from fgr_accel.reference._reference import Reference, reference_of
from fgr_accel.reference._sample import Sample


def adapt(
    model: nn.Module,
    reference: Reference,
    loader: Iterable[Any],
    *,
    keep_predictions: bool = True,
    labelled: Iterable[Any] | None = None,
    prior_shift: bool = False,
) -> Calibrated:
    """Fit a copy of the model to new traffic. By default only its confidence changes, by a temperature.

    If the traffic is unchanged and there are no labels, a `Calibrated` is copied as it is. Otherwise the result has
    no `accept` or `sets`, whose guarantees would be void, and its `reference` describes the new traffic.

    A new last layer is fitted to the second opinion of `check`, with a penalty on its change. With labels, 10-fold
    cross-validation picks the penalty and the start, and no change wins unless the gain is beyond noise. Labelled
    images that plainly come from other traffic are refused. A calibrator that is not linear is replaced by the new
    temperature. To store the result: `save_calibrated(adapted.model, adapted.calibrator, folder,
    reference=adapted.reference)`.

    Args:
        model: A classifier whose last layer is linear, or a `Calibrated` of one. It is not changed.
        reference: That model's `Reference`.
        loader: Batches of at least 50 images of the traffic, as for `collect`, and best 300 or more. Labels are not
            read. Of more than 4,000, a random sample is used.
        keep_predictions: False lets the last layer be fitted again, which can raise the accuracy.
        labelled: Batches of at least 10 random images of the traffic with their labels. Cross-validation decides how
            far they move the last layer.
        prior_shift: In place of all that, give the model a `PriorShift` for the traffic's class shares, which EM
            estimates. It can change predictions. It takes no labels, and is refused if the images have changed.

    Returns:
        A `Calibrated` that can be saved, and folded.

    Examples:
        >>> from fgr_accel.deployment import Reference
        >>> labels = torch.arange(600) % 2
        >>> images = torch.randn(600, 8) + torch.eye(1, 8) * (4 * labels[:, None] - 2)
        >>> model = torch.nn.Linear(8, 1)
        >>> _ = model.load_state_dict({"weight": torch.eye(1, 8), "bias": torch.zeros(1)})
        >>> reference, shifted = Reference().fit(model, [(images[:300], labels[:300])]), images[300:] + 3
        >>> adapted = adapt(model, reference, [shifted], keep_predictions=False)
        >>> float((adapted(shifted).argmax(1) == labels[300:]).float().mean()) > 0.9
        True
    """
    return adapt_and_describe(
        model, reference, loader, keep_predictions=keep_predictions, labelled=labelled, prior_shift=prior_shift
    )[0]


@dataclasses.dataclass
class Outcome:
    """What was found and done. `adaptation` is None if nothing was."""

    kind: ChangeKind
    images: int
    labels: int
    adaptation: Adaptation | None = None
    confidence_before: float = 0.0
    confidence_after: float = 0.0
    changed_predictions: float = 0.0


def adapt_and_describe(
    model: nn.Module,
    reference: Reference,
    loader: Iterable[Any],
    *,
    keep_predictions: bool,
    labelled: Iterable[Any] | None,
    prior_shift: bool = False,
) -> tuple[Calibrated, Outcome]:
    if prior_shift and labelled is not None:
        raise ValueError("A prior shift is estimated without labels. Leave out one of the two.")
    traffic, _ = traffic_sample(model, reference, loader)
    change = find_change(reference, traffic)
    known = labelled_sample(model, labelled, reference, traffic)
    outcome = Outcome(change.kind, len(traffic), 0 if known is None else len(known))
    network, calibrator = split_calibrated(model)
    if (
        change.kind == "unchanged"
        and known is None
        and isinstance(model, Calibrated)
        and model.calibrator.kind != "none"
    ):
        return copy.deepcopy(model), outcome
    if reference.estimated:
        warnings.warn("This model was adapted before, and the errors add up. Adapt the original one.", stacklevel=3)

    network = copy.deepcopy(unwrap(network)).eval()
    head = Head(network)
    served = _with_calibrator(head.read(), calibrator)
    new: Calibrator
    if prior_shift:
        outcome.adaptation, new = _for_new_shares(reference, traffic, change)
        head.write(reference.statistics.head)
    else:
        outcome.adaptation = fitted = adapt_head(
            reference.statistics, served or head.read(), traffic.features, change, known, keep_predictions
        )
        if (layer := fitted.head or served) is not None:
            head.write(layer)
        new = TemperatureScaling()
        new.set_fitted({"inverse_temperature": fitted.scale}, len(reference.statistics.bias))
    probs = new(head.read()(traffic.features)).exp()
    adapted = _joined(model, network, new)

    adapted.reference = _reference_for(network, traffic, probs)
    outcome.confidence_before, outcome.confidence_after = float(traffic.confidences.mean()), float(probs.amax(1).mean())
    outcome.changed_predictions = float((probs.argmax(1) != traffic.predictions).float().mean())
    only_a_temperature = keep_predictions and not prior_shift
    if only_a_temperature and calibrator is not None and served is None and not _keeps_predictions(calibrator):
        warnings.warn(
            f"A temperature replaces the {calibrator.kind} calibrator, which is not linear and changed "
            f"{outcome.changed_predictions:.1%} of these predictions. They are the model's own again.",
            stacklevel=3,
        )
    return adapted, outcome


def _keeps_predictions(calibrator: Calibrator) -> bool:
    return calibrator.preserves_prediction or calibrator.kind == "folded"


def _with_calibrator(head: Linear, calibrator: Calibrator | None) -> Linear | None:
    """The layer with a linear calibrator that changes predictions merged into it. None for any other calibrator."""
    if calibrator is None or _keeps_predictions(calibrator) or not calibrator.foldable:
        return None
    if (affine := calibrator.affine()) is None:
        return None
    matrix, bias = (part.float().cpu() for part in affine)
    if matrix.ndim == 1:
        return Linear(matrix[:, None] * head.weight, matrix * head.bias + bias)
    return Linear(matrix @ head.weight, matrix @ head.bias + bias)


def _for_new_shares(reference: Reference, traffic: Sample, change: Change) -> tuple[Adaptation, PriorShift]:
    """The calibrator goes after the reference's layer, which has the temperature of the old images in it."""
    if change.kind == "images":
        raise ValueError(
            "The images have changed, and not only the class shares, so an estimate of the shares would be wrong. "
            "Adapt without the prior shift."
        )
    layer, before = reference.statistics.head, reference.statistics.class_shares
    logits = layer(traffic.features)
    shares = estimate_shares(logits, before)
    calibrator = PriorShift()
    calibrator.set_fitted(
        {"inverse_temperature": 1.0, "bias": (shares / before).log(), "prevalence": shares}, len(shares)
    )
    probs = calibrator(logits).exp()
    accuracy_before = float(probs.gather(1, traffic.predictions[:, None]).mean())
    return Adaptation(layer, 1.0, accuracy_before, float(probs.amax(1).mean())), calibrator


def _joined(original: nn.Module, network: nn.Module, calibrator: Calibrator) -> Calibrated:
    if folded_weights(network) is not None:  # that calibration was for other traffic
        mark_folded(network, None)
    if isinstance(original, Calibrated):
        return original.with_parts(network, calibrator)
    return Calibrated(network, calibrator)


def _reference_for(network: nn.Module, traffic: Sample, probs: torch.Tensor) -> Reference:
    """Labels that are drawn from the adapted probabilities stand in for the true ones."""
    drawn = torch.multinomial(probs, 1, generator=torch.Generator().manual_seed(0))[:, 0]
    reference = reference_of(network, dataclasses.replace(traffic, labels=drawn))
    reference.estimated = True
    return reference
