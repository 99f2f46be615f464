"""Records an image's content and style during the forward pass that classifies it."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.inference import Recorder
from fgr_accel._core.models import unwrap
from fgr_accel.reference._head import Head

_STYLE_LAYERS = 10
_POSITIONS = 1024  # of a feature map, from which its moments are about as steady as from all


def recorder(network: nn.Module) -> Recorder:
    """Record what a reference compares images by, on the model's device and in float32. It passes `torch.export`.

    "features" [N, D] are the input of the last layer. "style" [N, S] has the mean and the log variance of each channel
    that enters one of the first ten normalisation layers, or that leaves a convolution if the model has no such layer.
    A model with neither records no style, and one whose last layer never runs records nothing.

    Raises:
        UnsupportedHeadError: If the model has no linear last layer, or is multi-label.
    """
    head, modules = Head(network), list(unwrap(network).modules())
    layers = [module for module in modules if _is_normalisation(module)]
    layers = layers or [module for module in modules if isinstance(module, nn.Conv2d) and module not in head.layers]

    @contextlib.contextmanager
    def record() -> Iterator[dict[str, Tensor]]:
        recorded: dict[str, Tensor] = {}
        inputs: dict[nn.Module, Tensor] = {}
        styles: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        caller = None if torch.compiler.is_compiling() else threading.get_ident()

        def keep_input(layer: nn.Module, args: tuple[Any, ...]) -> None:
            if _is_on(caller):
                inputs[layer] = args[0]

        def keep_style(layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            if _is_on(caller) and len(styles) < _STYLE_LAYERS and layer not in styles and args:
                values = output if isinstance(layer, nn.Conv2d) else args[0]
                if values.ndim > 2:
                    styles[layer] = _moments(channels_last(layer, values.detach()))

        layer: nn.Module
        with contextlib.ExitStack() as hooks:
            for layer in head.layers:
                hooks.enter_context(layer.register_forward_pre_hook(keep_input))
            for layer in layers[: 2 * _STYLE_LAYERS]:  # some may never run
                hooks.enter_context(layer.register_forward_hook(keep_style))
            yield recorded
        if len(inputs) == len(head.layers):
            parts = [channels_last(layer, inputs[layer].detach()).float().mean(1) for layer in head.layers]
            recorded["features"] = features = torch.cat(parts, 1)
            # A layer that gets windows or a sequence first has no row for each image.
            if parts := [part for pair in styles.values() for part in pair if part.shape[0] == features.shape[0]]:
                recorded["style"] = torch.cat(parts, 1)

    return record


def _is_normalisation(module: nn.Module) -> bool:
    """timm and transformers have many such classes, with no base in common. They all have Norm in their names."""
    weight = getattr(module, "weight", False)
    return "Norm" in type(module).__name__ and (weight is None or (isinstance(weight, Tensor) and weight.ndim == 1))


def channels_last(layer: nn.Module, values: Tensor) -> Tensor:
    """What enters or leaves the layer, as [N, positions, channels]."""
    name = type(layer).__name__
    is_first = isinstance(layer, nn.Conv2d) or any(word in name for word in ("Batch", "Group", "Instance", "2d"))
    if is_first or getattr(layer, "data_format", None) == "channels_first":
        return values.flatten(2).transpose(1, 2)
    return values[:, None] if values.ndim == 2 else values.flatten(1, -2)


def mean_and_square(values: Tensor, positions: int) -> tuple[Tensor, Tensor]:
    """Each channel's mean and mean square [N, C], over about that many `positions` of what `channels_last` gave."""
    # An odd step does not fall in with the rows of the map, or with JPEG's blocks.
    few = values[:, :: values.shape[1] // positions // 2 * 2 + 1].float()
    return few.mean(1), few.square().mean(1)


def _moments(values: Tensor) -> tuple[Tensor, Tensor]:
    mean, square = mean_and_square(values, _POSITIONS)
    # The floor keeps rounding error from passing for a signal where a channel is constant.
    variance = (square - mean**2).clamp_min(0) + 1e-4 * square
    # This is log(variance + 1e-8). The ONNX exporter would take so small a term for 0, and drop it.
    return mean, (100 * variance + 1e-6).log() - math.log(100)


def _is_on(thread: int | None) -> bool:
    """A server's other threads run the same model. Code that is being compiled cannot ask for its thread."""
    return torch.compiler.is_compiling() or threading.get_ident() == thread
