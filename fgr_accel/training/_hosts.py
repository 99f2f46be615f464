"""Attaches a rectifier to a model or a timm task. `Host` stands for either, and has a subclass for a Trainer.

The hooks are not inherited by copies of the model, and come off cleanly.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import IGNORE
from fgr_accel._core.models import logits_of, unwrap
from fgr_accel._core.tasks import is_multilabel
from fgr_accel.losses._inputs import label_targets
from fgr_accel.training._watchdog import Watchdog

# Each model that has a rectifier, and its host. The model's hooks keep the host alive.
_hosts: weakref.WeakKeyDictionary[nn.Module, weakref.ref["Host"]] = weakref.WeakKeyDictionary()


class Hook:
    """A module hook that does nothing in a copy of the module, such as an EMA model or a pickle."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return None if self.function is None else self.function(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()


def _uncompiled_hook(function: Callable[..., Any]) -> Hook:
    """The compiler must skip the hook's own frame too, or torch 2.11 compiles that again as its arguments change."""

    class UncompiledHook(Hook):  # made here, because `disable` imports the compiler
        __call__ = torch.compiler.disable(Hook.__call__)

    return UncompiledHook(function)


def _binary_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """The mean over the labels that are known."""
    logits, target, weight = label_targets(logits, target, IGNORE)
    total = nn.functional.binary_cross_entropy_with_logits(logits, target, weight, reduction="sum")
    return total / weight.sum().clamp_min(1)


class Hooks(NamedTuple):
    """What a `Host` calls in the rectifier."""

    before_forward: Callable[..., Any]  # like a forward pre-hook with keywords
    after_forward: Callable[[Any], bool]  # takes the model's output, and says whether this was a training pass
    after_loss: Callable[..., Tensor]  # if the framework computes the loss; returns the loss to use in its place
    set_position: Callable[[int, int, int], None]  # the step, the epoch and the batches per step, from a Trainer
    stats: Callable[..., dict[str, float]]
    remove: Callable[[], None]
    watchdog: Watchdog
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
        self.multilabel = is_multilabel(module) or is_multilabel(self.model)
        found = (_hosts[part]() for part in self.model.modules() if part in _hosts)
        self._earlier = [host for host in found if host is not None]
        if not all(map(self._may_replace, self._earlier)):
            raise ValueError("A GradientRectifier is already attached to this model. Call its remove() first.")
        self.changes = ExitStack()
        self.attached = False

    def _may_replace(self, earlier: "Host") -> bool:
        return False

    def attach(self, hooks: Hooks) -> None:
        while self._earlier:
            self._earlier.pop().hooks.remove()
        _hosts[self.model] = weakref.ref(self)
        self.changes.callback(_hosts.pop, self.model)
        self.hooks: Hooks = hooks
        self.attached = True
        self._connect()

    def detach(self) -> None:
        self.changes.close()
        self.attached = False

    def wrapper(self, called: Any) -> nn.Module:
        """What the loop calls to run the model, which may be DDP's wrapper. `called` is what a hook was given."""
        return called.get_trainable_module() if self.is_task else called

    def _connect(self) -> None:
        before, after = (_uncompiled_hook(hook) for hook in (self.hooks.before_forward, self._after))
        self.changes.enter_context(self.module.register_forward_pre_hook(before, with_kwargs=True))
        self.changes.enter_context(self.module.register_forward_hook(after, with_kwargs=True))

    def _after(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if not self.is_task:
            self.hooks.after_forward(output)
        elif self.hooks.after_forward(output["output"]):
            target = args[1] if len(args) > 1 else kwargs["target"]
            output["loss"] = self.hooks.after_loss(logits_of(output["output"]), target, None, output["loss"], 1)

    def own_criterion(self) -> Any:
        if self.is_task:
            return self.module.criterion
        return _binary_cross_entropy if self.multilabel else nn.CrossEntropyLoss()

    def replace_criterion(self, criterion: Any) -> None:
        self.changes.callback(self._set_criterion, self.module.criterion)
        self._set_criterion(criterion.to(self.module.device) if isinstance(criterion, nn.Module) else criterion)

    def _set_criterion(self, criterion: Any) -> None:
        del self.module.criterion  # or else a plain function could not take a module's place
        self.module.criterion = criterion
