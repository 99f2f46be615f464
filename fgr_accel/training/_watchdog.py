"""Stops a loop that trains the model without its rectifier."""

import logging
import warnings
import weakref
from contextlib import ExitStack

import torch
from torch import Tensor

from fgr_accel._core.torch_private import local_shard, write_count
from fgr_accel.training._steps import Schedule

# Once the rectifier has run, a loop may take a few steps on another loss between its own.
_MOST_PLAIN_STEPS = 3
# A fused optimizer does not raise the write count, so only the weights' values show its steps. Reading them waits for
# the device, so once the rectifier has run, that begins only after more plain backward passes than a step ever has.
_MOST_PLAIN_PASSES = 50
_CURE = (
    "Keep the model in training mode, and call backward() on the rectifier's own loss (criterion = "
    "GradientRectifier(...)). With a timm task or a Trainer, attach to that and not to its model; a new Trainer needs "
    "a new rectifier. To go on without FGR, call the rectifier's remove()."
)
_NEVER_FIRED = f"GradientRectifier is attached but has never fired, so no gradient was rectified. {_CURE}"


class Watchdog:
    """Watches one rectified parameter, and raises in the backward pass once that trains without the rectifier.

    A gradient that leads to no optimizer step, as for a saliency map or an adversarial example, is no training. Nor
    are weights that are loaded, or that are averaged without a gradient.
    """

    def __init__(self, rectifier: object, schedule: Schedule) -> None:
        self._schedule = schedule
        self.in_other_trainer = False
        self._has_fired = self._pass_is_rectified = False
        self._step_is_rectified, self._plain_steps, self._plain_passes = True, 0, 0
        self._writes: int | None = None
        self._weights: Tensor | None = None  # at the last backward pass, if that was a plain one
        self._hook = ExitStack()
        self._final_warning = weakref.finalize(rectifier, logging.getLogger("fgr_accel").warning, _NEVER_FIRED)

    def watch(self, parameter: Tensor) -> None:
        self._hook.close()
        self._hook.enter_context(parameter.register_post_accumulate_grad_hook(self._on_gradient))

    def fired(self) -> None:
        self._has_fired = self._pass_is_rectified = True
        self._weights, self._plain_passes = None, 0
        self._final_warning.detach()

    def weights_loaded(self, *_: object) -> None:
        self._step_is_rectified = True  # so that the change does not count as a plain step

    def warn_if_bypassed(self) -> None:
        """For a loop that ended before a second backward pass could show whether it trains."""
        if self._plain_passes and not self._has_fired:
            warnings.warn(_NEVER_FIRED, stacklevel=3)

    def stop(self) -> None:
        self._hook.close()
        self.fired()

    def _on_gradient(self, parameter: Tensor) -> None:
        epoch = self._schedule.epoch  # until `start_epoch`, any loss will do
        is_waiting = epoch is not None and epoch < self._schedule.start_epoch and not self.in_other_trainer
        is_rectified, self._pass_is_rectified = self._pass_is_rectified or is_waiting, False
        weights, writes = local_shard(parameter).detach(), write_count(parameter)
        if writes != self._writes or (self._weights is not None and not torch.equal(weights, self._weights)):
            self._plain_steps = 0 if self._step_is_rectified else self._plain_steps + 1
            self._writes, self._step_is_rectified = writes, False
        self._step_is_rectified |= is_rectified
        if is_rectified:
            return
        if self.in_other_trainer or self._plain_steps >= (_MOST_PLAIN_STEPS if self._has_fired else 1):
            raise ValueError(f"This model is training without FGR, although a GradientRectifier is attached. {_CURE}")
        self._plain_passes += 1
        if not self._has_fired or self._plain_passes >= _MOST_PLAIN_PASSES:
            self._weights = weights.clone()
