"""The rectified parameters, and the cheapest right way from a gradient on the logits to a gradient on them."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fgr_accel._core.models import find_head
from fgr_accel.training import _graph
from fgr_accel.training._distributed import refuse_unsupported, sharded_parameters
from fgr_accel.training._projection import stack_gradients, wide

ScopeLike = Literal["head", "all"] | nn.Module | Iterable[Tensor | nn.Module]
_NEEDS_CLOSED_FORM = (
    "Under FSDP2 the scope must be one linear layer whose output is the logits, for any other needs a second backward "
    'pass. Use scope="head" with such a head and its output as it is, or use DDP.'
)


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
        self._places: list[tuple[nn.Module, str]] = []
        self.check()
        names: dict[Tensor, Any] = {
            p: (module, name) for module in model.modules() for name, p in module.named_parameters(recurse=False)
        }
        self._places = [names[parameter] for parameter in self.parameters]

        # The closed form needs all that trains to be one plain linear layer that shares no weights. PEFT keeps a
        # frozen copy of the head beside it.
        trainable = set(self.trainable())
        layers = (
            m for m in model.modules() if _is_linear(m) and trainable <= set(m.parameters()) <= set(self.parameters)
        )
        self.layer: Any = next(layers, None)
        uses = [p for _, p in model.named_parameters(remove_duplicate=False) if p in trainable]
        if len(uses) != len(trainable):
            self.layer = None
        self.calls: list[tuple[Tensor, Tensor]] = []
        self.sharded = False
        self.follow_sharding()

    def check(self) -> None:
        refuse_unsupported(self.model)
        own = set(self.model.parameters())
        known = self._places and sharded_parameters(self.model)
        if not known and not all(isinstance(p, Tensor) and p in own for p in self.parameters):
            raise ValueError(
                "The scope holds something that is not a parameter of the model. Pass the model's own parameters or "
                "modules, and attach the rectifier after replacing the head."
            )
        if not self.trainable():
            raise ValueError(
                "The head (or the given scope) is frozen or empty, so there is no gradient to rectify. "
                "Unfreeze it, or pass the parameters that train as scope=."
            )

    def follow_sharding(self) -> None:
        """FSDP2 replaces the parameters, at the latest in the first forward pass. The list is changed in place."""
        managed = sharded_parameters(self.model)
        if managed and self.layer is None:
            raise ValueError(_NEEDS_CLOSED_FORM)
        if managed:
            self.parameters[:] = [
                managed.get(place, own) for place, own in zip(self._places, self.parameters, strict=True)
            ]
            self.sharded = True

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
        if len(calls) != 1 or any(
            p.requires_grad and m is not self.layer for (m, _), p in zip(self._places, self.parameters, strict=True)
        ):
            return None
        features, output = calls[0]
        intact = output.grad_fn is not None and output._version == 0 and output.shape[:2].numel() == logits.numel()
        if intact and features.numel() == len(logits) * self.layer.weight.shape[1]:
            return features.flatten(1) if _graph.origin(output) == _graph.origin(logits) else None
        return None

    def closed_form(self, features: Tensor, slopes: Tensor) -> dict[Tensor, Tensor]:
        """Whole gradients [M, ...] from slopes [M, ...], under FSDP too."""
        slopes = slopes.reshape(len(slopes), len(features), -1)
        return {
            parameter: slopes.sum(1)
            if name == "bias"
            else (slopes.mT @ features.to(slopes.dtype)).view(-1, *parameter.shape)
            for (_, name), parameter in zip(self._places, self.parameters, strict=True)
            if parameter.requires_grad
        }

    def back_propagate(self, edge: _graph.GradientEdge, slopes: Tensor, main_slope: Tensor) -> dict[Tensor, Tensor]:
        """One backward pass for each of the `slopes`."""
        if self.sharded:
            raise ValueError(_NEEDS_CLOSED_FORM)
        # In float16 the pass needs a loss scale too. Borrow it from the main gradient, as a power of two.
        ratio = wide(main_slope).abs().max().clamp_min(1) / slopes.abs().max()
        scale = ratio.log2().floor().nan_to_num(0, 0, 0).exp2()
        parameters = self.trainable()
        each = [_graph.gradients_from(edge, slope * scale, parameters) for slope in slopes]
        stacks = {p: stack_gradients(p, own, scale.to(p.device)) for p, *own in zip(parameters, *each, strict=True)}
        return {parameter: stack for parameter, stack in stacks.items() if stack is not None}


def _is_linear(module: Any) -> bool:
    kind = type(module).__bases__[-1] if hasattr(module, "_get_fsdp_state") else type(module)
    if kind is nn.Conv2d:
        plain = module.kernel_size == (1, 1) and module.padding == (0, 0) and module.groups == 1
    else:
        plain = kind is nn.Linear
    return plain and isinstance(module.weight, nn.Parameter)
