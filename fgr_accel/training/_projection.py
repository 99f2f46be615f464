"""The asymmetric projection, on gradients that are laid out as flat vectors. Nothing here waits for the device."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from fgr_accel._core import torch_private
from fgr_accel._core.devices import at_least_float32, widest_float

Total = Callable[[Tensor], Tensor]  # from each tensor's values [P, ...] to their sum over tensors and shards


class Layout:
    """Many gradients as one flat vector, so that the number of kernels does not grow with the number of parameters.

    Each tensor's values keep their order in memory, so that a channels-last weight needs no copy of its own.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.sizes = [tensor.numel() for tensor in tensors]
        self._device = tensors[0].device
        self._shapes = [tensor.shape for tensor in tensors]
        self._orders = [sorted(range(tensor.ndim), key=tensor.stride, reverse=True) for tensor in tensors]

    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        """A new tensor [D] from tensors of this layout, or [M, D] from stacks [M, ...] of them."""
        parts = []
        for tensor, order, size in zip(tensors, self._orders, self.sizes, strict=True):
            lead = tensor.ndim - len(order)
            in_order = tensor.permute([*range(lead), *(lead + axis for axis in order)])
            parts.append(in_order.reshape(*tensor.shape[:lead], size).to(self._device))
        return torch.cat(parts, dim=-1)

    def unflatten(self, flat: Tensor) -> list[Tensor]:
        """The inverse of `flatten`, as views of `flat`."""
        lead, tensors = flat.ndim - 1, []
        for part, shape, order in zip(flat.split(self.sizes, dim=-1), self._shapes, self._orders, strict=True):
            in_order = part.view((*flat.shape[:lead], *(shape[axis] for axis in order)))
            tensors.append(in_order.permute([*range(lead), *(lead + order.index(axis) for axis in range(len(order)))]))
        return tensors

    def add_(self, targets: Sequence[Tensor], flat: Tensor) -> None:
        """Add the parts of `flat` [D] to `targets`."""
        parts = [part.to(target.device) for part, target in zip(self.unflatten(flat), targets, strict=True)]
        torch_private.add_each_(list(targets), parts)


class Products(NamedTuple):
    """The dot products of the main gradient g and the M constraint gradients c."""

    main_norm: Tensor  # √(g·g)
    overlaps: Tensor  # [M]: g·c
    constraints: Tensor  # [M, M]


class Projection(NamedTuple):
    """What a projection found and did, on the gradients' device."""

    conflict: Tensor
    cosine: Tensor  # the lowest, of several constraints
    coefficients: Tensor  # [M]: the multiple of each constraint's gradient that was added
    usable: Tensor  # [M]
    scale: Tensor | None = None  # what the main gradient was multiplied by before that


def stack_gradients(parameter: Tensor, gradients: Sequence[Tensor | None]) -> Tensor | None:
    """The M `gradients` as one tensor [M, ...], with zeros for a missing one. None if all are missing."""
    if all(gradient is None for gradient in gradients):
        return None
    filled = [at_least_float32(torch.zeros_like(parameter) if gradient is None else gradient) for gradient in gradients]
    return filled[0][None] if len(filled) == 1 else torch.stack(filled)


def dot_products(main: Tensor, constraints: Tensor, sizes: list[int], total: Total | None) -> Products:
    """Of the flat gradients [D] and [M, D]. Under FSDP2, `total` adds up the parts of the given `sizes`."""
    if total is None:
        return Products(torch.linalg.vector_norm(main), constraints @ main, constraints @ constraints.T)
    parts = torch.cat([main[None], constraints]).split(sizes, dim=1)
    products = total(torch.stack([part @ part.T for part in parts]))
    return Products(products[0, 0].sqrt(), products[0, 1:], products[1:, 1:])


def projection(products: Products) -> Projection:
    """The multiples that lead to the nearest gradient that opposes no constraint.

    For one constraint that is −g·c / c·c where g·c < 0. A constraint that is zero, underflows or is not finite is left
    out. All are if the main gradient is not finite, so that a loss scaler still sees an overflow.
    """
    overlaps, squares, limits = products.overlaps, products.constraints.diagonal(), torch.finfo(products.overlaps.dtype)
    ratios = overlaps / squares
    usable = (squares > limits.tiny / limits.eps) & (ratios.hypot(squares) < math.inf)
    cosines = overlaps / squares.sqrt() / products.main_norm
    if len(squares) == 1:
        coefficients = ratios.mul_(usable).nan_to_num_(0, 0, 0).neg_().clamp_min_(0)
        return Projection(coefficients[0] > 0, cosines.mul_(usable).nan_to_num_(0, 0, 0)[0], coefficients, usable)
    lengths = torch.where(usable, squares.rsqrt(), 0)
    angles = torch.where(usable[:, None] & usable, products.constraints * lengths[:, None] * lengths, 0)
    coefficients = _non_negative_minimum(angles, torch.where(usable, overlaps * lengths, 0)) * lengths
    lowest = torch.where(usable, cosines, 2).nan_to_num(0, 0, 0).min() * usable.any()
    return Projection((usable & (overlaps < 0)).any(), lowest, coefficients, usable)


def _non_negative_minimum(matrix: Tensor, vector: Tensor) -> Tensor:
    """The λ ≥ 0 that minimises ½ λᵀ A λ + b·λ, by trying every set of active constraints at once."""
    dtype = matrix.dtype
    exact = widest_float(matrix.device)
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
