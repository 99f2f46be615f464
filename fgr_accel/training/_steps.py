"""Keeps `.grad` rectified over the backward passes of an optimizer step, without being told which is the last.

Each backward pass ends with a projection of all that has accumulated. If another follows, it first takes that
correction back out. A step is over once the host has touched the weights or the gradients.
"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from fgr_accel.training import _graph
from fgr_accel.training._distributed import fill_gradients, local, sum_over_processes, total_over_shards, version
from fgr_accel.training._projection import Projection, add_multiples_
from fgr_accel.training._rules import Rule, combine_
from fgr_accel.training._scope import Scope


class Snapshot:
    """Tells whether parameters or their gradients have been written to since, without reading any values."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.weights = [(p, version(p)) for p in parameters]
        self.gradients = {p: (weakref.ref(p.grad), version(p.grad)) for p in parameters if p.grad is not None}

    def weights_moved(self) -> bool:
        return any(version(parameter) != seen for parameter, seen in self.weights)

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
        reference, seen = self.gradients[parameter]
        return parameter.grad is reference() and version(parameter.grad) == seen


class Steps:
    """Constraint gradients are stacks [M, ...], one for each parameter."""

    def __init__(self, scope: Scope, rule: Rule | None, count: int, reuse: bool) -> None:
        self.scope, self.parameters, self.rule, self.count, self.reuse = scope, scope.parameters, rule, count, reuse
        self.finished = 0
        # Rectified steps, conflicts and cosines: summed over the finished steps, and for the open one.
        self.totals: Tensor | float = 0.0
        self.latest: Tensor | float = 0.0
        self.kept: dict[Tensor, Tensor] = {}  # with `reuse`: the last finished step's, summed over the processes
        self._open: Snapshot | None = None
        self._constraint: dict[Tensor, Tensor] = {}  # this process's share, summed over the open step
        self._correction: tuple[list[Tensor], Projection, list[Tensor]] | None = None
        self._backward: int | None = None
        self._arrived: list[dict[Tensor, Tensor]] = []
        self._active = False

    def poll(self) -> None:
        """Close the open step if the host has moved on."""
        if self._open is not None and (self._open.weights_moved() or self._open.gradients_cleared()):
            self.finished += 1
            self.totals, self.latest = self.totals + self.latest, 0.0
            if self.reuse and self._correction is not None:
                self.kept = dict(zip(self._correction[0], self._correction[2], strict=True))
            self._open, self._constraint, self._correction, self._active = None, {}, None, False

    def join_backward(self, constraint: dict[Tensor, Tensor] | None, deferred: bool) -> None:
        """Call during a backward pass, before it reaches `.grad`.

        With None, the step is only counted, and with no gradients the kept ones are used. `deferred` says that
        another pass follows before the gradients are reduced, so that nothing need be sent or projected yet.
        """
        if self._backward != _graph.current_backward():
            self._backward, self._arrived = _graph.current_backward(), []
            self.poll()
            self._undo()
            before = Snapshot(self.parameters)
            _graph.after_backward(lambda: self._finish(before, deferred))
        if constraint is not None:
            self._arrived.append(constraint)

    def _undo(self) -> None:
        if self._correction is None:
            return
        owners, (*_, coefficients, _, scale), constraints = self._correction
        gradients = [local(owner.grad) for owner in owners if owner.grad is not None]
        with torch.no_grad():
            # `.grad.data.zero_()` also ends a step, and shows in the values alone. A shard may be empty.
            alive = torch.stack([gradient.any().to(coefficients.device) for gradient in gradients])
            continues = alive.any() | self.scope.sharded
            add_multiples_(gradients, -coefficients * continues, constraints)
            if scale is not None:
                for gradient in gradients:
                    gradient.div_(scale.to(gradient.device))
            for gradient in self._constraint.values():
                gradient.mul_(continues.to(gradient.device))
        self.totals, self.latest = self.totals + self.latest * ~continues, self.latest * continues
        self._correction = None

    def _finish(self, before: Snapshot, deferred: bool) -> None:
        arrived, self._arrived = self._arrived, []
        if not before.gradients_moved():
            # FSDP holds gradients elsewhere until it reduces them. Otherwise a pass that fills no `.grad`, such as an
            # input gradient for an adversarial example, is no part of the step.
            if self.scope.sharded:
                deferred = True
            elif self._open is None:
                return
            else:
                arrived = []
        self._active |= bool(arrived)
        with torch.no_grad():
            for gradients in arrived:
                for parameter, gradient in gradients.items():
                    held = self._constraint.get(parameter)
                    self._constraint[parameter] = gradient if held is None else held.add_(gradient)
            if self._active and not deferred:
                self._project()
        self._open = Snapshot(self.parameters)

    def _project(self) -> None:
        parameters = self.scope.trainable()
        if self.kept and not self._constraint:
            stacks = [self.kept.get(parameter) for parameter in parameters]
        else:
            self.kept = {}
            stacks = sum_over_processes(parameters, [self._constraint.get(p) for p in parameters], self.count)
        owners, constraints = fill_gradients(parameters, stacks, self.count)
        done = combine_(self.rule, [local(owner.grad) for owner in owners], constraints, total_over_shards(owners))
        if self.reuse and not self.kept:  # what is left of one that overflowed must not serve later steps
            for stack in constraints:
                stack.mul_(done.usable.to(stack.device).view(-1, *[1] * (stack.ndim - 1)))
        self._correction = owners, done, constraints
        self.latest = torch.stack([torch.ones_like(done.cosine), done.conflict, done.cosine]).float()
