"""Checks that a calibrator and a model belong together."""

import warnings

from torch import nn

from fgr_accel._core.models import weights_digest
from fgr_accel._core.tasks import is_multilabel
from fgr_accel.calibrators import Calibrator
from fgr_accel.calibrators._base import Folded
from fgr_accel.hub._model_libraries import base_model, folded_weights, output_count


def pair(model: nn.Module, calibrator: Calibrator) -> str:
    """Returns the digest of the weights. A calibrator that knows none yet takes these as its own."""
    if not isinstance(model, nn.Module) or not isinstance(calibrator, Calibrator):
        raise TypeError("Give a model and then a fitted calibrator of fgr_accel.calibrators.")
    calibrator.require_fitted()
    _require_same_task(base_model(model), calibrator)
    outputs = output_count(base_model(model))
    if outputs is not None and max(outputs, 2) != calibrator.num_classes:
        raise ValueError(
            f"The calibrator was fitted on {calibrator.num_classes} classes, but the model has {outputs}. "
            "Fit it on this model's logits."
        )
    digest = weights_digest(model)
    if not isinstance(calibrator, Folded):
        refuse_folded(model, digest)
    if calibrator.weights_digest is None:
        calibrator.weights_digest = digest
    elif calibrator.weights_digest != digest:
        warnings.warn(
            "This calibrator was fitted to other weights than this model's, so its probabilities may be off. Fit it "
            "again after any training, or change of precision.",
            stacklevel=3,
        )
    return digest


def _require_same_task(model: nn.Module, calibrator: Calibrator) -> None:
    """Most models do not say that they are multi-label, so a multi-label calibrator is believed."""
    if is_multilabel(model) and calibrator.task != "multilabel":
        raise ValueError(
            "This is a multi-label model, with a sigmoid for each label, but this calibrator applies a softmax. Fit a "
            'PlattScaling(task="multilabel"). If each row does have one class, set config.problem_type to '
            '"single_label_classification".'
        )
    problem = getattr(getattr(model, "config", None), "problem_type", None)
    if calibrator.task == "multilabel" and problem == "single_label_classification":
        raise ValueError(
            "This calibrator is multi-label, but the model's config says that each row has one class. Correct "
            "config.problem_type, or fit another calibrator."
        )


def refuse_folded(model: nn.Module, digest: str) -> None:
    if folded_weights(base_model(model)) == digest:
        raise ValueError(
            "A calibrator is already folded into this model's head, so it would be calibrated twice. Use the model "
            "as it is, or start from the unfolded checkpoint."
        )
