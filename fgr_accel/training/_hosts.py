"""Hooks on someone else's model or timm task that copies do not inherit and that come off cleanly."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from fgr_accel._core.models import unwrap

_attached: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Hook:
    """A module hook that does nothing in a copy of the module, such as an EMA model or a pickle."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return None if self.function is None else self.function(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()


class Hooks(NamedTuple):
    """What a host calls in the rectifier."""

    before: Callable[..., Any]  # like a forward pre-hook with keywords
    after: Callable[..., Any]  # like a forward hook with keywords
    tell: Callable[[int, int, int], None]  # the step, the epoch and the batches a step, where the host counts them
    stats: Callable[..., dict[str, float]]
    wants_domains: bool


class Host:
    """The module whose calls are training steps, the model inside it, and all that was done to them."""

    def __init__(self, module: Any) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"GradientRectifier attaches to a Trainer, a model or a timm task, got {type(module).__name__}."
            )
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError("A TorchScript model takes no hooks. Use the plain model, or torch.compile.")
        self.module = cast(Any, module)
        self.is_task = hasattr(module, "get_trainable_module")
        self.has_loss = self.is_task  # so that the rectifier need not be called
        self.model = unwrap(self.module.get_trainable_module() if self.is_task else module)
        problem = getattr(getattr(self.model, "config", None), "problem_type", None)
        if getattr(module, "multi_label", False) or problem == "multi_label_classification":
            raise ValueError("A multi-label task has no top-label confidence to calibrate. FGR needs one label a row.")
        if any(part in _attached for part in self.model.modules()):
            raise ValueError("A GradientRectifier is already attached to this model. Call its remove() first.")
        self.changes = ExitStack()

    def attach(self, hooks: Hooks) -> None:
        _attached.add(self.model)
        self.changes.callback(_attached.discard, self.model)
        before, after = (Hook(torch.compiler.disable(function)) for function in hooks[:2])
        self._connect(hooks._replace(before=before, after=after))

    def _connect(self, hooks: Hooks) -> None:
        self.changes.enter_context(self.module.register_forward_pre_hook(hooks.before, with_kwargs=True))
        self.changes.enter_context(self.module.register_forward_hook(hooks.after, with_kwargs=True))

    def own_criterion(self) -> Any:
        return self.module.criterion if self.is_task else nn.CrossEntropyLoss()

    def replace_criterion(self, criterion: Any) -> None:
        self.changes.callback(self._set_criterion, self.module.criterion)
        self._set_criterion(criterion.to(self.module.device) if isinstance(criterion, nn.Module) else criterion)

    def _set_criterion(self, criterion: Any) -> None:
        del self.module.criterion  # or else a plain function could not take a module's place
        self.module.criterion = criterion
