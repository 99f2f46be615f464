"""Focal losses."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from fgr_accel.losses._inputs import check_standard_target, standardise


class DualFocalLoss(nn.Module):
    """The mean of −(1 − p_y + p_j)^γ · log p_y, where y is the label and j its rival (arXiv 2305.13665).

    With a soft target, the loss is the target-weighted mean of the losses for each class as the label.

    Args:
        gamma: larger values lower the model's confidence; 0 is cross-entropy. The FGR paper's 5 suits only a
            network that fits its training set almost perfectly. Choose it on validation data.
        rival: "largest" is the most probable class other than y, as in the FGR paper. "below" is the most
            probable class that is less probable than y, as in the dual focal loss's own code.
        ignore_index: rows with this label are left out. If all are, the loss is 0.
    """

    def __init__(
        self, gamma: float = 2.0, *, rival: Literal["largest", "below"] = "largest", ignore_index: int = -100
    ) -> None:
        super().__init__()
        if not 0 <= gamma < math.inf:
            raise ValueError(f"gamma must be 0 or more, got {gamma!r}.")
        if rival not in ("largest", "below"):
            raise ValueError(f'rival must be "largest" or "below", got {rival!r}.')
        self.gamma = gamma
        self.rival = rival
        self.ignore_index = ignore_index

    def extra_repr(self) -> str:
        return f"gamma={self.gamma}, rival={self.rival!r}"

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        logits, target, weight = standardise(logits, target, self.ignore_index)
        if target.is_cpu and not torch.compiler.is_compiling():
            check_standard_target(target, logits.shape[1], self.ignore_index)
        # The floor is the log of 0 for a logit of −inf, where it would otherwise make 0 × inf.
        log_probs = logits.log_softmax(1).clamp_min(-1e30)
        probs = log_probs.exp()
        log_own = log_probs if target.ndim == 2 else log_probs.gather(1, target[:, None])
        own = log_own.exp()
        # For γ < 1 the power has an infinite slope at 0.
        base = (self._rival(probs, own) - log_own.expm1()).clamp_min(1e-12)
        losses = -(base**self.gamma) * log_own
        if target.ndim == 2:
            losses = losses * target
        return (losses.sum(1) * weight).sum() / weight.sum().clamp_min(1)

    def _rival(self, probs: Tensor, own: Tensor) -> Tensor:
        """p_j for each of the candidate labels whose probabilities are the columns of `own`."""
        if self.rival == "largest":
            first, second = probs.topk(2, dim=1).values.split(1, dim=1)
            return torch.where(own >= first, second, first)
        ranked = probs.sort(dim=1).values
        below = torch.searchsorted(ranked.detach(), own.detach())
        return ranked.gather(1, (below - 1).clamp_min(0)) * (below > 0)
