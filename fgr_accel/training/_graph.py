"""Finds things in the autograd graph, and runs a second backward pass through it."""

from collections.abc import Callable
from typing import Any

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


def notes(edge: GradientEdge) -> Any:
    """A dict that lives as long as the graph does."""
    return edge.node.metadata


def find_notes(tensor: Tensor, key: object) -> list[Any]:
    """What is stored under `key` in the `notes` of the nearest nodes that `tensor` was computed from."""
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
