"""Cross-entropy with each row weighted by how wrong it is."""

import math
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from fgr_accel.losses._brier import squared_error
from fgr_accel.losses._dual_focal_gradient import DualFocal, closed_form_applies
from fgr_accel.losses._inputs import check_labels
from fgr_accel.losses._row_mean import RowLoss


class _Weighted(RowLoss):
    def __init__(self, gamma: float, ignore_index: int) -> None:
        super().__init__(ignore_index)
        if not 0 <= gamma < math.inf:
            raise ValueError(f"gamma must be 0 or more, got {gamma!r}.")
        self.gamma = gamma

    def extra_repr(self) -> str:
        return f"gamma={self.gamma}"


def focal(log_own: Tensor, gamma: Tensor | float, rival: Tensor | float = 0) -> Tensor:
    """−(1 − p_y + rival)^γ · log p_y, from `log_own`, which is log p_y."""
    # For γ < 1 the power has an infinite derivative at 0.
    return -((rival - log_own.expm1()).clamp_min(1e-12) ** gamma) * log_own


class FocalLoss(_Weighted):
    """The mean of −(1 − p_y)^γ · log p_y.

    Args:
        gamma: the exponent γ. Larger values lower the model's confidence; 0 is cross-entropy.
        ignore_index: rows with this label are left out. If all are, the loss is 0.
    """

    def __init__(self, gamma: float = 3.0, *, ignore_index: int = -100) -> None:
        super().__init__(gamma, ignore_index)

    def _losses(self, probs: Tensor, log_own: Tensor, labels: Tensor) -> Tensor:
        return focal(log_own, self.gamma)


class FLSD53Loss(RowLoss):
    """The focal loss with γ = 5 where p_y < 0.2, and 3 elsewhere (Mukhoti et al., NeurIPS 2020).

    Args:
        ignore_index: rows with this label are left out. If all are, the loss is 0.
    """

    def __init__(self, *, ignore_index: int = -100) -> None:
        super().__init__(ignore_index)

    def _losses(self, probs: Tensor, log_own: Tensor, labels: Tensor) -> Tensor:
        return focal(log_own, torch.where(log_own < math.log(0.2), 5, 3))


class BSCEGRALoss(_Weighted):
    """Cross-entropy, each row's gradient scaled by ‖p − e_y‖₂^γ (Lin et al., CVPR 2025). The scale is a constant.

    Args:
        gamma: the exponent γ; 0 is cross-entropy.
        ignore_index: rows with this label are left out. If all are, the loss is 0.
    """

    def __init__(self, gamma: float = 4.0, *, ignore_index: int = -100) -> None:
        super().__init__(gamma, ignore_index)

    def _losses(self, probs: Tensor, log_own: Tensor, labels: Tensor) -> Tensor:
        return -(squared_error(probs, labels).detach() ** (self.gamma / 2)) * log_own


class DualFocalLoss(_Weighted):
    """The mean of −(1 − p_y + p_j)^γ · log p_y, where y is the label and j its rival (arXiv 2305.13665).

    With a soft target, the loss is the target-weighted mean of the losses for each class as the label.

    Args:
        gamma: larger values lower the model's confidence; 0 is cross-entropy. The FGR paper's 5 suits only a network
            that fits its training set almost perfectly. Choose it on validation data.
        rival: "largest" is the most probable class other than y, as in the FGR paper. "below" is the most probable
            class that is less probable than y, as in the dual focal loss's own code.
        ignore_index: rows with this label are left out. If all are, the loss is 0.

    Examples:
        >>> from fgr_accel.losses import DualFocalLoss
        >>> logits = torch.tensor([[0.2, 0.7, 0.1]]).log()
        >>> DualFocalLoss(gamma=2)(logits, torch.tensor([0]))  # (1 − 0.2 + 0.7)² × −log 0.2
        tensor(3.6212)
    """

    def __init__(
        self, gamma: float = 2.0, *, rival: Literal["largest", "below"] = "largest", ignore_index: int = -100
    ) -> None:
        super().__init__(gamma, ignore_index)
        if rival not in ("largest", "below"):
            raise ValueError(f'rival must be "largest" or "below", got {rival!r}.')
        self.rival = rival

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        """Compute the mean loss of a batch.

        Args:
            logits: logits [N, K], or one column that scores class 1.
            target: class indices [N], or probabilities [N, K] as mixup makes them.

        Returns:
            A scalar in float32, or in float64 for float64 input.
        """
        hard_labels = logits.ndim == 2 and target.shape == logits.shape[:1] and target.dtype == torch.int64
        usual = hard_labels and logits.shape[1] > 1 and self.rival == "largest" and self.gamma >= 1
        if not (usual and closed_form_applies(logits) and closed_form_applies(target)):
            return super().forward(logits, target)
        if target.is_cpu:
            check_labels(target, logits.shape[1], self.ignore_index)
        if logits.dtype != torch.float64:
            logits = logits.float()
        return DualFocal.apply(logits, target, self.ignore_index, self.gamma, partial(super().forward, target=target))

    def _losses(self, probs: Tensor, log_own: Tensor, labels: Tensor) -> Tensor:
        return focal(log_own, self.gamma, self._rival(probs, probs.gather(1, labels)))

    def _rival(self, probs: Tensor, own: Tensor) -> Tensor:
        """p_j for each of the candidate labels whose probabilities are the columns of `own`."""
        if self.rival == "largest":
            first, second = probs.topk(2, dim=1).values.split(1, dim=1)
            return torch.where(own >= first, second, first)
        ranked = probs.sort(dim=1).values
        below = torch.searchsorted(ranked.detach(), own.detach())
        return ranked.gather(1, (below - 1).clamp_min(0)) * (below > 0)
