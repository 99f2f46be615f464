"""The asymmetric projection, on lists of gradients. Nothing here waits for the device."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

MOST_CONSTRAINTS = 10
Total = Callable[[Tensor], Tensor]  # from each tensor's values [P, ...] to their sum over tensors and shards


class Projection(NamedTuple):
    """What a projection found and did, on the gradients' device."""

    conflict: Tensor
    cosine: Tensor  # the lowest, of several constraints
    coefficients: Tensor  # [M]: the multiple of each constraint's gradient that was added
    usable: Tensor  # [M]
    scale: Tensor | None = None  # what the main gradient was multiplied by before that


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def stack_gradients(parameter: Tensor, gradients: Sequence[Tensor | None], divisor: Tensor | int) -> Tensor | None:
    """A new tensor [M, ...] of `gradients` / `divisor`, with zeros for a missing one. None if all are."""
    parts = [None if gradient is None else wide(gradient) / divisor for gradient in gradients]
    if all(part is None for part in parts):
        return None
    filled = [torch.zeros_like(wide(parameter)) if part is None else part for part in parts]
    return filled[0][None] if len(filled) == 1 else torch.stack(filled)


def gram(main: Sequence[Tensor], constraints: Sequence[Tensor], total: Total | None = None) -> Tensor:
    """The dot products [1 + M, 1 + M] of the main gradient and the constraints', which are stacked as [M, ...]."""
    device, size = main[0].device, 1 + len(constraints[0])
    pairs = list(itertools.combinations_with_replacement(range(size), 2))
    # Not torch.dot: flattening would copy every channels-last weight.
    vectors = ((wide(own), *others) for own, others in zip(main, constraints, strict=True))
    parts = torch.stack([torch.stack([(v[i] * v[j]).sum() for i, j in pairs]).to(device) for v in vectors])
    sums = (parts.sum(0) if total is None else total(parts)).unbind()
    places = (pairs.index((min(i, j), max(i, j))) for i in range(size) for j in range(size))
    return torch.stack([sums[place] for place in places]).view(size, size)


def add_multiples_(targets: Sequence[Tensor], coefficients: Tensor, stacks: Sequence[Tensor]) -> None:
    for target, stack in zip(targets, stacks, strict=True):
        for tensor, coefficient in zip(stack, coefficients.to(target.device), strict=True):
            target.addcmul_(tensor, coefficient)


def projection(products: Tensor) -> Projection:
    """The multiples that lead to the nearest gradient that opposes no constraint.

    A constraint that is zero, underflows or is not finite is left out. All are if the main gradient is not finite,
    so that a loss scaler still sees an overflow.
    """
    overlaps, sizes, limits = products[0, 1:], products.diagonal()[1:], torch.finfo(products.dtype)
    usable = (sizes > limits.tiny / limits.eps) & sizes.isfinite() & (overlaps / sizes).isfinite()
    opposed = usable & (overlaps < 0)
    cosines = torch.where(usable, overlaps / sizes.sqrt() / products[0, 0].sqrt(), 2).nan_to_num(0, 0, 0)
    if len(sizes) == 1:
        coefficients = torch.where(opposed, -overlaps / sizes, 0)
    else:
        lengths = torch.where(usable, sizes.rsqrt(), 0)
        angles = torch.where(usable[:, None] & usable, products[1:, 1:] * lengths[:, None] * lengths, 0)
        coefficients = _non_negative_minimum(angles, torch.where(usable, overlaps * lengths, 0)) * lengths
    return Projection(opposed.any(), cosines.min() * usable.any(), coefficients, usable)


def _non_negative_minimum(matrix: Tensor, vector: Tensor) -> Tensor:
    """The λ ≥ 0 that minimises ½ λᵀ A λ + b·λ, by trying every set of active constraints at once."""
    dtype = matrix.dtype
    exact = dtype if matrix.device.type == "mps" else torch.float64
    matrix, vector, active = matrix.to(exact), vector.to(exact), _subsets(len(vector), matrix.device)
    # The ridge keeps constraints that are parallel, or opposite, from being solved for in rounding error.
    matrix = matrix + 10 * torch.finfo(dtype).eps * torch.eye(len(vector), dtype=exact, device=matrix.device)
    systems = matrix * active[:, None] * active[:, :, None] + torch.diag_embed(~active)
    candidates = torch.linalg.solve_ex(systems, -vector * active).result.nan_to_num(0, 0, 0).clamp_min(0)
    values = ((candidates @ matrix / 2 + vector) * candidates).sum(1)
    return candidates.index_select(0, values.argmin()[None])[0].to(dtype)


@cache
def _subsets(size: int, device: torch.device) -> Tensor:
    return (torch.arange(2**size, device=device)[:, None] >> torch.arange(size, device=device)) % 2 == 1
