"""Temperature scaling, alone and in an ensemble."""

import math
import warnings
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fgr_accel.calibrators._base import Calibrator, Rows
from fgr_accel.calibrators._tensors import row_blocks
from fgr_accel.metrics import ece

_LOWEST, _HIGHEST = 1e-3, 1e3


class Scaled(Calibrator):
    """softmax(z / T), however T was found."""

    preserves_prediction = True
    inverse_temperature: Tensor

    @property
    def temperature(self) -> float:
        self._require_fitted()
        return 1 / float(self.inverse_temperature)

    def _log_proba(self, logits: Tensor) -> Tensor:
        return (logits * self.inverse_temperature.to(logits)).log_softmax(1)

    def _affine(self) -> tuple[Tensor, Tensor]:
        scale = self.inverse_temperature.expand(self.num_classes or 0)
        return scale, torch.zeros_like(scale)


class TemperatureScaling(Scaled, kind="temperature"):
    """softmax(z / T). It never changes a prediction. `temperature` is the fitted T.

    If every one of the n rows is right, the NLL has no minimum. The labels are then smoothed by 1 / (n + 1).

    Args:
        objective: "nll" finds the best T from 0.001 to 1,000. "ece" takes the first best of 0.1, 0.2, ..., 10, as
            the focal-loss papers do.
        robust: minimise the objective of the worst domain, not of the pool. `fit` then needs `domains`.
    """

    def __init__(self, objective: Literal["nll", "ece"] = "nll", *, robust: bool = False) -> None:
        if objective not in ("nll", "ece"):
            raise ValueError(f'objective must be "nll" or "ece", got {objective!r}.')
        super().__init__(objective=objective, robust=bool(robust))

    def _fit(self, rows: Rows) -> dict[str, Tensor | float]:
        parts = [(rows.logits, rows.labels)]
        if self.settings["robust"]:
            parts = [(rows.logits[mask], rows.labels[mask]) for mask in rows.masks()]
        if self.settings["objective"] == "ece":
            grid = [10 / step for step in range(1, 101)]
            inverse = min(grid, key=lambda b: max(ece(z * b, y, from_logits=True) for z, y in parts))
        else:
            inverse = _best_for_the_worst(parts)
        return {"inverse_temperature": inverse}


class EnsembleTemperature(Calibrator, kind="ensemble_temperature"):
    """A mixture of softmax(z / T), softmax(z) and the uniform distribution (Zhang et al., arXiv 2003.07329).

    T and then the three `weights` minimise the NLL. It never changes a prediction.
    """

    preserves_prediction = True
    inverse_temperature: Tensor
    weights: Tensor

    def __init__(self) -> None:
        super().__init__()

    def _fit(self, rows: Rows) -> dict[str, Tensor | float]:
        from scipy import optimize

        logits, labels = rows.logits, rows.labels
        inverse = fit_inverse_temperature(logits, labels)
        own = np.full((len(labels), 3), 1 / logits.shape[1])
        for block in row_blocks(logits):
            for column, scale in enumerate((inverse, 1)):
                losses = F.cross_entropy(logits[block].double() * scale, labels[block], reduction="none")
                own[block, column] = losses.neg().exp().cpu().numpy()

        def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            mixed = own @ weights
            return weights.sum() - np.log(mixed).mean(), 1 - (own / mixed[:, None]).mean(0)

        # With the sum added to the loss, the minimum has a sum of 1, and bounds are the only constraint.
        options = {"ftol": 1e-15, "gtol": 1e-9}
        result = optimize.minimize(
            loss, np.array([0.9, 0.05, 0.05]), jac=True, bounds=[(1e-12, 1)] * 3, options=options
        )
        if np.abs(result.x * result.jac).max() > 1e-4:
            warnings.warn(f"The ensemble's weights did not converge ({result.message}).", stacklevel=2)
        return {"inverse_temperature": inverse, "weights": torch.from_numpy(result.x / result.x.sum())}

    def _log_proba(self, logits: Tensor) -> Tensor:
        first, second, flat = self.weights.to(logits).unbind()
        scaled = (logits * self.inverse_temperature.to(logits)).softmax(1)
        return (first * scaled + second * logits.softmax(1) + flat / logits.shape[1]).log()


def _best_for_the_worst(parts: list[tuple[Tensor, Tensor]]) -> float:
    """The largest of convex functions is convex, and its minimum lies among theirs."""
    optima = [fit_inverse_temperature(*part) for part in parts]
    if min(optima) == max(optima):
        return optima[0]
    from scipy import optimize

    def worst(inverse: float) -> float:
        return max(float(F.cross_entropy(z.double().clamp_min(-1e6) * inverse, y)) for z, y in parts)

    return float(optimize.minimize_scalar(worst, bounds=(min(optima), max(optima)), options={"xatol": 1e-8}).x)


def fit_inverse_temperature(logits: Tensor, labels: Tensor) -> float:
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
