"""Symmetric ways to combine the two gradients, which the FGR paper compares its projection with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fgr_accel._core import torch_private
from fgr_accel.training._layout import Layout
from fgr_accel.training._projection import Products, Projection, Total, dot_products, projection, wide


class Rule:
    def _weights(self, main: Tensor, overlap: Tensor, constraint: Tensor) -> tuple[Tensor, Tensor]:
        """a > 0 and b of the step a·g + b·c, from g·g, g·c and c·c."""
        raise NotImplementedError


@dataclass(frozen=True)
class WeightedSum(Rule):
    """The step g + `weight`·c, where g is the main gradient and c the constraint's.

    Args:
        weight: 0 or more. At 0, the rectifier applies its view and leaves the gradient alone.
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
    if not isinstance(rule, Rule | None):
        raise TypeError(f"rule must be WeightedSum(), PCGrad(), CAGrad() or None for FGR's projection, got {rule!r}.")
    if rule is not None and constraints > 1:
        raise ValueError(f"{type(rule).__name__} combines two gradients. For several constraints, leave out rule.")
    if rule is not None and refresh > 1:
        raise ValueError("refresh cannot be combined with rule=, which descends the constraint. Leave out one of them.")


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
        flat_main = wide(layout.flatten(main))
        flat = layout.flatten(constraints).to(flat_main.dtype)
        products = dot_products(flat_main, flat, layout.sizes, total)
        done = projection(products)
        if rule is not None:
            done = _follow_rule(rule, products, done)
            torch_private.multiply_each_(list(main), cast(Tensor, done.scale))
        flat.nan_to_num_(0, 0, 0)
        layout.add_(main, done.coefficients @ flat)
    return Correction(done, flat, layout)


def _follow_rule(rule: Rule, products: Products, done: Projection) -> Projection:
    values = torch.stack([products.main_norm**2, products.overlaps[0], products.constraints[0, 0]])
    # No rule depends on a common scale, and a loss scale would overflow its products.
    main, overlap, constraint = values / values.max()
    scale, coefficient = rule._weights(main, overlap, constraint)
    usable = (constraint > 0) & values.isfinite().all() & scale.isfinite() & coefficient.isfinite()
    return done._replace(coefficients=torch.where(usable, coefficient, 0)[None], scale=torch.where(usable, scale, 1))
