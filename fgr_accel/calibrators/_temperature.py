"""Temperature scaling, alone and in an ensemble, and the choice of no calibrator."""

import warnings
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fgr_accel._core.devices import beside
from fgr_accel.calibrators._base import Calibrator, Rows
from fgr_accel.calibrators._solvers import fit_inverse_temperature
from fgr_accel.calibrators._tensors import row_blocks
from fgr_accel.metrics import ece


class Scaled(Calibrator):
    """softmax(z / T), however T was found."""

    preserves_prediction = True
    inverse_temperature: Tensor

    @property
    def temperature(self) -> float:
        """The fitted T. Above 1, the model was too confident."""
        self.require_fitted()
        return 1 / float(self.inverse_temperature)

    def log_proba(self, logits: Tensor) -> Tensor:
        return (logits * beside(self.inverse_temperature, logits)).log_softmax(1)

    def affine(self) -> tuple[Tensor, Tensor]:
        scale = self.inverse_temperature.expand(self.num_classes or 0)
        return scale, torch.zeros_like(scale)

    def summary(self) -> str:
        return f"temperature {self.temperature:.4g}"

    def _trial(self) -> Tensor:
        if self.inverse_temperature <= 0:
            raise ValueError("its temperature is not positive")
        return super()._trial()


class TemperatureScaling(Scaled, kind="temperature"):
    """softmax(z / T). It never changes a prediction. `temperature` is the fitted T.

    If every one of the n samples is right, the NLL has no minimum. The labels are then smoothed by 1 / (n + 1).

    Args:
        objective: "nll" finds the best T from 0.001 to 1,000. "ece" takes the first best of 0.1, 0.2, ..., 10, as
            the focal-loss papers do.
        robust: minimise the objective of the worst domain, not of the pool. `fit` then needs `domains`.

    Examples:
        A model that is 98% sure, and right three times out of four:

        >>> logits, labels = torch.tensor([[4.0, 0.0]] * 4), torch.tensor([0, 0, 0, 1])
        >>> calibrator = TemperatureScaling().fit(logits, labels)
        >>> round(calibrator.temperature, 2)
        3.64
        >>> calibrator.predict_proba(logits[:1])
        tensor([[0.7500, 0.2500]])
    """

    def __init__(self, objective: Literal["nll", "ece"] = "nll", *, robust: bool = False) -> None:
        if objective not in ("nll", "ece"):
            raise ValueError(f'objective must be "nll" or "ece", got {objective!r}.')
        super().__init__(objective=objective, robust=bool(robust))
        self.needs_domains = bool(robust)

    def fit_values(self, rows: Rows) -> dict[str, Tensor | float]:
        parts = [(rows.logits, rows.labels)]
        if self.settings["robust"]:
            parts = [(rows.logits[mask], rows.labels[mask]) for mask in rows.masks()]
        if self.settings["objective"] == "ece":
            grid = [10 / step for step in range(1, 101)]
            inverse = min(grid, key=lambda inverse: _worst_ece(parts, inverse))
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

    def fit_values(self, rows: Rows) -> dict[str, Tensor | float]:
        from scipy import optimize

        logits, labels = rows.logits, rows.labels
        inverse = fit_inverse_temperature(logits, labels)
        label_probs = np.full((len(labels), 3), 1 / logits.shape[1])
        for block in row_blocks(logits):
            for column, scale in enumerate((inverse, 1)):
                losses = F.cross_entropy(logits[block].double() * scale, labels[block], reduction="none")
                label_probs[block, column] = losses.neg().exp().cpu().numpy()

        def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            mixed = label_probs @ weights
            return weights.sum() - np.log(mixed).mean(), 1 - (label_probs / mixed[:, None]).mean(0)

        # With the sum added to the loss, the minimum has a sum of 1, and bounds are the only constraint.
        options = {"ftol": 1e-15, "gtol": 1e-9}
        result = optimize.minimize(
            loss, np.array([0.9, 0.05, 0.05]), jac=True, bounds=[(1e-12, 1)] * 3, options=options
        )
        if np.abs(result.x * result.jac).max() > 1e-4:
            warnings.warn(f"The ensemble's weights did not converge ({result.message}).", stacklevel=2)
        return {"inverse_temperature": inverse, "weights": torch.from_numpy(result.x / result.x.sum())}

    def log_proba(self, logits: Tensor) -> Tensor:
        first, second, flat = beside(self.weights, logits).unbind()
        scaled = (logits * beside(self.inverse_temperature, logits)).softmax(1)
        return (first * scaled + second * logits.softmax(1) + flat / logits.shape[1]).log()

    def summary(self) -> str:
        scaled, original, uniform = self.weights.tolist()
        return (
            f"temperature {1 / float(self.inverse_temperature):.4g} with the weight {scaled:.3f}, the model's own "
            f"probabilities with {original:.3f} and the uniform distribution with {uniform:.3f}"
        )


def _worst_ece(parts: list[tuple[Tensor, Tensor]], inverse: float) -> float:
    return max(ece(logits * inverse, labels, from_logits=True) for logits, labels in parts)


def _best_for_the_worst(parts: list[tuple[Tensor, Tensor]]) -> float:
    """The 1 / T with the lowest NLL in the worst domain. That NLL is convex, with its minimum between the domains'."""
    optima = [fit_inverse_temperature(*part) for part in parts]
    if min(optima) == max(optima):
        return optima[0]
    from scipy import optimize

    def worst(inverse: float) -> float:
        return max(float(F.cross_entropy(z.double().clamp_min(-1e6) * inverse, y)) for z, y in parts)

    return float(optimize.minimize_scalar(worst, bounds=(min(optima), max(optima)), options={"xatol": 1e-8}).x)


class Uncalibrated(Scaled, kind="none"):
    """Leaves the model's probabilities as they are. It is saved and folded like any other calibrator."""

    def __init__(self) -> None:
        super().__init__()

    def fit_values(self, rows: Rows) -> dict[str, Tensor | float]:
        return {"inverse_temperature": 1.0}

    def summary(self) -> str:
        return "the model's probabilities stay as they are"
