"""Counts optimizer steps, and keeps `.grad` rectified over a step's backward passes without knowing which is the last.

Each backward pass ends with a projection of all that has accumulated. If another follows, it first takes that
correction back out. A step is over once the loop has touched the weights or the gradients.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgr_accel._core import torch_private
from fgr_accel._core.torch_private import is_view, write_count
from fgr_accel.training import _graph
from fgr_accel.training._distributed import fill_gradients, process_index, sum_over_processes
from fgr_accel.training._rules import Correction, Projection
from fgr_accel.training._scope import Scope

Stacks = dict[Tensor, Tensor]  # for each parameter, the gradients [M, ...] of the M constraints


class Schedule:
    """Where a run stands, and the random numbers that follow from that. This is all that a resumed run needs."""

    def __init__(self, start_step: int, start_epoch: int, refresh: int, seed: int) -> None:
        if min(start_step, start_epoch, seed) < 0:
            raise ValueError("start_step, start_epoch and seed must not be negative.")
        if not isinstance(refresh, int) or refresh < 1:
            raise ValueError(f"refresh must be an integer of at least 1, got {refresh!r}.")
        self.start_step, self.start_epoch, self.refresh, self.seed = start_step, start_epoch, refresh, seed
        self.step = 0  # finished optimizer steps
        self.epoch: int | None = None
        self._epoch_start = 0  # the step at which the epoch began
        self._draws = 0  # batches that have drawn random numbers

    def started(self) -> bool:
        return self.step >= self.start_step and (self.epoch or 0) >= self.start_epoch

    def require_epoch(self) -> None:
        if self.start_epoch and self.epoch is None:
            raise ValueError(
                "start_epoch is set, but the rectifier was not told the epoch, so FGR would never start. Call its "
                "set_epoch(n) before each epoch, or use start_step."
            )

    def refresh_is_due(self) -> bool:
        """An epoch starts with fresh constraint gradients, as a resumed run must."""
        return (self.step - self._epoch_start) % self.refresh == 0

    def set_epoch(self, epoch: int) -> None:
        if self.epoch != epoch:
            self.epoch, self._epoch_start = epoch, self.step

    def set_position(self, step: int, epoch: int, batches_per_step: int) -> None:
        self.step, self.epoch, self._draws = step, epoch, step * batches_per_step

    def draw(self, rows: int, columns: int) -> np.ndarray:
        """Uniform numbers [rows, columns] for the next batch.

        They are this process's part of one stream for the global batch, so they do not depend on how that is split.
        """
        stream = np.random.PCG64([self.seed, self._draws])
        stream.advance(rows * columns * process_index())
        self._draws += 1
        return np.random.Generator(stream).random((rows, columns))

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": 1,
            "step": self.step,
            "epoch": self.epoch,
            "seed": self.seed,
            "draws": self._draws,
            "epoch_start": self._epoch_start,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format_version") != 1:
            raise ValueError("This is not a GradientRectifier's state, or a newer fgr-accel wrote it. Upgrade.")
        self.step, self.epoch, self.seed = state["step"], state["epoch"], state["seed"]
        self._draws, self._epoch_start = state["draws"], state.get("epoch_start", 0)


class Statistics:
    """The running sums behind `GradientRectifier.stats`. They stay on the device until `summary` reads them."""

    def __init__(self, constraint_name: str) -> None:
        self._constraint_name = constraint_name
        self.reset()

    def reset(self) -> None:
        # Each holds the number of steps, of conflicts, and the sum of the cosines.
        self._finished_steps: Tensor | float = 0.0
        self._open_step: Tensor | float = 0.0
        self._constraint_sum: Tensor | float = 0.0
        self._batches = self._changed_rows = 0

    def add_changed_rows(self, count: int) -> None:
        self._changed_rows += count

    def add_constraint(self, values: Tensor) -> None:
        self._constraint_sum = self._constraint_sum + values
        self._batches += 1

    def set_open_step(self, done: Projection) -> None:
        """Under accumulation, a step's last projection replaces its earlier ones."""
        self._open_step = torch.stack([torch.ones_like(done.cosine), done.conflict, done.cosine])

    def close_step(self) -> None:
        self._finished_steps, self._open_step = self._finished_steps + self._open_step, 0.0

    def close_step_unless(self, continues: Tensor) -> None:
        self._finished_steps = self._finished_steps + self._open_step * ~continues
        self._open_step = self._open_step * continues

    def summary(self) -> dict[str, float]:
        steps, conflicts, cosines = torch.as_tensor(self._finished_steps + self._open_step).expand(3).tolist()
        return {
            "steps": int(steps),
            "conflict_rate": conflicts / max(steps, 1),
            "cosine": cosines / max(steps, 1),
            self._constraint_name: float(torch.as_tensor(self._constraint_sum).mean()) / max(self._batches, 1),
            "filtered_rows": self._changed_rows,
        }


class Snapshot:
    """Tells whether parameters or their gradients have been written to since, without reading any values."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.weights = [(p, write_count(p)) for p in parameters]
        self.gradients = {p: (weakref.ref(p.grad), write_count(p.grad)) for p in parameters if p.grad is not None}

    def weights_moved(self) -> bool:
        return any(write_count(parameter) != seen for parameter, seen in self.weights)

    def gradients_moved(self) -> bool:
        return any(not self._same(parameter) for parameter, _ in self.weights)

    def gradients_cleared(self) -> bool:
        """Like `gradients_moved`, but DDP may re-seat a gradient as a view of a new bucket, which keeps its values."""
        for parameter, (reference, _) in self.gradients.items():
            gradient = parameter.grad
            reseated = gradient is not None and gradient is not reference() and is_view(gradient)
            if not (reseated or self._same(parameter)):
                return True
        return False

    def _same(self, parameter: Tensor) -> bool:
        if parameter.grad is None or parameter not in self.gradients:
            return parameter.grad is None and parameter not in self.gradients
        reference, seen = self.gradients[parameter]
        return parameter.grad is reference() and write_count(parameter.grad) == seen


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
