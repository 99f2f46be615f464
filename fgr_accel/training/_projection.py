"""The asymmetric projection, and the arithmetic on lists of gradients that it needs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Projection(NamedTuple):
    """What a projection found and did, as scalars on the gradients' device."""

    conflict: Tensor
    cosine: Tensor
    coefficient: Tensor  # the multiple of the constraint gradient that was added
    scale: Tensor | None = None  # what the main gradient was multiplied by before that


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def dot(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    # Not torch.dot: flattening would copy every channels-last weight.
    device = first[0].device
    return torch.stack([(wide(a) * wide(b)).sum().to(device) for a, b in zip(first, second, strict=True)]).sum()


def add_multiple_(targets: Sequence[Tensor], coefficient: Tensor, tensors: Sequence[Tensor]) -> None:
    for target, tensor in zip(targets, tensors, strict=True):
        target.addcmul_(tensor, coefficient.to(target.device))


def project_(main: Sequence[Tensor], constraint: Sequence[Tensor]) -> Projection:
    """Where `main` opposes `constraint`, take that component out of it, in place and without a device sync.

    `main` is left exactly as it is if the constraint is zero, underflows or is not finite (its non-finite entries
    are then zeroed), and if it is not finite itself, so that a loss scaler still sees an overflow.
    """
    with torch.no_grad(), torch.autocast(main[0].device.type, enabled=False):
        overlap, size = dot(main, constraint), dot(constraint, constraint)
        limits = torch.finfo(size.dtype)
        coefficient = -overlap / size
        usable = (size > limits.tiny / limits.eps) & size.isfinite() & coefficient.isfinite()
        conflict = usable & (overlap < 0)
        cosine = torch.where(usable, overlap / size.sqrt() / dot(main, main).sqrt(), 0).nan_to_num(0, 0, 0)
        coefficient = torch.where(conflict, coefficient, 0)
        for tensor in constraint:
            tensor.nan_to_num_(0, 0, 0)
        add_multiple_(main, coefficient, constraint)
    return Projection(conflict, cosine, coefficient)


def fill_gradients(parameters: Sequence[Tensor], constraint: Sequence[Tensor | None]) -> tuple[list[Tensor], ...]:
    """The `.grad` and constraint gradient of each parameter that has either, with zeros for the other."""
    mains, constraints = [], []
    for parameter, gradient in zip(parameters, constraint, strict=True):
        if parameter.grad is None:
            if gradient is None:
                continue
            parameter.grad = torch.zeros_like(parameter)
        mains.append(parameter.grad)
        constraints.append(torch.zeros_like(wide(parameter)) if gradient is None else gradient)
    return mains, constraints


def process_count() -> int:
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def sum_over_processes(parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The sum of `gradients` over the processes, in one all-reduce."""
    pairs = list(zip(parameters, gradients, strict=True))
    flat = torch.cat([(torch.zeros_like(wide(p)) if g is None else g).reshape(-1) for p, g in pairs])
    torch.distributed.all_reduce(flat)
    sums = flat.split([parameter.numel() for parameter in parameters])
    # A parameter that no loss reaches keeps `.grad = None`, so that the optimizer still skips it.
    return [None if g is None and p.grad is None else s.view(p.shape) for (p, g), s in zip(pairs, sums, strict=True)]
