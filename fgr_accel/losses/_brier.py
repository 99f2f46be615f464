"""The Brier score as a loss."""

from torch import Tensor

from fgr_accel.losses._row_mean import RowLoss


class BrierLoss(RowLoss):
    """The Brier score as a loss: the mean of Σ_k (p_k − [y = k])².

    Args:
        ignore_index: rows with this label are left out. If all are, the loss is 0.
    """

    def __init__(self, *, ignore_index: int = -100) -> None:
        super().__init__(ignore_index)

    def _losses(self, probs: Tensor, log_own: Tensor, labels: Tensor) -> Tensor:
        return squared_error(probs, labels)


def squared_error(probs: Tensor, labels: Tensor) -> Tensor:
    """‖p − e_y‖² for each of the candidate `labels` [N, L]."""
    own = probs.gather(1, labels)
    return (probs.square().sum(1, keepdim=True) - own**2).clamp_min(0) + (1 - own) ** 2
