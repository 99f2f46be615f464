"""Minimises the NLL: over a temperature by Newton's method, and over a linear map by preconditioned L-BFGS."""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fgr_accel.calibrators._tensors import row_blocks

_LOWEST, _HIGHEST = 1e-3, 1e3
MAX_ITERATIONS = 2000
_TOLERANCE = 1e-6


def fit_inverse_temperature(logits: Tensor, labels: Tensor) -> float:
    """The 1 / T that minimises the NLL of `logits` [N, K] for `labels` [N]."""
    largest = logits.amax(1, keepdim=True)
    own = _below(logits.gather(1, labels[:, None]), largest).double()[:, 0]
    if not own.any():
        warnings.warn(
            "Every calibration sample is classified correctly, so the data cannot show how confident the model should "
            "be. The labels were smoothed to keep the fit finite. Use more samples, and none from training.",
            stacklevel=2,
        )
        own = torch.cat([_below(logits[rows], largest[rows]).mean(1) for rows in row_blocks(logits)])
        own = own.double() / (len(logits) + 1)
    inverse = 1.0
    if len(logits) > 8192:  # a subset's answer saves most passes over the whole
        inverse = _newton(logits[::16], largest[::16], float(own[::16].sum()), inverse)
    inverse = _newton(logits, largest, float(own.sum()), inverse)
    if not _LOWEST * 1.001 < inverse < _HIGHEST / 1.001:
        warnings.warn(
            f"The temperature stopped at its limit, {1 / inverse:g}. The scores say almost nothing about the labels: "
            "the model is untrained, or the labels belong to other samples.",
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


class Solution(NamedTuple):
    parameters: Tensor
    converged: bool
    separated: bool  # some samples or classes can be fitted with certainty, so without a ridge there is no minimum


def scores(features: Tensor, parameters: Tensor) -> Tensor:
    """`parameters` has a row for each class, with its bias last: [K, 2] scales its own feature, [K, K + 1] all."""
    if parameters.shape[1] == 2:
        return torch.addcmul(parameters[:, 1].contiguous(), features, parameters[:, 0].contiguous())
    return torch.addmm(parameters[:, -1], features, parameters[:, :-1].T)


def solve(features: Tensor, labels: Tensor, start: Tensor, ridge: Tensor) -> Solution:
    """Minimise the mean NLL plus Σ ridge × (parameters − start)²."""
    from scipy import optimize

    stretch = _preconditioner(features, start, ridge)

    def parameters_at(point: np.ndarray) -> Tensor:
        return start + stretch(torch.from_numpy(point).to(start.device).view_as(start))

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = parameters_at(point)
        nll, gradient = _nll(features, labels, parameters)
        offset = parameters - start
        return float(nll + (ridge * offset**2).sum()), stretch(gradient + 2 * ridge * offset).cpu().numpy().ravel()

    def stop_if_separated(intermediate_result: optimize.OptimizeResult) -> None:
        if intermediate_result.fun < separation:
            raise StopIteration

    # Below this the summed loss is under ln 2, so every sample is on the right side.
    separation = 0.69 / len(labels) if not ridge.any() else 0
    options = {"maxiter": MAX_ITERATIONS, "gtol": _TOLERANCE, "ftol": 1e-13, "maxcor": 20}
    result = optimize.minimize(
        objective, np.zeros(start.numel()), jac=True, method="L-BFGS-B", callback=stop_if_separated, options=options
    )
    converged = bool(np.abs(result.jac).max() <= 100 * _TOLERANCE)
    parameters = parameters_at(result.x)
    # Where only some classes separate, the loss stays up, but their logits run away until the gradient underflows.
    ran_away = not ridge.any() and _spread(features, parameters) > 100 + 2 * _spread(features, start)
    return Solution(parameters, converged, bool(result.fun < separation) or ran_away)


def _spread(features: Tensor, parameters: Tensor) -> float:
    extremes = (scores(features[rows].double(), parameters).aminmax(dim=1) for rows in row_blocks(features))
    return max(float((high - low).max()) for low, high in extremes)


def _nll(features: Tensor, labels: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
    total, gradient = parameters.new_zeros(()), torch.zeros_like(parameters)
    for rows in row_blocks(features):
        block, targets = features[rows].double(), labels[rows, None]
        logits = scores(block, parameters)
        logits -= logits.amax(1, keepdim=True)
        total -= logits.gather(1, targets).sum()
        mass = logits.clamp_min_(-600).exp_().sum(1, keepdim=True)  # subnormal numbers are slow
        total += mass.log().sum()
        logit_gradient = logits.div_(mass).scatter_add_(1, targets, -torch.ones_like(mass))
        gradient[:, -1] += logit_gradient.sum(0)
        if parameters.shape[1] == 2:
            gradient[:, 0] += logit_gradient.mul_(block).sum(0)
        else:
            gradient[:, :-1] += logit_gradient.T @ block
    return total / len(labels), gradient / len(labels)


def _preconditioner(features: Tensor, start: Tensor, ridge: Tensor) -> Callable[[Tensor], Tensor]:
    """The inverse root of each class's block of the Hessian at the start, as a symmetric map on parameters.

    Past 128 classes full blocks would not fit in memory, and one block, their mean, serves all.
    """
    classes, width = start.shape
    shared = width > 129
    blocks = start.new_zeros(1 if shared else classes, width, width)
    sample = features[:: max(1, len(features) // (20 * max(classes, 250)))]
    for rows in row_blocks(sample):
        block = sample[rows].double()
        probs = scores(block, start).softmax(1)
        weight = probs * (1 - probs)
        weight = (weight + 0.01 * weight.mean() + 1e-9) / len(sample)  # the fit moves, so no sample counts for nothing
        if width == 2:
            moments = [(weight * block**power).sum(0) for power in (2, 1, 1, 0)]
            blocks += torch.stack(moments, 1).view(classes, 2, 2)
        else:
            block = torch.nn.functional.pad(block, (0, 1), value=1)
            for index, column in enumerate((weight.mean(1, keepdim=True) if shared else weight).T):
                blocks[index] += (block * column[:, None]).T @ block
    values, vectors = torch.linalg.eigh(
        blocks + torch.diag_embed(2 * (ridge.mean(0, keepdim=True) if shared else ridge))
    )
    # Logits that sum to a constant leave a direction with next to no curvature, which only fits rounding error.
    roots = vectors * (values + 1e-9 * values[:, -1:]).rsqrt()[:, None] @ vectors.mT
    return (lambda step: step @ roots[0]) if shared else (lambda step: (roots @ step[:, :, None])[:, :, 0])
