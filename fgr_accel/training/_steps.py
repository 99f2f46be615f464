"""Keeps `.grad` rectified over the backward passes of an optimizer step, without being told which is the last.

Each backward pass ends with a projection of all that has accumulated. If another follows, it first takes that
correction back out. A step is over once the loop has touched the weights or the gradients.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fgr_accel._core import torch_private
from fgr_accel.training import _graph
from fgr_accel.training._distributed import fill_gradients, sum_over_processes
from fgr_accel.training._rules import Correction
from fgr_accel.training._schedule import Schedule
from fgr_accel.training._scope import Scope
from fgr_accel.training._snapshot import Snapshot
from fgr_accel.training._statistics import Statistics

Stacks = dict[Tensor, Tensor]  # for each parameter, the gradients [M, ...] of the M constraints


class Steps:
    def __init__(self, scope: Scope, schedule: Schedule, statistics: Statistics, constraints: int) -> None:
        self._scope, self._schedule, self._statistics, self._count = scope, schedule, statistics, constraints
        self._open: Snapshot | None = None  # taken after the open step's last backward pass
        self._active = False  # whether the open step is rectified
        self._accumulated: Stacks = {}  # this process's share, summed over the open step
        self._last: tuple[list[Tensor], Correction] | None = None  # the open step's projection, and its parameters
        self._kept: Stacks = {}  # under `refresh`, an earlier step's, summed over the processes
        self._backward: int | None = None
        self._arrived: list[Stacks] = []  # in the running backward pass

    def poll(self) -> None:
        """Close the open step if the loop has moved on."""
        if self._open is None or not (self._open.weights_moved() or self._open.gradients_cleared()):
            return
        self._schedule.step += 1
        self._statistics.close_step()
        if self._schedule.refresh > 1 and self._last is not None and not self._kept:
            parameters, correction = self._last
            # What is left of a gradient that overflowed must not serve later steps.
            flat = correction.constraints * correction.projection.usable[:, None]
            self._kept = dict(zip(parameters, correction.layout.unflatten(flat), strict=True))
        self._open, self._active, self._accumulated, self._last = None, False, {}, None

    def set_position(self, step: int, epoch: int, batches_per_step: int) -> None:
        self.poll()
        self._schedule.set_position(step, epoch, batches_per_step)

    def can_reuse_constraints(self) -> bool:
        self.poll()
        return bool(self._kept) and not self._schedule.refresh_is_due()

    def forget_constraints(self) -> None:
        self._kept = {}

    def join_backward(self, constraints: Stacks | None, deferred: bool, at_the_end: Callable[[], None]) -> None:
        """Call during a backward pass, before it reaches `.grad`.

        Args:
            constraints: with None the step is only counted. If it is empty, the kept gradients are used.
            deferred: another pass follows before the gradients are reduced, so nothing need be projected yet.
            at_the_end: projects the gradient.
        """
        if self._backward != torch_private.current_backward():
            self._backward, self._arrived = torch_private.current_backward(), []
            self.poll()
            self._undo()
            before = Snapshot(self._scope.parameters)
            _graph.after_backward(lambda: self._finish(before, deferred, at_the_end))
        if constraints is not None:
            self._arrived.append(constraints)

    def gather_constraints(self) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters that have a gradient, and for each the constraints' over all batches and processes."""
        parameters = self._scope.trainable()
        if self._kept and not self._accumulated:
            stacks = [self._kept.get(parameter) for parameter in parameters]
        else:
            self._kept = {}
            stacks = sum_over_processes(parameters, [self._accumulated.get(p) for p in parameters], self._count)
        return fill_gradients(parameters, stacks, self._count)

    def record(self, parameters: list[Tensor], correction: Correction) -> None:
        self._last = parameters, correction
        self._statistics.set_open_step(correction.projection)

    @torch.no_grad()
    def _undo(self) -> None:
        if self._last is None:
            return
        (parameters, correction), self._last = self._last, None
        gradients = [torch_private.local_shard(parameter.grad) for parameter in parameters]  # type: ignore[arg-type]
        # `.grad.data.zero_()` also ends a step, and shows in the values alone. A shard may be empty.
        continues = correction.layout.flatten(gradients).any() | self._scope.sharded
        with torch.autocast(continues.device.type, enabled=False):
            correction.layout.add_(
                gradients, -(correction.projection.coefficients * continues) @ correction.constraints
            )
        if correction.projection.scale is not None:
            torch_private.multiply_each_(gradients, 1 / correction.projection.scale)
        torch_private.multiply_each_(list(self._accumulated.values()), continues.to(correction.constraints.dtype))
        self._statistics.close_step_unless(continues)

    @torch.no_grad()
    def _finish(self, before: Snapshot, deferred: bool, project: Callable[[], None]) -> None:
        arrived, self._arrived = self._arrived, []
        if not before.gradients_moved():
            # FSDP holds gradients elsewhere until it reduces them. Otherwise a pass that fills no `.grad`, such as an
            # input gradient for an adversarial example, is no part of the step.
            if self._scope.sharded:
                deferred = True
            elif self._open is None:
                return
            else:
                arrived = []
        self._active |= bool(arrived)
        for stacks in arrived:
            self._accumulate(stacks)
        if self._active and not deferred:
            project()
        self._open = Snapshot(self._scope.parameters)

    def _accumulate(self, stacks: Stacks) -> None:
        known = [parameter for parameter in stacks if parameter in self._accumulated]
        if known:
            torch_private.add_each_([self._accumulated[p] for p in known], [stacks[p] for p in known])
        self._accumulated = stacks | self._accumulated
