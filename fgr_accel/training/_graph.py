"""Works in the autograd graph: ties a loss to its forward pass, and runs a second backward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from fgr_accel._core import torch_private


def origin(tensor: Tensor) -> GradientEdge:
    """Where the numbers in `tensor` were computed, behind any casts, reshapes and DDP's output node.

    A second backward pass must start there: under `static_graph`, DDP's node would set off its reduction.
    """
    return _origin(tensor.grad_fn, tensor.output_nr)


def current_origin(output_nr: int) -> GradientEdge:
    """From within the hook of a tensor with this `output_nr`: that tensor's `origin`."""
    return _origin(torch_private.current_autograd_node(), output_nr)


def _origin(node: Any, index: int) -> GradientEdge:
    while torch_private.passes_values_through(node):
        below = node.next_functions[index]
        if below[0] is None or not below[0].next_functions:
            break
        node, index = below
    return GradientEdge(node, index)


def gradients_from(edge: GradientEdge, gradient: Tensor, parameters: list[Tensor]) -> tuple[Tensor | None, ...]:
    """Back-propagate `gradient` from `edge`, leaving the graph and `.grad` as they are."""
    expected = torch_private.expected_gradient(edge)
    gradient = gradient.reshape(expected.shape).to(expected.device, expected.dtype)
    return torch.autograd.grad([edge], parameters, [gradient], retain_graph=True, allow_unused=True)


def _notes(edge: GradientEdge) -> Any:
    """A dict that lives as long as the graph does."""
    return edge.node.metadata


def _find_notes(tensor: Tensor, key: object) -> list[Any]:
    """What is stored under `key` in the `_notes` of the nearest nodes that `tensor` was computed from."""
    found: dict[int, Any] = {}
    seen: set[Any] = set()
    pending: list[Any] = [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if key in node.metadata:
            found[id(node.metadata[key])] = node.metadata[key]
        else:
            pending.extend(below for below, _ in node.next_functions)
    return list(found.values())


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass: run `callback` at its very end.

    DDP writes its averaged gradients back in a callback that is queued later than ours, hence the two stages.
    """
    torch_private.queue_after_backward(lambda: torch_private.queue_after_backward(callback))


@dataclass
class Mark:
    """What one forward pass leaves for its loss. It lives as long as the graph does."""

    clean: np.ndarray | None  # whether each sample is unchanged; None before the rectifier starts
    deferred: bool  # under DDP's no_sync


class Marks:
    def __init__(self) -> None:
        self.pending: Mark | None = None  # of the forward pass that is running
        self._key = object()

    def begin(self, rows: int, started: bool, deferred: bool) -> Mark:
        self.pending = Mark(np.ones(rows, dtype=bool) if started else None, deferred)
        return self.pending

    def put(self, output: Any, logits: Tensor, features: Tensor | None) -> None:
        """Leave the pending mark on the model's output, and the head's input on its logits."""
        mark, self.pending = self.pending, None
        for part in output if isinstance(output, tuple | list) else [logits]:
            if isinstance(part, Tensor) and part.grad_fn is not None:
                _notes(origin(part))[self._key] = mark
        edge = origin(logits)
        _notes(edge)[self._key, edge.output_nr] = features

    def features(self, logits: Tensor) -> Tensor | None:
        """What `put` was given, unless the caller has reworked the model's output."""
        edge = origin(logits)
        return _notes(edge).get((self._key, edge.output_nr))

    def find(self, logits: Tensor, training: bool) -> Mark | None:
        """The mark of the one forward pass behind `logits`. Outside training there may be none."""
        marks = _find_notes(logits, self._key)
        if not marks and not training:
            return None
        if not marks:
            raise ValueError(
                "These logits do not come from a training-mode call of the model that the rectifier is attached to. "
                "Call model(images) itself, not forward() or forward_head(), and attach before its first call."
            )
        if len(marks) > 1:
            raise ValueError(
                "These logits combine two forward passes, so it is unknown which samples are clean. Call the criterion "
                "once for each forward pass and add the losses, or concatenate the images."
            )
        (mark,) = marks
        if mark.clean is not None and len(mark.clean) != len(logits):
            raise ValueError(
                f"The model saw {len(mark.clean)} samples but the loss got {len(logits)}, so it is unknown which are "
                "clean. Pass all samples, and label those to leave out as -100."
            )
        return mark
