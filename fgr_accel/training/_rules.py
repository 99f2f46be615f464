"""Combines the main gradient with the constraints': by FGR's projection, or by a symmetric rule.

The gradients are laid out as flat vectors. Nothing here waits for the device.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fgr_accel._core import torch_private
from fgr_accel._core.devices import at_least_float32, widest_float
from fgr_accel._core.torch_private import is_sharded
from fgr_accel.training._distributed import Total, fill_gradients, process_count, sum_over_processes

_MOST_CONSTRAINTS = 10  # the projection tries every subset of them


class Rule:
    def _weights(self, main: Tensor, overlap: Tensor, constraint: Tensor) -> tuple[Tensor, Tensor]:
        """a > 0 and b of the step a·g + b·c, from g·g, g·c and c·c."""
        raise NotImplementedError


@dataclass(frozen=True)
class WeightedSum(Rule):
    """The step g + `weight`·c, where g is the main gradient and c the constraint's.

    Args:
        weight: 0 or more. At 0, the rectifier applies its augmentation and leaves the gradient alone.
    """

    weight: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.weight < math.inf:
            raise ValueError(f"weight must be 0 or more, got {self.weight!r}.")

    def _weights(self, main: Tensor, overlap: Tensor, constraint: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ones_like(main), torch.full_like(main, self.weight)


@dataclass(frozen=True)
class PCGrad(Rule):
    """The sum of the two gradients, each projected off the other where they conflict (arXiv 2001.06782)."""

    def _weights(self, main: Tensor, overlap: Tensor, constraint: Tensor) -> tuple[Tensor, Tensor]:
        return torch.where(overlap < 0, 1 - overlap / main, 1), torch.where(overlap < 0, 1 - overlap / constraint, 1)


@dataclass(frozen=True)
class CAGrad(Rule):
    """The step that helps the worse-off loss most, within `c`·|m| of the gradients' mean m (arXiv 2110.14048).

    It is divided by 1 + `c`, as in the authors' code.

    Args:
        c: from 0, which gives the mean, to below 1.
    """

    c: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.c < 1:
            raise ValueError(f"c must lie in [0, 1), got {self.c!r}.")

    def _weights(self, main: Tensor, overlap: Tensor, constraint: Tensor) -> tuple[Tensor, Tensor]:
        # The dual problem is over mixtures w·g + (1 − w)·c, and has a closed form for two gradients.
        radius = self.c * (main + 2 * overlap + constraint).clamp_min(0).sqrt() / 2
        apart, lean = main - 2 * overlap + constraint, (main - constraint) / 2
        room = radius**2 * apart - lean**2
        area = (main * constraint - overlap**2).clamp_min(0)
        inner = ((constraint - overlap - lean * (area / room).sqrt()) / apart).clamp(0, 1)
        w = torch.where(room > 0, inner, (lean <= 0).to(main.dtype))
        squared = w**2 * main + 2 * w * (1 - w) * overlap + (1 - w) ** 2 * constraint
        reach = torch.where(squared > torch.finfo(main.dtype).eps ** 2, radius * squared.rsqrt(), 0)
        return (0.5 + reach * w) / (1 + self.c), (0.5 + reach * (1 - w)) / (1 + self.c)


def check_rule(rule: object, constraints: int, refresh: int = 1) -> None:
    if not 1 <= constraints <= _MOST_CONSTRAINTS:
        raise ValueError(f"Give 1 to {_MOST_CONSTRAINTS} constraints, counting each domain's; got {constraints}.")
    if not isinstance(rule, Rule | None):
        raise TypeError(f"rule must be WeightedSum(), PCGrad(), CAGrad() or None for FGR's projection, got {rule!r}.")
    if rule is not None and constraints > 1:
        raise ValueError(f"{type(rule).__name__} combines two gradients. For several constraints, leave out rule.")
    if rule is not None and refresh > 1:
        raise ValueError("refresh cannot be combined with rule=, which descends the constraint. Leave out one of them.")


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


class Correction(NamedTuple):
    """What `combine_` did to the main gradient, which is enough to undo it."""

    projection: Projection
    constraints: Tensor  # [M, all values], in the order of `layout`
    layout: Layout


def combine_(
    rule: Rule | None, main: Sequence[Tensor], constraints: Sequence[Tensor], total: Total | None = None
) -> Correction:
    """Turn `main` into the step, in place. `constraints` holds a stack [M, ...] for each tensor."""
    with torch.no_grad(), torch.autocast(main[0].device.type, enabled=False):
        layout = Layout(main)
        flat_main = at_least_float32(layout.flatten(main))
        flat = layout.flatten(constraints).to(flat_main.dtype)
        products = _dot_products(flat_main, flat, layout.sizes, total)
        done = _projection(products)
        if rule is not None:
            done = _follow_rule(rule, products, done)
            torch_private.multiply_each_(list(main), cast(Tensor, done.scale))
        flat.nan_to_num_(0, 0, 0)
        layout.add_(main, done.coefficients @ flat)
    return Correction(done, flat, layout)


def _dot_products(main: Tensor, constraints: Tensor, sizes: list[int], total: Total | None) -> Products:
    """Of the flat gradients [D] and [M, D]. Under FSDP2, `total` adds up the parts of the given `sizes`."""
    if total is None:
        return Products(torch.linalg.vector_norm(main), constraints @ main, constraints @ constraints.T)
    parts = torch.cat([main[None], constraints]).split(sizes, dim=1)
    products = total(torch.stack([part @ part.T for part in parts]))
    return Products(products[0, 0].sqrt(), products[0, 1:], products[1:, 1:])


def _projection(products: Products) -> Projection:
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


def _follow_rule(rule: Rule, products: Products, done: Projection) -> Projection:
    values = torch.stack([products.main_norm**2, products.overlaps[0], products.constraints[0, 0]])
    # No rule depends on a common scale, and a loss scale would overflow its products.
    main, overlap, constraint = values / values.max()
    scale, coefficient = rule._weights(main, overlap, constraint)
    usable = (constraint > 0) & values.isfinite().all() & scale.isfinite() & coefficient.isfinite()
    return done._replace(coefficients=torch.where(usable, coefficient, 0)[None], scale=torch.where(usable, scale, 1))


def stack_gradients(parameter: Tensor, gradients: Sequence[Tensor | None]) -> Tensor | None:
    """The M `gradients` as one tensor [M, ...], with zeros for a missing one. None if all are missing."""
    if all(gradient is None for gradient in gradients):
        return None
    filled = [at_least_float32(torch.zeros_like(parameter) if gradient is None else gradient) for gradient in gradients]
    return filled[0][None] if len(filled) == 1 else torch.stack(filled)


def rectify(
    main_loss: Tensor,
    constraint_loss: Tensor | Sequence[Tensor],
    parameters: Iterable[Tensor] | Tensor,
    *,
    rule: Rule | None = None,
) -> Tensor:
    """Use in place of `main_loss.backward()`: fill `.grad` so that a step does not raise `constraint_loss`.

    With g the main gradient and c the constraint's, both over all of `parameters`, g becomes
    g − (g·c / c·c) c if g·c < 0. Other parameters get their plain gradient. The constraint is never descended.
    With a list of losses, g becomes the nearest gradient that opposes none. A `rule` replaces this projection.

    Call it once per optimizer step: g is all that `.grad` holds after the backward pass, but c comes from this
    call alone. Under DDP, c is averaged over the processes, so all must call it. Under fp16, scale both losses.
    `GradientRectifier` takes care of accumulation and scaling by itself.

    It refuses FSDP. Unlike the projection, a `rule` descends the constraint, so the scale of the two losses matters.

    Args:
        main_loss: the scalar to descend.
        constraint_loss: the scalar that must not rise, or a list of up to 10.
        parameters: those whose gradient is projected.
        rule: `WeightedSum()`, `PCGrad()` or `CAGrad()`, for a single constraint.

    Returns:
        Whether the gradients conflicted, as a boolean tensor on their device.

    Examples:
        >>> x = torch.zeros(2, requires_grad=True)
        >>> rectify(x[0], x[1] - x[0], x)
        tensor(True)
        >>> x.grad
        tensor([0.5000, 0.5000])
    """
    losses = [constraint_loss] if isinstance(constraint_loss, Tensor) else list(constraint_loss)
    check_rule(rule, len(losses))
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    trainable = [parameter for parameter in dict.fromkeys(given) if parameter.requires_grad]
    if not trainable:
        raise ValueError("None of the parameters requires a gradient: they are frozen, or the iterator is used up.")
    if any(map(is_sharded, trainable)):
        raise ValueError("rectify does not support FSDP. Use GradientRectifier, which does for a linear head.")
    passes = [
        torch.autograd.grad(loss / process_count(), trainable, retain_graph=True, allow_unused=True)
        if loss.requires_grad
        else [None] * len(trainable)
        for loss in losses
    ]
    stacks = [stack_gradients(parameter, gradients) for parameter, *gradients in zip(trainable, *passes, strict=True)]
    main_loss.backward()
    owners, filled = fill_gradients(trainable, sum_over_processes(trainable, stacks, len(losses)), len(losses))
    if not owners:
        return torch.tensor(False)
    return combine_(rule, [owner.grad for owner in owners], filled).projection.conflict  # type: ignore[misc]
