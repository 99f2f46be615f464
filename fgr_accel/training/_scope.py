"""The rectified parameters, and the cheapest right way from a gradient on the logits to a gradient on them."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fgr_accel._models import find_head
from fgr_accel.training import _graph
from fgr_accel.training._projection import wide

ScopeLike = Literal["head", "all"] | nn.Module | Iterable[Tensor | nn.Module]


class Scope:
    def __init__(self, model: nn.Module, scope: ScopeLike) -> None:
        self.model = model
        heads = find_head(getattr(model, "student", model))  # timm's feature distillation wraps the student
        self.guessed_head = heads[0] if isinstance(scope, str) and scope == "head" and heads else None
        parts: list[Any]
        if isinstance(scope, str):
            if scope not in ("head", "all"):
                raise ValueError(f'scope must be "head", "all" or a list of parameters, got {scope!r}.')
            if scope == "head" and not heads:
                raise ValueError(
                    f"No classifier head found in {type(model).__name__} (a timm model with num_classes=0 has "
                    'none). Pass the head or its parameters as scope=, or use scope="all".'
                )
            parts = heads if scope == "head" else [model]
        else:
            parts = [scope] if isinstance(scope, nn.Module | Tensor) else list(scope)
        found = [p for part in parts for p in (part.parameters() if isinstance(part, nn.Module) else [part])]
        self.parameters: list[Tensor] = list(dict.fromkeys(found))
        self.check()

        # The closed form needs the scope to be one plain linear layer that shares no weights.
        uses = [p for _, p in model.named_parameters(remove_duplicate=False) if p in set(self.parameters[:2])]
        layers = (m for m in model.modules() if _is_linear(m) and set(m.parameters()) == set(self.parameters))
        self.layer: Any = next(layers, None) if len(uses) == len(self.parameters) <= 2 else None
        self.calls: list[tuple[Tensor, Tensor]] = []

    def check(self) -> None:
        sharded = [type(m).__name__ for m in self.model.modules() if type(m).__name__.startswith(("FSDP", "FullySh"))]
        if sharded or any(getattr(p, "_is_fsdp_flattened", False) for p in self.model.parameters()):
            raise ValueError("GradientRectifier does not support FSDP, which shards the gradients. Use DDP.")
        own = set(self.model.parameters())
        if not all(isinstance(p, Tensor) and p in own for p in self.parameters):
            raise ValueError(
                "The scope holds something that is not a parameter of the model. Pass the model's own parameters or "
                "modules, and attach the rectifier after replacing the head."
            )
        if not self.trainable():
            raise ValueError(
                "The head (or the given scope) is frozen or empty, so there is no gradient to rectify. "
                "Unfreeze it, or pass the parameters that train as scope=."
            )

    def check_logits(self, logits: Tensor) -> None:
        """A layer called `fc` need not be the last one."""
        head = self.guessed_head
        if isinstance(head, nn.Linear) and head.out_features * len(logits) != logits.numel():
            raise ValueError(
                f"The layer taken for the head has {head.out_features} outputs, but the logits have shape "
                f"{list(logits.shape)}. Pass the real head as scope=."
            )

    def trainable(self) -> list[Tensor]:
        return [parameter for parameter in self.parameters if parameter.requires_grad]

    def record(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        """The linear layer's forward hook. It compiles without a graph break."""
        if layer.training and torch.is_grad_enabled() and inputs:
            self.calls.append((inputs[0].detach(), output))

    def take_features(self, logits: Tensor) -> Tensor | None:
        """The linear layer's input [N, D] in the last forward pass, if its output is `logits` and nothing else."""
        calls, self.calls = self.calls, []
        if len(calls) != 1:
            return None
        features, output = calls[0]
        intact = output.grad_fn is not None and output._version == 0 and output.shape[:2].numel() == logits.numel()
        if intact and features.numel() == len(logits) * self.layer.weight.shape[1]:
            return features.flatten(1) if _graph.origin(output) == _graph.origin(logits) else None
        return None

    def closed_form(self, features: Tensor, slope: Tensor) -> dict[Tensor, Tensor]:
        slope = slope.reshape(len(features), -1)
        gradients = {self.layer.weight: (slope.T @ features.to(slope.dtype)).view(self.layer.weight.shape)}
        if self.layer.bias is not None:
            gradients[self.layer.bias] = slope.sum(0)
        return {parameter: gradient for parameter, gradient in gradients.items() if parameter.requires_grad}

    def back_propagate(self, edge: _graph.GradientEdge, slope: Tensor, main_slope: Tensor) -> dict[Tensor, Tensor]:
        # In float16 the pass needs a loss scale too. Borrow it from the main gradient, as a power of two.
        ratio = wide(main_slope).abs().max().clamp_min(1) / slope.abs().max()
        scale = ratio.log2().floor().nan_to_num(0, 0, 0).exp2()
        parameters = self.trainable()
        gradients = _graph.gradients_from(edge, slope * scale, parameters)
        return {p: wide(g) / scale.to(g.device) for p, g in zip(parameters, gradients, strict=True) if g is not None}


def _is_linear(module: Any) -> bool:
    if type(module) is nn.Conv2d:
        plain = module.kernel_size == (1, 1) and module.padding == (0, 0) and module.groups == 1
    else:
        plain = type(module) is nn.Linear
    return plain and isinstance(module.weight, nn.Parameter)
