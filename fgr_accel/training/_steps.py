"""Keeps `.grad` rectified over the backward passes of an optimizer step, without being told which is the last.

Each backward pass ends with a projection of all that has accumulated. If another follows, it first takes that
correction back out. A step is over once the host has touched the weights or the gradients.
"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from fgr_accel.training import _graph
from fgr_accel.training._projection import Projection, add_multiple_, fill_gradients, process_count, sum_over_processes
from fgr_accel.training._rules import Rule, combine_


class Snapshot:
    """Tells whether parameters or their gradients have been written to since, without reading any values."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.weights = [(p, p._version) for p in parameters]
        self.gradients = {p: (weakref.ref(p.grad), p.grad._version) for p in parameters if p.grad is not None}

    def weights_moved(self) -> bool:
        return any(parameter._version != version for parameter, version in self.weights)

    def gradients_moved(self) -> bool:
        return any(not self._same(parameter) for parameter, _ in self.weights)

    def trained(self) -> bool:
        """Whether the weights moved, or a backward pass filled a gradient."""
        return self.weights_moved() or any(p.grad is not None and not self._same(p) for p, _ in self.weights)

    def gradients_cleared(self) -> bool:
        """Like `gradients_moved`, but DDP may re-seat a gradient as a view of a new bucket, which keeps its values."""
        for parameter, (reference, _) in self.gradients.items():
            gradient = parameter.grad
            reseated = gradient is not None and gradient is not reference() and gradient._is_view()
            if not (reseated or self._same(parameter)):
                return True
        return False

    def _same(self, parameter: Tensor) -> bool:
        if parameter.grad is None or parameter not in self.gradients:
            return parameter.grad is None and parameter not in self.gradients
        reference, version = self.gradients[parameter]
        return parameter.grad is reference() and parameter.grad._version == version


class Steps:
    def __init__(self, parameters: Sequence[Tensor], rule: Rule | None) -> None:
        self.parameters, self.rule = parameters, rule
        self.finished = 0
        # Rectified steps, conflicts and cosines: summed over the finished steps, and for the open one.
        self.totals: Tensor | float = 0.0
        self.latest: Tensor | float = 0.0
        self._open: Snapshot | None = None
        self._constraint: dict[Tensor, Tensor] = {}  # this process's share, summed over the open step
        self._correction: tuple[list[Tensor], Projection, list[Tensor]] | None = None
        self._backward: int | None = None
        self._arrived: list[dict[Tensor, Tensor]] = []

    def poll(self) -> None:
        """Close the open step if the host has moved on."""
        if self._open is not None and (self._open.weights_moved() or self._open.gradients_cleared()):
            self.finished += 1
            self.totals, self.latest = self.totals + self.latest, 0.0
            self._open, self._constraint, self._correction = None, {}, None

    def join_backward(self, constraint: dict[Tensor, Tensor] | None) -> None:
        """Call during a backward pass, before it reaches `.grad`. With None, the step is only counted."""
        if self._backward != _graph.current_backward():
            self._backward, self._arrived = _graph.current_backward(), []
            self.poll()
            self._undo()
            before = Snapshot(self.parameters)
            _graph.after_backward(lambda: self._finish(before))
        if constraint is not None:
            self._arrived.append(constraint)

    def _undo(self) -> None:
        if self._correction is None:
            return
        owners, (_, _, coefficient, scale), constraints = self._correction
        gradients = [owner.grad for owner in owners if owner.grad is not None]
        with torch.no_grad():
            # `.grad.data.zero_()` also ends a step, and shows in the values alone.
            continues = torch.stack([gradient.any().to(coefficient.device) for gradient in gradients]).any()
            add_multiple_(gradients, -coefficient * continues, constraints)
            if scale is not None:
                for gradient in gradients:
                    gradient.div_(scale.to(gradient.device))
            for gradient in self._constraint.values():
                gradient.mul_(continues.to(gradient.device))
        self.totals, self.latest = self.totals + self.latest * ~continues, self.latest * continues
        self._correction = None

    def _finish(self, before: Snapshot) -> None:
        arrived, self._arrived = self._arrived, []
        # A pass that fills no `.grad`, such as an input gradient for an adversarial example, is no part of the step.
        if not before.gradients_moved():
            if self._open is None:
                return
            arrived = []
        with torch.no_grad():
            for gradients in arrived:
                for parameter, gradient in gradients.items():
                    held = self._constraint.get(parameter)
                    self._constraint[parameter] = gradient if held is None else held.add_(gradient)
            if arrived or self._constraint:
                self._project()
        self._open = Snapshot(self.parameters)

    def _project(self) -> None:
        parameters = [parameter for parameter in self.parameters if parameter.requires_grad]
        constraint = [self._constraint.get(parameter) for parameter in parameters]
        if process_count() > 1:
            constraint = sum_over_processes(parameters, constraint)
        mains, constraints = fill_gradients(parameters, constraint)
        done = combine_(self.rule, mains, constraints)
        self._correction = [p for p in parameters if p.grad is not None], done, constraints
        self.latest = torch.stack([torch.ones_like(done.cosine), done.conflict, done.cosine]).float()
