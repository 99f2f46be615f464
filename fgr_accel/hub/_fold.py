"""Folds a linear calibrator into a model's head, and takes it out again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.files import read_stamped, write_tensors
from fgr_accel._core.models import evaluating, last_layers, logits_of, weights_digest
from fgr_accel.calibrators import Calibrator
from fgr_accel.calibrators._base import Folded
from fgr_accel.hub._layout import HEAD
from fgr_accel.hub._model_libraries import mark_folded


class CannotFoldError(ValueError):
    """The calibrator cannot be merged exactly into this model's head."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The calibrator cannot be folded into the head, since {reason}. Save it without folding.")
        self.reason = reason


@torch.no_grad()
def fold_into(model: Any, calibrator: Calibrator, probe: Tensor | None, folder: Path) -> None:
    """Change `model` so that its own output is the calibrated one, and write its first head into `folder`.

    The result is checked on the inputs `probe`. After a `CannotFoldError` the model is as it was.
    """
    affine = calibrator.affine() if calibrator.foldable else None
    layers = last_layers(model)  # a distilled model averages two
    if affine is None:
        raise CannotFoldError(f"this {type(calibrator).__name__} is not linear in the logits")
    if not layers or any(layer.weight.dtype not in (torch.float32, torch.float64) for layer in layers):
        raise CannotFoldError("the head is no linear layer in float32")
    if probe is None:
        raise CannotFoldError("the size of the model's input is not known; preprocessing= gives it")
    head = _head(model)
    first = {name: tensor.clone() for name, tensor in head.state_dict().items()}
    try:
        with evaluating(model):
            expected = calibrator(logits_of(model(probe)).float())
            for layer in layers:
                _fold_layer(layer, *(part.cpu() for part in affine))
            plain = Folded(calibrator.kind, calibrator.task)
            plain.num_classes = calibrator.num_classes
            error = (plain(logits_of(model(probe)).float()) - expected).abs() / (1 + expected.abs())
        if not error.max() < 1e-3:
            raise CannotFoldError("the logits are not the plain output of a linear layer")
    except CannotFoldError:
        head.load_state_dict(first)
        raise
    write_tensors(folder / HEAD, "head", first, {"folded": weights_digest(head)})
    mark_folded(model, weights_digest(model))


def unfold(model: nn.Module, folder: Path, results: Mapping[str, Any]) -> None:
    """Give a model that was just loaded from `folder` its first head back, unless it was trained on since the fold."""
    if results.get("folded") and results.get("method") == "none":
        mark_folded(model, None)  # nothing was merged
    if (folder / HEAD).is_file():
        first, header = read_stamped(folder / HEAD, "head")
        if header.get("folded") == weights_digest(head := _head(model)):
            head.load_state_dict(first)
            mark_folded(model, None)


def _head(model: nn.Module) -> nn.Module:
    return nn.ModuleList(last_layers(model))


def _fold_layer(layer: Any, weight: Tensor, bias: Tensor) -> None:
    """`weight` is a matrix [K, K] or its diagonal [K], and `bias` is [K]."""
    if len(layer.weight) == 1:  # one logit z stands for (0, z), and only the difference of the two counts
        weight = weight[1:] if weight.ndim == 1 else weight[1:, 1:] - weight[:1, 1:]
        bias = bias[1:] - bias[:1]
    if len(layer.weight) != len(weight):
        raise CannotFoldError("its last layer does not give the logits")
    if layer.bias is None and bias.any():
        raise CannotFoldError("the head has no bias")

    def mapped(values: Tensor) -> Tensor:
        columns = values.reshape(len(values), -1).double()
        return (weight[:, None] * columns if weight.ndim == 1 else weight @ columns).view(values.shape)

    layer.weight.copy_(mapped(layer.weight))
    if layer.bias is not None:
        layer.bias.copy_(mapped(layer.bias) + bias)
