"""The common form of the losses that are a mean over rows."""

import torch
from torch import Tensor, nn

from fgr_accel.losses._inputs import checked


class RowLoss(nn.Module):
    """With a soft target, the loss is the target-weighted mean of the losses for each class as the label."""

    def __init__(self, ignore_index: int) -> None:
        super().__init__()
        self.ignore_index = ignore_index

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        """Compute the mean loss of a batch.

        Args:
            logits: logits [N, K], or one column that scores class 1.
            target: class indices [N], or probabilities [N, K] as mixup makes them.

        Returns:
            A scalar in float32, or in float64 for float64 input.
        """
        logits, target, weight = checked(logits, target, self.ignore_index)
        # The floor is the log of 0 for a logit of −inf, where it would otherwise make 0 × inf.
        log_probs = logits.log_softmax(1).clamp_min(-1e30)
        soft = target.ndim == 2
        labels = torch.arange(logits.shape[1], device=logits.device).expand(logits.shape) if soft else target[:, None]
        losses = self._losses(log_probs.exp(), log_probs.gather(1, labels), labels)
        if soft:
            losses = losses * target
        return (losses.sum(1) * weight).sum() / weight.sum().clamp_min(1)

    def _losses(self, probs: Tensor, log_own: Tensor, labels: Tensor) -> Tensor:
        """The loss for each of the candidate `labels` [N, L], whose log-probabilities are `log_own`."""
        raise NotImplementedError
