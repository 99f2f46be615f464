"""FGR for a training loop that is not ours."""

import logging
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fgr_accel._core.models import images_of, logits_of
from fgr_accel.losses import SoftECE, check_target
from fgr_accel.training import _graph
from fgr_accel.training._constraint import Constraints, Loss
from fgr_accel.training._distributed import defers_reduction, process_index
from fgr_accel.training._hosts import Hook, Hooks, Host
from fgr_accel.training._rules import Rule, check_rule
from fgr_accel.training._scope import Scope, ScopeLike
from fgr_accel.training._steps import Snapshot, Steps
from fgr_accel.training._views import as_view

_NEVER_FIRED = (
    "GradientRectifier is attached but has never fired, so no gradient was rectified. If the model trained: keep it "
    "in training mode, and call backward() on the rectifier's own loss (criterion = GradientRectifier(...)). With a "
    "timm task or a Trainer, attach to that and not to its model."
)


@dataclass
class _Batch:
    """What one forward pass leaves for its loss. It is stored in the autograd graph and lives as long as that."""

    clean: Tensor | None  # a mask on the CPU; None before the rectifier starts
    deferred: bool  # under DDP's no_sync


class GradientRectifier:
    """Add FGR (arXiv 2508.19830) to a training loop.

    In training mode, a share `rho` of each batch is low-pass filtered. When the backward pass ends, the gradient
    is projected so that it does not oppose the gradient of Soft-ECE on the other rows. That happens after
    accumulation and DDP's reduction and before clipping, and it is indifferent to the loss scale::

        GradientRectifier(task, lowpass)                                    # timm's train.py
        GradientRectifier(trainer, lowpass)                                 # transformers
        criterion = GradientRectifier(model, lowpass, criterion=criterion)  # any other loop

    Args:
        model: the model, a timm task or a transformers `Trainer`. Attach before the first forward pass.
        lowpass: the filter, with the mean and std of the batches. Without one, gradients are only projected.
        criterion: the main loss. The default is the task's or the Trainer's own, or else cross-entropy.
        rho: the probability that a row is filtered.
        scope: the parameters whose gradient is projected: "head", "all", or a list of parameters or modules.
        constraint: the loss (logits, target) -> scalar that a step must not raise. The default is `SoftECE()`.
            With a list of them, the gradient becomes the nearest that opposes none.
        num_domains: hold the constraints in each domain apart. Call the rectifier with `domains=`, a tensor of
            numbers from 0; a Trainer's batches need the key `domain`.
        refresh: compute the constraints' gradients every so many steps, and use the last in between. That saves most
            of the second backward pass of `scope="all"`.
        rule: `WeightedSum()`, `PCGrad()` or `CAGrad()`, to combine the two gradients in place of the projection.
        start_step: the optimizer step, counted from 0, from which to filter and project.
        start_epoch: the epoch from which to do so. It needs a call of `set_epoch` before each epoch.
        seed: seeds the choice of rows and qualities. No global generator is read.
    """

    def __init__(
        self,
        model: Any,
        lowpass: Callable[[Tensor], Tensor] | None = None,
        *,
        criterion: Loss | None = None,
        rho: float | None = None,
        scope: ScopeLike = "head",
        constraint: Loss | Sequence[Loss] | None = None,
        num_domains: int | None = None,
        refresh: int = 1,
        rule: Rule | None = None,
        start_step: int = 0,
        start_epoch: int = 0,
        seed: int = 0,
    ) -> None:
        view = as_view(lowpass)
        if rho is None:
            rho = 0.0 if view is None else view._default_rho
        if not 0 <= rho <= 1:
            raise ValueError(f"rho is the share of rows to filter and must lie in [0, 1], got {rho!r}.")
        if isinstance(criterion, type):
            raise TypeError("A loss must be an instance or a function, not a class. Add parentheses: SoftECE().")
        if min(start_step, start_epoch, seed) < 0:
            raise ValueError("start_step, start_epoch and seed must not be negative.")
        if not isinstance(refresh, int) or refresh < 1 or (refresh > 1 and rule is not None):
            raise ValueError(f"refresh is a whole number of steps from 1, and 1 with a rule; got {refresh!r}.")
        self._constraints = Constraints(constraint, num_domains)
        check_rule(rule, self._constraints.count)
        self._host = host = _host_of(model)
        if host.is_task and num_domains is not None:
            raise ValueError("A timm task's batches have no domains. Leave out num_domains, or attach to the model.")
        self._scope = Scope(host.model, scope)
        self._steps = Steps(self._scope, rule, self._constraints.count, reuse=refresh > 1)
        self._view, self._rho = view, rho
        self._refresh, self._epoch_start = refresh, 0
        self._ignore_index = getattr(criterion, "ignore_index", -100)
        self._start_step, self._start_epoch = start_step, start_epoch
        self._seed, self._draws = seed, 0
        self._epoch: int | None = None
        self._batch: _Batch | None = None
        self._key = object()
        self._checked: set[str] = set()  # checks that wait for the device, and warnings, happen once
        self._unfired: Snapshot | None = None
        self._attached = True
        self._reset_stats()

        if host.has_loss and criterion is not None:
            host.replace_criterion(criterion)
        self._criterion = host.own_criterion() if criterion is None else criterion
        host.attach(Hooks(self._before_forward, self._after_forward, self._tell, self.stats, num_domains is not None))
        if self._scope.layer is None:
            host.changes.callback(_graph.allow_second_backward())
        else:
            host.changes.enter_context(self._scope.layer.register_forward_hook(Hook(self._scope.record), prepend=True))
        self._watch, self._watch_loss = map(torch.compiler.disable, (self._watch_logits, _note_loss_scale))
        logger = logging.getLogger("fgr_accel")
        self._last_word = weakref.finalize(self, logger.warning, "%s: %s", type(host.model).__name__, _NEVER_FIRED)

    def __call__(self, logits: Any, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """The main loss. Its backward pass leaves rectified gradients. In eval mode it is the plain loss."""
        scales, domains = None, kwargs.pop("domains", None) if self._constraints.domains else None
        if self._attached and not self._host.has_loss and torch.is_grad_enabled():
            scales = self._watch(logits_of(logits), target, domains)
        loss = self._criterion(logits, target, *args, **kwargs)
        if scales is not None:
            self._watch_loss(loss, scales)
        return loss

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch, counted from 0, is about to run."""
        self._steps.poll()
        if self._epoch != int(epoch):  # an epoch starts with fresh constraints, as a resumed run must
            self._epoch, self._epoch_start = int(epoch), self._steps.finished

    def stats(self, *, reset: bool = False) -> dict[str, float]:
        """Figures for a tracker, over the rectified steps since the last reset. This waits for the device.

        `steps` counts optimizer steps, `conflict_rate` is the share that were projected, and `cosine` is the mean
        cosine of the two gradients before that (the lowest, of several constraints). `soft_ece` (`constraint` for a
        loss of your own) is the mean over batches. `filtered_rows` counts this process's rows. Where nothing was
        measured, a figure is 0.
        """
        if self._last_word.alive and self._started():
            warnings.warn(_NEVER_FIRED, stacklevel=2)
        steps, conflicts, cosines = torch.as_tensor(self._steps.totals + self._steps.latest).expand(3).tolist()
        name = "soft_ece" if all(isinstance(loss, SoftECE) for loss in self._constraints.losses) else "constraint"
        figures = {
            "steps": int(steps),
            "conflict_rate": conflicts / max(steps, 1),
            "cosine": cosines / max(steps, 1),
            name: float(self._constraint_sum) / max(self._constraint_count, 1),
            "filtered_rows": self._filtered_rows,
        }
        if reset:
            self._reset_stats()
        return figures

    def state_dict(self) -> dict[str, Any]:
        """The counters that a resumed run needs, as plain numbers that are the same on every process."""
        self._steps.poll()
        counters = {"step": self._steps.finished, "epoch": self._epoch, "seed": self._seed, "draws": self._draws}
        return {"format_version": 1, **counters, "epoch_start": self._epoch_start}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format_version") != 1:
            raise ValueError("This is not a GradientRectifier's state, or a newer fgr-accel wrote it. Upgrade.")
        self._steps.poll()
        self._steps.finished, self._epoch = state["step"], state["epoch"]
        self._seed, self._draws = state["seed"], state["draws"]
        self._epoch_start, self._steps.kept = state.get("epoch_start", 0), {}

    def remove(self) -> None:
        """Take the hooks off and undo every other change. From then on a call gives the plain loss."""
        if self._last_word.detach() and self._unfired is not None:
            warnings.warn(_NEVER_FIRED, stacklevel=2)
        self._host.changes.close()
        self._attached, self._steps.kept = False, {}

    def _tell(self, step: int, epoch: int, batches_a_step: int) -> None:
        self._steps.poll()
        self._steps.finished, self._epoch, self._draws = step, epoch, step * batches_a_step

    def _stale_will_do(self) -> bool:
        self._steps.poll()
        return bool(self._steps.kept) and (self._steps.finished - self._epoch_start) % self._refresh > 0

    def _reset_stats(self) -> None:
        self._steps.totals = self._steps.latest = 0.0
        self._constraint_sum: Tensor | float = 0.0
        self._constraint_count = self._filtered_rows = 0

    def _started(self) -> bool:
        return self._steps.finished >= self._start_step and (self._epoch or 0) >= self._start_epoch

    def _warn_if_bypassed(self) -> None:
        if not self._last_word.alive:
            return
        if self._unfired is None:
            self._unfired = Snapshot(self._scope.parameters)
        elif self._unfired.trained() and "bypassed" not in self._checked:
            self._checked.add("bypassed")
            warnings.warn(_NEVER_FIRED, stacklevel=2)

    def _before_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._batch = None
        self._scope.calls.clear()
        if not (self._host.model.training and torch.is_grad_enabled()):
            return None
        if _graph.current_backward() != -1:
            raise ValueError("Checkpointing the whole model would filter its batch twice. Checkpoint its blocks.")
        if getattr(module, "_is_replica", False):
            raise ValueError("GradientRectifier does not support running inside DataParallel. Use DDP.")
        self._warn_if_bypassed()
        self._steps.poll()
        name, images = images_of(args, kwargs)
        if "batch" not in self._checked:
            self._check_first_batch(images)
            self._checked.add("batch")
        clean = torch.ones(len(images), dtype=torch.bool, device="cpu") if self._started() else None
        self._batch = _Batch(clean, defers_reduction(module.get_trainable_module() if self._host.is_task else module))
        if self._batch.clean is None or self._view is None:
            return None

        images, rows = self._view._change_share(images, self._draw(len(images), self._view._numbers_per_row), self._rho)
        self._batch.clean[rows] = False
        self._filtered_rows += len(rows)
        return ((images, *args[1:]), kwargs) if name is None else (args, {**kwargs, name: images})

    def _check_first_batch(self, images: Tensor) -> None:
        self._scope.check()
        if self._view is not None:
            self._view._check_first_batch(images)
        if self._start_epoch and self._epoch is None:
            warnings.warn("start_epoch is set: call set_epoch(n) before each epoch or FGR never starts.", stacklevel=2)

    def _draw(self, count: int, width: int) -> Tensor:
        """This process's part of one stream for the global batch, so that the rows do not depend on the split."""
        stream = np.random.PCG64([self._seed, self._draws])
        stream.advance(width * count * process_index())
        self._draws += 1
        return torch.from_numpy(np.random.Generator(stream).random((count, width)))

    def _after_forward(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        batch, self._batch = self._batch, None
        if batch is None:
            return
        logits = logits_of(output["output"] if self._host.has_loss else output)
        if "sharding" not in self._checked:
            self._scope.follow_sharding()
            self._checked.add("sharding")
        if logits.grad_fn is None:
            raise ValueError("The logits carry no gradient, so there is nothing to rectify. Is the model frozen?")
        self._scope.check_logits(logits)
        for part in output if isinstance(output, tuple | list) else [logits]:
            if isinstance(part, Tensor) and part.grad_fn is not None:
                _graph.notes(_graph.origin(part))[self._key] = batch
        edge = _graph.origin(logits)
        _graph.notes(edge)[self._key, edge.output_nr] = self._scope.take_features(logits)
        if self._host.has_loss:
            scales = self._watch_logits(logits, args[1] if len(args) > 1 else kwargs["target"], kwargs.get("domains"))
            if scales is not None:
                self._watch_loss(output["loss"], scales, output.get("share", 1))

    def _watch_logits(self, logits: Tensor, target: Tensor, domains: Tensor | None) -> list[Tensor] | None:
        """Arrange for the backward pass through `logits` to be rectified.

        A rule depends on the two gradients' scales. For one, this returns a list to fill by `_note_loss_scale`.
        """
        if logits.grad_fn is None:
            return None
        batches = _graph.find_tags(logits, self._key)
        if not batches and not self._host.model.training:
            self._warn_if_bypassed()
            return None
        if not batches:
            raise ValueError(
                "These logits do not come from a training-mode call of the model that the rectifier is attached to. "
                "Call model(images) itself, not forward() or forward_head(), and attach before its first call."
            )
        if len(batches) > 1:
            raise ValueError(
                "These logits combine two forward passes, so the filtered rows cannot be told. Call the criterion "
                "once for each forward pass and add the losses, or concatenate the images."
            )
        clean, deferred = batches[0].clean, batches[0].deferred
        if clean is not None and len(clean) != len(logits):
            raise ValueError(
                f"The model saw {len(clean)} rows but the loss got {len(logits)}, so the filtered rows cannot be "
                "told. Pass all rows, and label those to leave out as -100."
            )
        if self._ignore_index != -100 and not target.is_floating_point():
            target = target.long().masked_fill(target == self._ignore_index, -100)
        domains = self._constraints.check_domains(domains, len(logits), "target" not in self._checked)
        if "target" not in self._checked:
            check_target(logits, target, -100)
            self._checked.add("target")

        edge = _graph.origin(logits)
        features = _graph.notes(edge).get((self._key, edge.output_nr))  # absent if the caller reworked the output
        # The hook must not hold the graph that holds the hook: such a cycle is never collected.
        values, index = logits.detach(), logits.output_nr
        busy = False
        scales: list[Tensor] = []

        def on_backward(main_slope: Tensor) -> None:
            nonlocal busy
            if busy:  # our own second pass
                return
            busy = True
            try:
                self._last_word.detach()
                self._steps.join_backward(None if clean is None else constraint_gradient(clean, main_slope), deferred)
            finally:
                busy = False

        def constraint_gradient(clean: Tensor, main_slope: Tensor) -> dict[Tensor, Tensor]:
            if self._stale_will_do():
                return {}
            with torch.no_grad(), torch.autocast(values.device.type, enabled=False):
                losses, slopes = self._constraints.values_and_slopes(values, target, clean, domains)
                self._constraint_sum = self._constraint_sum + losses.mean()
                self._constraint_count += 1
                if scales:
                    slopes = slopes * scales.pop()
                if features is not None:
                    return self._scope.closed_form(features, slopes)
                return self._scope.back_propagate(_graph.current_origin(index), slopes, main_slope)

        logits.register_hook(on_backward)
        return None if self._steps.rule is None else scales


def _note_loss_scale(loss: Tensor, scales: list[Tensor], share: float = 1) -> None:
    """The host multiplies the loss by a loss scale and divides it for accumulation. Its gradient is that factor."""
    loss.register_hook(lambda gradient: scales.append(share * gradient.detach().sum()))


def _host_of(target: Any) -> Host:
    if hasattr(target, "compute_loss") and hasattr(target, "callback_handler"):
        from fgr_accel.training._trainer import TrainerHost

        return TrainerHost(target)
    return Host(target)
