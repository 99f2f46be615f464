"""A differentiable calibration error."""

import torch
from torch import Tensor, nn

from fgr_accel.losses._inputs import checked, top_label


class SoftECE(nn.Module):
    """The L2 calibration error over soft bins (Karandikar et al., arXiv 2108.00106), with FGR's settings.

    A row with confidence c belongs to the bin centred at u with a weight proportional to exp(−(c − u)² / t).
    The centres run from 0 to 1 inclusive. The kernel is wide, so the value is not comparable with `ece`.
    A soft target counts as its most probable class. Where the error is 0, so is its gradient.

    Args:
        bins: the number of centres.
        temperature: t above.
        ignore_index: rows with this label are left out.
    """

    def __init__(self, bins: int = 15, temperature: float = 0.1, *, ignore_index: int = -100) -> None:
        super().__init__()
        if bins < 1 or not temperature > 0:
            raise ValueError(f"bins and temperature must be positive, got {bins!r} and {temperature!r}.")
        self.bins = bins
        self.temperature = temperature
        self.ignore_index = ignore_index

    def extra_repr(self) -> str:
        return f"bins={self.bins}, temperature={self.temperature}"

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return self._from_sums(self._bin_sums(logits, target))

    def _bin_sums(self, logits: Tensor, target: Tensor, rows: Tensor | None = None) -> Tensor:
        """Each bin's mass and its summed correctness − confidence, [2, bins], over the rows where `rows` is true.

        Unlike the loss, these add up over processes.
        """
        logits, target, weight = checked(logits, target, self.ignore_index)
        if rows is not None:
            weight = weight * rows
        confidence, correct = (column[:, None] for column in top_label(logits, target))
        centres = torch.linspace(0, 1, self.bins, dtype=logits.dtype, device=logits.device)
        share = (-((confidence - centres) ** 2) / self.temperature).softmax(1) * weight[:, None]
        return torch.stack([share.sum(0), (share * (correct - confidence)).sum(0)])

    def _from_sums(self, sums: Tensor) -> Tensor:
        mass, gap = sums
        squared = (gap**2 / (mass + 1e-8)).sum() / mass.sum().detach().clamp_min(1)
        floor = torch.finfo(squared.dtype).tiny  # the root has an infinite slope at 0
        return squared.clamp_min(floor).sqrt() * (squared > floor)
