"""Finds a model's stages, and pools their activations during its one forward pass.

A stand-in for a model, such as one that looks up cached features, has no modules to hook. It offers the methods
`observable_layers()` and `observe_layers(layers, images)`, which answer for `find_layers` and `observe`.
"""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.models import logits_of, unwrap

_MOST = 5


def find_layers(model: Any) -> list[str]:
    """Up to five modules, evenly spread from the first stage or block to the last."""
    model = unwrap(model)
    if hasattr(model, "observable_layers"):
        return model.observable_layers()
    inner, prefix = (model.timm_model, "timm_model.") if hasattr(model, "timm_model") else (model, "")
    names: list[str] = []
    if getattr(inner, "feature_info", None):
        names = [prefix + stage["module"] for stage in getattr(inner.feature_info, "info", inner.feature_info)]
    elif hasattr(model, "save_pretrained") or hasattr(model, "pretrained_cfg"):
        stacks = {
            name: m for name, m in model.named_modules() if isinstance(m, nn.ModuleList | nn.Sequential) and len(m)
        }
        name = max(stacks, key=lambda name: sum(p.numel() for p in stacks[name].parameters()), default="")
        names = [f"{name}.{child}" for child, _ in stacks[name].named_children()] if name else []
    if not names:
        raise ValueError(
            f"The stages of {type(model).__name__} are not known. Name a few modules, from early to late, as layers=. "
            f"Its top-level ones are {[name for name, _ in model.named_children()][:12]}."
        )
    count = min(len(names), _MOST)
    return [names[round(index * (len(names) - 1) / max(count - 1, 1))] for index in range(count)]


def observe(model: nn.Module, layers: Sequence[str], *args: Any, **kwargs: Any) -> tuple[Tensor, list[Tensor]]:
    """The logits, and for each layer the mean and then the deviation [N, C] of its channels over the positions."""
    inner: Any = unwrap(model)
    if hasattr(inner, "observe_layers"):
        return inner.observe_layers(layers, *args, **kwargs)
    pooled, caller = {}, _thread()
    channels_last = getattr(getattr(inner, "timm_model", inner), "output_fmt", None) == "NHWC"

    def hook_for(name: str) -> Any:
        def hook(_module: nn.Module, _inputs: Any, output: Any) -> None:
            if _thread() == caller:  # a server's other threads run the same model
                pooled[name] = _pool(output, channels_last, name)

        return hook

    with ExitStack() as hooks:
        for name in layers:
            try:
                module = inner.get_submodule(name)
            except AttributeError:
                raise ValueError(f"The model has no module {name!r}. Take layers from its named_modules().") from None
            hooks.enter_context(module.register_forward_hook(hook_for(name)))
        logits = logits_of(model(*args, **kwargs))
    for name in layers:
        if name not in pooled or pooled[name][0].shape[0] != logits.shape[0]:
            raise ValueError(
                f"The module {name!r} gave no output with a row for each image. Choose others with layers=. If the "
                "model is compiled, join it with the calibrator first and compile the result."
            )
    return logits, [part for name in layers for part in pooled[name]]


def _thread() -> int:
    return 0 if torch.compiler.is_compiling() else threading.get_ident()


def _pool(output: Any, channels_last: bool, name: str) -> tuple[Tensor, Tensor]:
    if isinstance(output, Mapping | tuple | list):
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    if not isinstance(output, Tensor) or output.ndim not in (2, 3, 4):
        raise ValueError(f"The module {name!r} gives no feature map, tokens or vector. Choose others with layers=.")
    output = output.detach()[:, None] if output.ndim == 2 else output.detach()
    positions: tuple[int, ...] = (1,)
    if output.ndim == 4:
        positions = (1, 2) if channels_last else (2, 3)
        # A grid of about 28 × 28 says as much as a larger one.
        down, across = (max(output.shape[axis] // 28, 1) for axis in positions)
        output = output[:, ::down, ::across] if channels_last else output[:, :, ::down, ::across]
    output = output.float()
    mean, square = output.mean(positions), output.square().mean(positions)
    # The floor keeps rounding error from passing for a signal where the map is constant or has one position.
    return mean, ((square - mean**2).clamp_min(0) + 1e-4 * square).sqrt()
