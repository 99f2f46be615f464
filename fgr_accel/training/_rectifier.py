"""FGR for a training loop that is not ours.

One step passes through five stages, each a method of `GradientRectifier`:

1. `_change_rows`, before the forward pass, puts a share of the batch through the augmentation.
2. `_mark_logits`, after it, notes in the autograd graph which samples stayed clean.
3. `_watch_backward`, when the loss is computed, finds that note and hooks the backward pass.
4. `_constraint_gradients`, as the backward pass begins, computes c, the gradient of Soft-ECE on the clean samples.
5. `_project`, when it ends, replaces the main gradient g by g − (g·c / c·c) c if g·c < 0.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fgr_accel._core import torch_private
from fgr_accel._core.models import images_of, logits_of
from fgr_accel.training import _graph
from fgr_accel.training._augmentation import as_augmentation
from fgr_accel.training._constraint import Constraints, Loss, Rows
from fgr_accel.training._distributed import defers_reduction, total_over_shards
from fgr_accel.training._hosts import Hook, Hooks, Host
from fgr_accel.training._rules import Rule, check_rule, combine_
from fgr_accel.training._scope import Scope, ScopeLike
from fgr_accel.training._steps import Schedule, Statistics, Steps
from fgr_accel.training._watchdog import Watchdog


@dataclass
class _Pass:
    """What the backward hook needs. It must not hold the graph that holds the hook: that cycle is never collected."""

    rows: Rows | None  # None before the rectifier starts
    features: Tensor | None  # the input of a linear head whose output is the logits
    deferred: bool  # under DDP's no_sync
    loss_factor: Tensor | None = None  # what the loop multiplied the loss by; only a rule depends on it
    busy: bool = False


class GradientRectifier:
    """Add FGR (arXiv 2508.19830) to a training loop.

    In training mode, a share `rho` of each batch goes through an augmentation. When the backward pass ends, the
    gradient is projected so that it does not oppose the gradient of Soft-ECE on the other samples. That happens after
    accumulation and DDP's reduction and before clipping, and it is indifferent to the loss scale:

        GradientRectifier(task, augmentation)                                    # timm's train.py
        GradientRectifier(trainer, augmentation)                                 # transformers
        criterion = GradientRectifier(model, augmentation, criterion=criterion)  # any other loop

    The head is timm's `get_classifier()`, else the attribute `fc`, `classifier`, `head` or `score`, else the model's
    final linear layer. If it is another, pass the head as `scope`. The constraint's gradients are
    averaged over accumulated batches, and a constraint of your own is averaged over the processes by their clean
    samples.

    Special cases:

    - Nothing is changed in eval mode, under `no_grad`, or in a copy of the model such as an EMA.
    - The step is a plain one if no sample is clean, or if the constraint's gradient is zero or not finite.
    - Soft-ECE takes a mixup target's most probable class as the label, and leaves out samples labelled −100 or the
      criterion's `ignore_index`. Of a tuple of logits it uses the first. One logit is the score of class 1.
    - Two forward passes, each with its call of the criterion, count as accumulation.
    - It raises a ValueError if the model trains without it; "When it stops" in the manual's page on training has the
      cases. To go on without FGR, call `remove()`.
    - All frames of a clip get one change, in a batch [N, T, C, H, W].
    - It refuses a missing or frozen head, labels past the class count, logits that mix two forward passes or drop
      samples, a second rectifier, TorchScript, NaFlex patches, checkpointing of the whole model at once, and a first
      batch that does not fit the augmentation's `mean` and `std`.

    Limits:

    - A step ends when something else writes to the scope's weights or gradients. Between accumulated batches, do not
      clip, and add any other loss to the main one before the backward pass.
    - With `fused=True`, an optimizer step cannot be detected from the weights. If the loop also clears gradients only
      after the forward pass, `start_step` takes effect one step late.
    - With `fullgraph=True`, attach to the compiled model, before its first call.
    - Unless the scope is one linear layer whose output is the logits, each constraint needs a second backward pass.
      Compiled models allow that only with `torch._functorch.config.donated_buffer` off, so it is off while a rectifier
      is attached.
    - The gradient that `refresh` keeps takes the memory of one more copy of the gradients. It is not saved, but
      computed anew after `load_state_dict` and at each `set_epoch`.
    - An augmentation runs after the data pipeline and mixup, and the built-in ones clamp it to the pixel range. A
      function of your own gets a normalised copy of the chosen samples, runs without gradients, and must seed itself.
    - `torch.save(model)` pickles the hooks' class, so call `remove()` first. `state_dict()` is unaffected.

    With a transformers `Trainer`:

    - Its own loss is kept, with any label smoothing or `compute_loss_func`. `criterion` replaces it in training only.
      A subclass's `compute_loss` must honour `return_outputs`.
    - The start and the choice of samples follow its counters, so a resumed run ends with the same weights. With
      `refresh`, make `save_steps` a multiple of it. transformers 5.27 does not reload a ViT's encoder on resuming,
      with or without FGR.
    - With PEFT, put the head in `modules_to_save`; `scope="all"` then covers it and the adapters.
    - With `num_domains`, set `remove_unused_columns=False`. A timm task has no domains.
    - Another Trainer on the same model refuses to train, until a rectifier is attached to it.
      `model_init` is refused, since it builds another model.

    Args:
        model: the model, a timm task or a transformers `Trainer`. Attach before the first forward pass.
        lowpass: the augmentation. It is a `RandomPerturbation` or the paper's `DCTLowPass`, with the mean and std of
            the batches, or any function that takes some samples of a batch and returns a tensor of the same shape.
            Without one, gradients are only projected.
        criterion: the main loss. The default is the task's or the Trainer's own, or else cross-entropy.
        rho: the probability that a sample goes through the augmentation. The default is 0.6 for `RandomPerturbation`,
            0.05 for `DCTLowPass` and 0.5 for a function.
        scope: the parameters whose gradient is projected: "head", "all", or a list of parameters or modules.
        constraint: the loss (logits, target) -> scalar that a step must not raise. The default is `SoftECE()`.
            With a list of them, the gradient becomes the nearest that opposes none.
        num_domains: hold the constraints in each domain apart. Call the rectifier with `domains=`, a tensor of
            numbers from 0; a Trainer's batches need the key `domain`.
        refresh: compute the constraints' gradients every so many steps, and use the last in between. That saves most
            of the second backward pass of `scope="all"`.
        rule: `WeightedSum()`, `PCGrad()` or `CAGrad()`, to combine the two gradients in place of the projection.
        start_step: the optimizer step, counted from 0, from which to apply the augmentation and to project.
        start_epoch: the epoch from which to do so. It needs a call of `set_epoch` before each epoch.
        seed: seeds the choice of samples and the built-in augmentations. No global generator is read.
        task: "multilabel" for a sigmoid on each output. The default losses are then binary cross-entropy, and Soft-ECE
            over the sigmoids. It need not be given for timm's multi-label task, or if the model's config says so.

    Examples:
        >>> from fgr_accel import RandomPerturbation
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 10))
        >>> criterion = GradientRectifier(model, RandomPerturbation())
        >>> criterion(model(torch.rand(64, 3, 8, 8)), torch.randint(10, (64,))).backward()
        >>> criterion.stats()["steps"]
        1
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
        task: Literal["multiclass", "multilabel"] | None = None,
    ) -> None:
        if rho is not None and not 0 <= rho <= 1:
            raise ValueError(
                f"rho is the share of samples that the augmentation changes and must lie in [0, 1], got {rho!r}."
            )
        self._augmentation, self._rho, self._rule = as_augmentation(lowpass), rho, rule
        if task not in (None, "multiclass", "multilabel"):
            raise ValueError(f'task must be "multiclass" or "multilabel", got {task!r}.')
        self._host = host = _host_of(model)
        if task is not None:
            host.multilabel = task == "multilabel"
        self._constraints = Constraints(constraint, num_domains, criterion, host.multilabel)
        self._schedule = Schedule(start_step, start_epoch, refresh, seed)
        check_rule(rule, self._constraints.count, refresh)
        if self._host.is_task and num_domains is not None:
            raise ValueError("A timm task's batches have no domains. Leave out num_domains, or attach to the model.")
        self._scope = Scope(self._host.model, scope)
        self._statistics = Statistics(self._constraints.name)
        self._steps = Steps(self._scope, self._schedule, self._statistics, self._constraints.count)
        self._marks = _graph.Marks()
        self._checked_first_batch = False
        self._attach(criterion)

    def __call__(self, logits: Any, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Compute the main loss. Its backward pass leaves rectified gradients. In eval mode it is the plain loss.

        Args:
            logits: the model's output [N, K], or a tuple or transformers output that holds it.
            target: class indices [N], or probabilities [N, K] as mixup makes them; for several labels, [N, K].
            *args: passed on to the criterion.
            **kwargs: passed on too, except `domains` [N] when the rectifier has `num_domains`.

        Returns:
            What the criterion returns.
        """
        domains = self._constraints.take_domains(kwargs, self._criterion)
        watched = None
        if self._host.attached and not self._host.has_loss and torch.is_grad_enabled():
            watched = self._watch_uncompiled(logits_of(logits), target, domains)
        loss = self._criterion(logits, target, *args, **kwargs)
        if watched is not None and self._rule is not None:
            self._note_factor_uncompiled(loss, watched)
        return loss

    # The five stages of a step, in order.

    def _change_rows(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._marks.pending = None
        self._scope.forget_calls()
        if not (self._host.model.training and torch.is_grad_enabled()):
            return None
        _refuse_repeated_forward(module)
        self._steps.poll()
        name, images = images_of(args, kwargs)
        self._check_first_batch(images)
        mark = self._marks.begin(len(images), self._schedule.started(), defers_reduction(self._host.wrapper(module)))
        if mark.clean is None or self._augmentation is None:
            return None

        uniform = self._schedule.draw(len(images), self._augmentation._numbers_per_image)
        uniform = self._augmentation._for_shape(uniform, images.shape)
        share = self._augmentation._default_rho if self._rho is None else self._rho
        images, changed = self._augmentation._change_share(images, uniform, share)
        mark.clean[changed] = False
        self._statistics.add_changed_rows(len(changed))
        return ((images, *args[1:]), kwargs) if name is None else (args, {**kwargs, name: images})

    def _mark_logits(self, output: Any) -> bool:
        """Returns whether this was a training pass."""
        if self._marks.pending is None:
            return False
        logits = logits_of(output)
        self._scope.check_logits(logits)
        if self._scope.sharded:  # FSDP2 may have replaced the parameters
            self._watchdog.watch(self._scope.trainable()[-1])
        self._marks.put(output, logits, self._scope.take_features(logits))
        return True

    def _watch_backward(
        self, logits: Tensor, target: Tensor, domains: Tensor | None, loss: Tensor | None = None
    ) -> _Pass | None:
        """Hook the backward pass at `logits`, or at `loss` if one is given. Returns None outside training."""
        if logits.grad_fn is None:
            return None
        mark = self._marks.find(logits, self._host.model.training)
        if mark is None:
            return None
        self._schedule.require_epoch()
        rows = self._constraints.rows(logits, target, mark.clean, domains)
        watched = _Pass(rows, self._marks.features(logits), mark.deferred)
        if loss is None:
            find_logits = functools.partial(_graph.current_origin, logits.output_nr)
            logits.register_hook(lambda gradient: self._on_backward(watched, find_logits, gradient))
        else:
            edge, count = _graph.origin(logits), len(logits)
            loss.register_hook(lambda gradient: self._on_backward(watched, lambda: edge, gradient, count))
        return watched

    def _constraint_gradients(
        self, watched: _Pass, edge: _graph.GradientEdge, gradient: Tensor | None, divisor: int
    ) -> dict[Tensor, Tensor] | None:
        """Each parameter's [M, ...]. None before the start, and empty where the last ones serve again."""
        if watched.rows is None:
            return None
        if self._steps.can_reuse_constraints():
            return {}
        with torch.no_grad(), torch.autocast(watched.rows.logits.device.type, enabled=False):
            values, on_logits = self._constraints.values_and_gradients(watched.rows)
            self._statistics.add_constraint(values)
            if watched.loss_factor is not None:
                on_logits = on_logits * watched.loss_factor
            if watched.features is not None:
                return self._scope.closed_form(watched.features, on_logits)
            return self._scope.back_propagate(edge, on_logits, None if gradient is None else gradient / divisor)

    def _project(self) -> None:
        parameters, constraints = self._steps.gather_constraints()
        main = [torch_private.local_shard(parameter.grad) for parameter in parameters]  # type: ignore[arg-type]
        self._steps.record(parameters, combine_(self._rule, main, constraints, total_over_shards(parameters)))

    # What connects the stages to the training loop.

    def _attach(self, criterion: Loss | None) -> None:
        host = self._host
        if host.has_loss and criterion is not None:
            host.replace_criterion(criterion)
        self._criterion = host.own_criterion() if criterion is None else criterion
        self._watchdog = Watchdog(self, self._schedule)
        host.attach(
            Hooks(
                before_forward=self._change_rows,
                after_forward=self._mark_logits,
                after_loss=self._after_own_loss,
                set_position=self._steps.set_position,
                stats=self.stats,
                remove=self.remove,
                watchdog=self._watchdog,
                wants_domains=self._constraints.domains is not None,
            )
        )
        # Whether the closed form applies shows only after the first forward pass, when the graph is compiled.
        host.changes.enter_context(torch_private.donated_buffers_off())
        if self._scope.layer is not None:
            host.changes.enter_context(self._scope.layer.register_forward_hook(Hook(self._scope.record), prepend=True))
        self._watch_uncompiled = torch.compiler.disable(self._watch_backward)
        self._note_factor_uncompiled = torch.compiler.disable(_note_loss_factor)
        self._watchdog.watch(self._scope.trainable()[-1])
        host.changes.callback(self._watchdog.stop)
        host.changes.enter_context(host.model.register_load_state_dict_post_hook(Hook(self._watchdog.weights_loaded)))

    def _after_own_loss(self, logits: Tensor, target: Tensor, domains: Any, loss: Tensor, share: float) -> Tensor:
        """For a timm task or a Trainer, whose loss need not be computed from the very tensor `logits`."""
        loss = loss.clone()  # a node of its own, for a compiled graph makes the loss and the logits in one
        watched = self._watch_backward(logits, target, domains, loss)
        if watched is None or self._rule is None:
            return loss
        loss = loss.clone()  # this node runs first
        _note_loss_factor(loss, watched, share)
        return loss

    def _on_backward(
        self, watched: _Pass, find_logits: Callable[[], Any], gradient: Tensor | None, divisor: int = 1
    ) -> None:
        if watched.busy:  # our own second backward pass
            return
        watched.busy = True
        try:
            self._watchdog.fired()
            constraints = self._constraint_gradients(watched, find_logits(), gradient, divisor)
            self._steps.join_backward(constraints, watched.deferred, at_the_end=self._project)
        finally:
            watched.busy = False

    def _check_first_batch(self, images: Tensor) -> None:
        if self._checked_first_batch:
            return
        self._scope.check()
        if self._augmentation is not None:
            self._augmentation._check_first_batch(images)
        self._checked_first_batch = True

    # What a script may call besides.

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch is about to run.

        Args:
            epoch: its number, counted from 0.
        """
        self._steps.poll()
        self._schedule.set_epoch(int(epoch))

    def stats(self, *, reset: bool = False) -> dict[str, float]:
        """Metrics for a tracker, over the rectified steps since the last reset. This synchronises with the device.

        Args:
            reset: start counting anew afterwards.

        Returns:
            `steps` counts optimizer steps, `conflict_rate` is the share that were projected, and `cosine` is the mean
            cosine of the two gradients before that (the lowest, of several constraints). `soft_ece` (`constraint` for
            a loss of your own) is the mean over batches. `filtered_rows` counts this process's samples that went
            through the augmentation. Where nothing was measured, a value is 0.
        """
        self._watchdog.warn_if_bypassed()
        summary = self._statistics.summary()
        if reset:
            self._statistics.reset()
        return summary

    def state_dict(self) -> dict[str, Any]:
        """Take the state that a resumed run needs.

        Returns:
            A few counters, as plain numbers that are the same on every process.
        """
        self._steps.poll()
        return self._schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from where another rectifier was.

        Args:
            state: what its `state_dict` returned.
        """
        self._steps.poll()
        self._schedule.load_state_dict(state)
        self._steps.forget_constraints()

    def remove(self) -> None:
        """Take the hooks off and undo every other change. From then on a call gives the plain loss."""
        self._watchdog.warn_if_bypassed()
        self._host.detach()
        self._steps.forget_constraints()


def _note_loss_factor(loss: Tensor, watched: _Pass, share: float = 1) -> None:
    """The loop multiplies the loss by a loss scale and divides it for accumulation. Its gradient is that factor."""

    def note(gradient: Tensor) -> None:
        watched.loss_factor = share * gradient.detach().sum()

    loss.register_hook(note)


def _refuse_repeated_forward(module: Any) -> None:
    if torch_private.current_backward() is not None:
        raise ValueError("Checkpointing the whole model would change its batch twice. Checkpoint its blocks.")
    if torch_private.is_data_parallel_replica(module):
        raise ValueError("GradientRectifier does not support running inside DataParallel. Use DDP.")


def _host_of(target: Any) -> Host:
    if hasattr(target, "compute_loss") and hasattr(target, "callback_handler"):
        from fgr_accel.training._trainer import TrainerHost

        return TrainerHost(target)
    return Host(target)
