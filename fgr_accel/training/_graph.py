"""Everything that leans on autograd's internals, which DDP and FSDP lean on too. Tests pin each behaviour."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

# Nodes that hand on the same numbers in the same order.
_PASS_THROUGH = frozenset(
    {
        "AliasBackward0",
        "CloneBackward0",
        "ReshapeAliasBackward0",
        "SqueezeBackward0",
        "SqueezeBackward1",
        "ToCopyBackward0",
        "UnsafeViewBackward0",
        "UnsqueezeBackward0",
        "ViewBackward0",
    }
)


def origin(tensor: Tensor) -> GradientEdge:
    """Where the numbers in `tensor` were computed, behind any casts, reshapes and DDP's output node.

    A second backward pass must start there: under `static_graph`, DDP's node would set off its reduction.
    """
    return _origin(tensor.grad_fn, tensor.output_nr)


def current_origin(index: int) -> GradientEdge:
    """From within the hook of a tensor with this `output_nr`: that tensor's `origin`."""
    return _origin(torch._C._current_autograd_node(), index)


def _origin(node: Any, index: int) -> GradientEdge:
    while node.name() in _PASS_THROUGH or node.name() == "_DDPSinkBackward":
        below = node.next_functions[index]
        if below[0] is None or not below[0].next_functions:
            break
        node, index = below
    return GradientEdge(node, index)


def gradients_from(edge: GradientEdge, gradient: Tensor, parameters: list[Tensor]) -> tuple[Tensor | None, ...]:
    """Back-propagate `gradient` from `edge`, leaving the graph and `.grad` as they are."""
    expected = edge.node._input_metadata[edge.output_nr]
    gradient = gradient.reshape(expected.shape).to(expected.device, expected.dtype)
    return torch.autograd.grad([edge], parameters, [gradient], retain_graph=True, allow_unused=True)


def notes(edge: GradientEdge) -> Any:
    """A dict that lives as long as the graph does."""
    return edge.node.metadata


def find_tags(tensor: Tensor, key: object) -> list[Any]:
    """What is stored under `key` in the `notes` of the nearest nodes that `tensor` was computed from."""
    tags: dict[int, Any] = {}
    seen: set[Any] = set()
    pending: list[Any] = [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if key in node.metadata:
            tags[id(node.metadata[key])] = node.metadata[key]
        else:
            pending.extend(below for below, _ in node.next_functions)
    return list(tags.values())


def current_backward() -> int:
    """An id of the running backward pass, or −1 outside one."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass: run `callback` at its very end.

    DDP writes its averaged gradients back in a callback that is queued later than ours, hence the two stages.
    """
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def allow_second_backward() -> Callable[[], None]:
    """Stop compiled graphs from reusing saved activations as scratch space. Returns the way to undo that."""
    from torch._functorch import config

    previous = config.donated_buffer
    config.donated_buffer = False
    return lambda: setattr(config, "donated_buffer", previous)
