"""Finds the temperature with the lowest NLL."""

import math
import warnings

import torch
from torch import Tensor

from fgr_accel.calibrators._tensors import row_blocks

_LOWEST, _HIGHEST = 1e-3, 1e3


def fit_inverse_temperature(logits: Tensor, labels: Tensor) -> float:
    """The 1 / T that minimises the NLL of `logits` [N, K] for `labels` [N]."""
    largest = logits.amax(1, keepdim=True)
    own = _below(logits.gather(1, labels[:, None]), largest).double()[:, 0]
    if not own.any():
        warnings.warn(
            "Every calibration row is classified correctly, so the data cannot show how confident the model should "
            "be. The labels were smoothed to keep the fit finite. Use more rows, and none from training.",
            stacklevel=2,
        )
        own = torch.cat([_below(logits[rows], largest[rows]).mean(1) for rows in row_blocks(logits)])
        own = own.double() / (len(logits) + 1)
    inverse = 1.0
    if len(logits) > 8192:  # a sample's answer saves most passes over the whole
        inverse = _newton(logits[::16], largest[::16], float(own[::16].sum()), inverse)
    inverse = _newton(logits, largest, float(own.sum()), inverse)
    if not _LOWEST * 1.001 < inverse < _HIGHEST / 1.001:
        warnings.warn(
            f"The temperature stopped at its limit, {1 / inverse:g}. The scores say almost nothing about the labels: "
            "the model is untrained, or the labels belong to other rows.",
            stacklevel=2,
        )
    return inverse


def _below(logits: Tensor, largest: Tensor) -> Tensor:
    return (logits - largest).clamp_min_(-1e6)  # a logit of −inf would make 0 × inf


def _newton(logits: Tensor, largest: Tensor, own: float, inverse: float) -> float:
    """The NLL is convex in 1/T. Newton steps that leave the bracket, or come late, give way to bisection."""
    low, high = _LOWEST, _HIGHEST
    steps = 0
    while high > low * (1 + 1e-7):
        totals = torch.zeros(2, dtype=torch.float64, device=logits.device)
        for rows in row_blocks(logits):
            block = _below(logits[rows], largest[rows])
            weights = (block * inverse).clamp_min_(-80).exp_()  # subnormal numbers are slow
            mass = weights.sum(1).double()
            mean = weights.mul_(block).sum(1) / mass
            totals += torch.stack([mean, weights.mul_(block).sum(1) / mass - mean**2]).sum(1)
        expected, curvature = totals.tolist()
        if expected == own:
            break
        low, high = (low, inverse) if expected > own else (inverse, high)
        proposal = inverse - (expected - own) / curvature if curvature > 0 else math.inf
        if abs(proposal - inverse) < 1e-4 * inverse:  # the error after this step is about its square
            return min(max(proposal, low), high)
        steps += 1
        inverse = proposal if low < proposal < high and steps < 20 else math.sqrt(low * high)
    return inverse
