"""Histogram binning."""

import warnings

import torch
from torch import Tensor

from fgr_accel.calibrators._base import Calibrator, Rows
from fgr_accel.calibrators._tensors import beside, normalise_mapped, row_blocks, widened
from fgr_accel.metrics._bins import check_bins


class HistogramBinning(Calibrator, kind="histogram"):
    """Each class's probability becomes that class's frequency in its equal-width bin; rows are then normalised.

    An empty bin gives its midpoint. It can change a prediction.

    Args:
        bins: the number of bins between 0 and 1.
    """

    frequencies: Tensor  # [bins, K]

    def __init__(self, bins: int = 15) -> None:
        check_bins(bins)
        super().__init__(bins=int(bins))

    def fit_values(self, rows: Rows) -> dict[str, Tensor | float]:
        bins, classes = self.settings["bins"], rows.logits.shape[1]
        count, hits = torch.zeros(2, bins, classes, dtype=torch.float64, device=rows.logits.device)
        for block in row_blocks(rows.logits):
            index, labels = self._bin(rows.logits[block].double().log_softmax(1)), rows.labels[block]
            count.scatter_add_(0, index, count.new_ones(index.shape))
            hits.index_put_((index.gather(1, labels[:, None])[:, 0], labels), count.new_ones(()), accumulate=True)
        if ((hits == 0) | (hits == count)).all():
            warnings.warn(
                "The calibration rows are perfectly separable, so every bin has a frequency of 0 or 1. Use more rows.",
                stacklevel=2,
            )
        midpoints = (torch.arange(bins).to(count)[:, None] + 0.5) / bins
        return {"frequencies": torch.where(count > 0, hits / count, midpoints)}

    def log_proba(self, logits: Tensor) -> Tensor:
        log_probs = widened(logits).log_softmax(1)
        mapped = beside(self.frequencies, log_probs).gather(0, self._bin(log_probs))
        return normalise_mapped(mapped, log_probs)

    def _bin(self, log_probs: Tensor) -> Tensor:
        bins = self.settings["bins"]
        edges = torch.arange(1, bins, dtype=log_probs.dtype, device=log_probs.device) / bins
        # A probability given as exactly an edge must stay in the lower bin after its trip through the logarithm.
        return torch.bucketize(log_probs.contiguous(), edges.log() + 1e-14)
