"""A model's last linear layer, seen as one map from features [N, D] to logits [N, K]."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import two_columns
from fgr_accel._core.models import last_layers, unwrap, weights_digest
from fgr_accel._core.tasks import is_multilabel

MULTILABEL_REFUSAL = "Traffic is checked and adapted to for one class an image, but this model is multi-label."


class UnsupportedHeadError(ValueError):
    """The model's logits are not the output of a linear layer, or the model is multi-label."""


def not_linear(model: nn.Module) -> UnsupportedHeadError:
    return UnsupportedHeadError(
        f"The logits of this {type(unwrap(model)).__name__} are not the output of a linear layer, whose input is "
        "what traffic is compared by. If it has one, merge any adapters, and give the model as it was before compiling."
    )


class Linear(NamedTuple):
    """logits = features @ weight.T + bias, on the CPU."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features, self.weight.T)

    def scaled(self, factor: float) -> "Linear":
        return Linear(self.weight * factor, self.bias * factor)


class Head:
    """The features of a distilled model's two layers are joined. One output z stands for the logits (0, z)."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.layers = model, last_layers(model)
        if is_multilabel(unwrap(model)):
            raise UnsupportedHeadError(MULTILABEL_REFUSAL)
        if not self.layers or any(layer.weight.shape[2:].numel() != 1 for layer in self.layers):
            raise not_linear(model)

    def backbone_digest(self) -> str:
        """It stays the same when a calibrator is folded in, or when the head is fitted again."""
        return weights_digest(self.model, without=self.layers)

    @torch.no_grad()
    def read(self) -> Linear:
        weight = torch.cat([layer.weight.flatten(1).float().cpu() for layer in self.layers], 1)
        bias = torch.zeros(len(weight))
        for layer in self.layers:
            if layer.bias is not None:
                bias += layer.bias.float().cpu()
        if len(weight) == 1:
            weight, bias = (torch.cat([torch.zeros_like(part), part]) for part in (weight, bias))
        return Linear(weight, bias).scaled(1 / len(self.layers))

    @torch.no_grad()
    def write(self, linear: Linear) -> None:
        if linear.bias.any() and any(layer.bias is None for layer in self.layers):
            raise ValueError("This model's last layer has no bias, so only its confidence can be adapted.")
        weight, bias = linear
        if len(self.layers[0].weight) == 1:
            weight, bias = weight[1:] - weight[:1], bias[1:] - bias[:1]
        parts = weight.split([layer.weight.shape[1] for layer in self.layers], 1)
        layer: Any
        for layer, part in zip(self.layers, parts, strict=True):
            layer.weight.copy_((part * len(self.layers)).reshape(layer.weight.shape))
            if layer.bias is not None:
                layer.bias.copy_(bias)

    def check_gives(self, logits: Tensor, features: Tensor | None) -> None:
        """Raise unless this layer turns the recorded `features` [N, D] into the model's own `logits`."""
        linear, logits = self.read(), two_columns(logits)
        if features is None or (features.shape[1], *logits.shape[1:]) != linear.weight.shape[::-1]:
            raise not_linear(self.model)
        expected = linear(features[:64].float())
        if (expected - logits[:64]).abs().max() > 0.03 * expected.abs().max() + 1e-3:  # allows for half precision
            raise not_linear(self.model)
