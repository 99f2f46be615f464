"""Folds a linear calibrator into a model's head."""

from typing import Any

import torch
from torch import Tensor

from fgr_accel._core.models import evaluating, last_layers, logits_of, weights_digest
from fgr_accel.calibrators import Calibrator
from fgr_accel.calibrators._base import Folded
from fgr_accel.hub._model_libraries import mark_folded


def fold_into(model: Any, calibrator: Calibrator, probe: Tensor) -> Folded:
    """Change `model` so that its softmax is the calibrated one. The inputs `probe` check that it is."""
    affine = calibrator.affine() if calibrator.foldable else None
    if affine is None:
        raise ValueError(
            f"This {type(calibrator).__name__} is not linear in the logits and cannot be folded. Only temperature "
            "and Platt scaling, a prior shift, and vector or matrix scaling fitted on logits can. Save it unfolded."
        )
    weight, bias = (part.cpu() for part in affine)
    weight = torch.diag(weight) if weight.ndim == 1 else weight
    with evaluating(model), torch.no_grad():
        expected = calibrator(logits_of(model(probe)).float())
        layers = last_layers(model)  # a distilled model averages two
        if not layers or any(layer.weight.dtype not in (torch.float32, torch.float64) for layer in layers):
            raise _refusal("it is no linear layer in float32")
        for layer in layers:
            _fold_layer(layer, weight, bias)
        folded = Folded(calibrator.kind, calibrator.task)
        folded.num_classes, folded.weights_digest = calibrator.num_classes, weights_digest(model)
        error = (folded(logits_of(model(probe)).float()) - expected).abs() / (1 + expected.abs())
    if not error.max() < 1e-3:
        raise _refusal("the logits are not the plain output of a linear layer")
    mark_folded(model, folded.weights_digest)
    return folded


def _fold_layer(layer: Any, weight: Tensor, bias: Tensor) -> None:
    if len(layer.weight) == 1:  # one logit stands for (0, z), and only the difference of the two counts
        weight, bias = weight[1:, 1:] - weight[:1, 1:], bias[1:] - bias[:1]
    if len(layer.weight) != len(weight):
        raise _refusal("its last layer does not give the logits")
    if layer.bias is None and bias.any():
        raise _refusal("it has no bias")
    layer.weight.copy_((weight @ layer.weight.flatten(1).double()).view(layer.weight.shape))
    if layer.bias is not None:
        layer.bias.copy_(weight @ layer.bias.double() + bias)


def _refusal(reason: str) -> ValueError:
    return ValueError(f"The calibrator cannot be folded into this head exactly: {reason}. Save it without folding.")
