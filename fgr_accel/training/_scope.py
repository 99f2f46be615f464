"""The rectified parameters, and the cheapest right way from a gradient on the logits to a gradient on them."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fgr_accel._core import torch_private
from fgr_accel._core.devices import at_least_float32
from fgr_accel._core.models import find_head
from fgr_accel.training import _graph
from fgr_accel.training._distributed import refuse_unsupported
from fgr_accel.training._rules import stack_gradients

ScopeLike = Literal["head", "all"] | nn.Module | Iterable[Tensor | nn.Module]
_NEEDS_CLOSED_FORM = (
    "Under FSDP2 the scope must be one linear layer whose output is the logits, for any other needs a second backward "
    'pass. Use scope="head" with such a head and its output as it is, or use DDP.'
)


class _Call(NamedTuple):
    """One call of the linear layer."""

    features: Tensor
    output: Tensor
    compiled_copy: Tensor | None  # in a compiled graph, the output before anything could change it in place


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
        self._calls: list[_Call] = []
        self._compiled_output_is_logits: bool | None = None
        self._seen_logits = False
        self.sharded = False
        self.follow_sharding()

    def check(self) -> None:
        refuse_unsupported(self.model)
        own = set(self.model.parameters())
        known = self._places and torch_private.fsdp2_parameters(self.model)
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
        managed = torch_private.fsdp2_parameters(self.model)
        if managed and self.layer is None:
            raise ValueError(_NEEDS_CLOSED_FORM)
        if managed:
            self.parameters[:] = [
                managed.get(place, old) for place, old in zip(self._places, self.parameters, strict=True)
            ]
            self.sharded = True

    def check_logits(self, logits: Tensor) -> None:
        """Call after each forward pass in training."""
        if not self._seen_logits:
            self.follow_sharding()
            self._seen_logits = True
        if logits.grad_fn is None:
            raise ValueError("The logits carry no gradient, so there is nothing to rectify. Is the model frozen?")
        head = self.guessed_head  # a layer called `fc` need not be the last one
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
            copy = output.detach().clone() if torch.compiler.is_compiling() else None
            self._calls.append(_Call(inputs[0].detach(), output, copy))

    def forget_calls(self) -> None:
        self._calls.clear()

    def take_features(self, logits: Tensor) -> Tensor | None:
        """The linear layer's input [N, D] in the last forward pass, if its output is `logits` and nothing else."""
        calls, self._calls = self._calls, []
        if len(calls) != 1 or any(
            p.requires_grad and m is not self.layer for (m, _), p in zip(self._places, self.parameters, strict=True)
        ):
            return None
        features, output, compiled_copy = calls[0]
        if output.grad_fn is None or output.shape[:2].numel() != logits.numel():
            return None
        if features.numel() != len(logits) * self.layer.weight.shape[1]:
            return None
        if compiled_copy is None:
            same = _graph.origin(output) == _graph.origin(logits) and not torch_private.write_count(output)
        else:
            same = self._are_the_same_when_compiled(output, compiled_copy, logits)
        return features.flatten(1) if same else None

    def _are_the_same_when_compiled(self, output: Tensor, copy: Tensor, logits: Tensor) -> bool:
        """Whether `logits` is the layer's `output`, apart from casts and reshapes.

        A compiled graph hides the cast of mixed precision, and its count of writes says nothing about changes in
        place. So the values are compared, once. Logits that are all equal, as a head of zeros gives, prove nothing.
        """
        made, used = _graph.origin(output), _graph.origin(logits)
        may_be_cast = (
            made.node is used.node and torch_private.is_compiled_node(made.node) and copy.dtype != logits.dtype
        )
        if made != used and not may_be_cast:
            return False
        if self._compiled_output_is_logits is None:
            if logits.min() == logits.max():
                return made == used
            cast = copy.reshape(logits.shape).to(logits.dtype)
            self._compiled_output_is_logits = torch.allclose(cast, logits, torch.finfo(copy.dtype).eps, 0)
        return self._compiled_output_is_logits

    def closed_form(self, features: Tensor, on_logits: Tensor) -> dict[Tensor, Tensor]:
        """The linear layer's gradients [M, ...], from M gradients on its output. They are whole under FSDP2 too."""
        on_logits = on_logits.reshape(len(on_logits), len(features), -1)
        gradients = {}
        for (_, name), parameter in zip(self._places, self.parameters, strict=True):
            if parameter.requires_grad and name == "bias":
                gradients[parameter] = on_logits.sum(1)
            elif parameter.requires_grad:
                gradients[parameter] = (on_logits.mT @ features.to(on_logits.dtype)).view(-1, *parameter.shape)
        return gradients

    def back_propagate(self, edge: _graph.GradientEdge, on_logits: Tensor, main: Tensor | None) -> dict[Tensor, Tensor]:
        """One backward pass from `edge` for each of the M gradients `on_logits`.

        In float16 those passes need a loss scale too. They take it, as a power of two, from the size of `main`, the
        main loss's gradient on the logits.
        """
        if self.sharded:
            raise ValueError(_NEEDS_CLOSED_FORM)
        size = 1 if main is None else at_least_float32(main).abs().max().clamp_min(1)
        scale = (size / on_logits.abs().max()).log2().floor().nan_to_num(0, 0, 0).exp2()
        parameters = self.trainable()
        passes = [_graph.gradients_from(edge, gradient * scale, parameters) for gradient in on_logits]
        stacks = {p: stack_gradients(p, gradients) for p, *gradients in zip(parameters, *passes, strict=True)}
        reached = {parameter: stack for parameter, stack in stacks.items() if stack is not None}
        return dict(zip(reached, torch_private.divide_each(list(reached.values()), scale), strict=True))


def _is_linear(module: Any) -> bool:
    kind = type(module).__bases__[-1] if torch_private.is_fsdp2_module(module) else type(module)
    if kind is nn.Conv2d:
        plain = module.kernel_size == (1, 1) and module.padding == (0, 0) and module.groups == 1
    else:
        plain = kind is nn.Linear
    return plain and isinstance(module.weight, nn.Parameter)
