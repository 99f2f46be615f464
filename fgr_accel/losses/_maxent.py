"""The focal loss with constraints on the moments of the predicted class index."""

from collections.abc import Sequence
from numbers import Integral
from typing import Literal

import torch
from torch import Tensor

from fgr_accel.losses._focal import _Weighted, focal


class MaxEntLoss(_Weighted):
    """The focal loss, plus penalties that tie moments of the class index to the prior's and the label's.

    From Neo et al., AAAI 2024, as their code has it. Class indices count as numbers, so their order matters.

    Args:
        classes: the number of classes if they are balanced, or else the training set's count of each.
        moments: "mean" constrains E k, "variance" constrains E k², and "both" constrains E k and Var k.
        gamma: the exponent of the focal loss.
        ignore_index: rows with this label are left out. If all are, the loss is 0.
    """

    multipliers: Tensor
    goals: Tensor

    def __init__(
        self,
        classes: int | Sequence[float] | Tensor,
        moments: Literal["mean", "variance", "both"] = "mean",
        gamma: float = 2.0,
        *,
        ignore_index: int = -100,
    ) -> None:
        super().__init__(gamma, ignore_index)
        if moments not in ("mean", "variance", "both"):
            raise ValueError(f'moments must be "mean", "variance" or "both", got {moments!r}.')
        counts = [1] * int(classes) if isinstance(classes, Integral) else classes
        prior = torch.as_tensor(counts, dtype=torch.float64, device="cpu")
        if prior.ndim != 1 or (prior > 0).sum() < 2 or not (prior.isfinite() & (prior >= 0)).all():
            raise ValueError("classes must be a number of classes, or their counts: none negative, and two above 0.")
        self.moments, prior = moments, prior / prior.sum()
        k = torch.arange(len(prior), dtype=torch.float64, device="cpu")
        mean, square = prior @ k, prior @ k**2
        centres = (mean + k) / 2
        # For each label: the functions of k that are constrained, and the values that they should have.
        if moments == "both":
            spread = (prior @ (k - centres) ** 2 + (k - centres) ** 2) / 2
            features = torch.stack([k.expand(len(k), -1), (k - centres[:, None]) ** 2], dim=2)
            targets, goals = torch.stack([centres, spread], dim=1), torch.stack([mean, square - mean**2])
        else:
            power, goal = (k, mean) if moments == "mean" else (k**2, square)
            features, targets, goals = power.expand(len(k), -1)[..., None], (goal + power[:, None]) / 2, goal[None]
        self.register_buffer("multipliers", _solve(features, targets).float(), persistent=False)
        self.register_buffer("goals", goals.float(), persistent=False)

    def _losses(self, probs: Tensor, log_own: Tensor, labels: Tensor) -> Tensor:
        if probs.shape[1] != len(self.multipliers):
            raise ValueError(f"MaxEntLoss was made for {len(self.multipliers)} classes, got {probs.shape[1]}.")
        if self.multipliers.device != probs.device:
            self.to(probs.device)
        k = torch.arange(probs.shape[1], device=probs.device, dtype=probs.dtype)
        power = 2 if self.moments == "variance" else 1
        moment, weights = (probs * k**power).sum(1, keepdim=True), self.multipliers[labels]
        penalty = weights[..., 0] * ((moment - self.goals[0]).abs() + (moment - labels**power).abs())
        if self.moments == "both":
            variance = (probs * (k - moment) ** 2).sum(1, keepdim=True)
            penalty = penalty + weights[..., 1] * ((variance - self.goals[1]).abs() + variance)
        return focal(log_own, self.gamma) + penalty


def _solve(features: Tensor, targets: Tensor) -> Tensor:
    """For each label, λ with Σ_k f_k exp(−1 − λ·f_k) = t, by Newton steps on the convex function of that gradient."""
    features = features / targets[:, None]
    multipliers = torch.zeros_like(targets)
    for _ in range(200):
        weighted = features * (-1 - features @ multipliers[..., None]).exp()
        residual = weighted.sum(1) - 1
        if residual.abs().max() < 1e-10:
            return multipliers / targets
        step = torch.linalg.solve_ex(features.mT @ weighted, residual).result
        multipliers = multipliers + step / step.norm(dim=1, keepdim=True).clamp_min(1)
    raise ValueError('MaxEnt\'s equations have no solution for these classes, as with only two. Use moments="mean".')
