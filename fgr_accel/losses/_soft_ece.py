"""A differentiable calibration error."""

from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor, nn

from fgr_accel._core.devices import to_device
from fgr_accel.losses._inputs import check_label_targets, checked, label_targets, standardise, top_label

_EMPTY_BIN = 1e-8  # added to each bin's mass


class SoftECE(nn.Module):
    """The L2 calibration error over soft bins (Karandikar et al., arXiv 2108.00106), with FGR's settings.

    A sample with confidence c belongs to the bin centred at u with a weight proportional to exp(−(c − u)² / t).
    The centres run from 0 to 1 inclusive. The kernel is wide, so the value is not comparable with `ece`.
    A soft target counts as its most probable class. Where the error is 0, so is its gradient.

    Args:
        bins: the number of centres.
        temperature: t above.
        ignore_index: samples with this label are left out.
        task: with "multilabel", each sigmoid is a confidence, and its target says how far it is right. All labels
            share the bins, since a batch has too few positives of any one.

    Examples:
        >>> SoftECE()(torch.tensor([[0.9, 0.1], [0.9, 0.1]]).log(), torch.tensor([0, 1]))  # 90% sure, 50% right
        tensor(0.4000)
    """

    def __init__(
        self,
        bins: int = 15,
        temperature: float = 0.1,
        *,
        ignore_index: int = -100,
        task: Literal["multiclass", "multilabel"] = "multiclass",
    ) -> None:
        super().__init__()
        if bins < 1 or not temperature > 0:
            raise ValueError(f"bins and temperature must be positive, got {bins!r} and {temperature!r}.")
        if task not in ("multiclass", "multilabel"):
            raise ValueError(f'task must be "multiclass" or "multilabel", got {task!r}.')
        self.task = task
        self.bins = bins
        self.temperature = temperature
        self.ignore_index = ignore_index

    def extra_repr(self) -> str:
        return f"bins={self.bins}, temperature={self.temperature}"

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            logits: [N, K], or one column that scores class 1.
            target: class indices [N], or probabilities [N, K]. For a multi-label task, [N, K] in [0, 1].

        Returns:
            A scalar.
        """
        if self.task == "multilabel":
            if target.is_cpu and not torch.compiler.is_compiling():
                check_label_targets(logits, target, self.ignore_index)
            logits, target, weight = (part.flatten() for part in label_targets(logits, target, self.ignore_index))
            confidence, correct = logits.sigmoid()[:, None], target[:, None]
        else:
            logits, target, weight = checked(logits, target, self.ignore_index)
            confidence, correct = (column[:, None] for column in top_label(logits, target))
        centres = torch.linspace(0, 1, self.bins, dtype=logits.dtype, device=logits.device)
        share = (-((confidence - centres) ** 2) / self.temperature).softmax(1) * weight[:, None]
        mass, gap = share.sum(0), (share * (correct - confidence)).sum(0)
        squared = (gap**2 / (mass + _EMPTY_BIN)).sum() / mass.sum().detach().clamp_min(1)
        floor = torch.finfo(squared.dtype).tiny  # the root has an infinite derivative at 0
        return squared.clamp_min(floor).sqrt() * (squared > floor)


class SoftBins:
    """`SoftECE` on M subsets of a batch, with its gradient in closed form. That takes half the kernels of autograd.

    `sums` [M, 2, bins] holds each bin's mass and its summed correctness − confidence. Unlike the loss, these add up
    over processes.
    """

    def __init__(self, loss: SoftECE, logits: Tensor, target: Tensor, masks: Tensor) -> None:
        self._shape, self._multilabel = logits.shape, loss.task == "multilabel"
        masks = to_device(masks, logits.device)
        if self._multilabel:  # each score is a row of its own
            logits, target, weight = label_targets(logits, target, loss.ignore_index)
            self._weights = (masks[:, :, None] * weight).flatten(1)
            self._confidence = logits.sigmoid().reshape(-1, 1)
            self._error = target.reshape(-1, 1) - self._confidence
        else:
            logits, target, weight = standardise(logits, target, loss.ignore_index)
            self._weights = masks * weight  # [M, N]
            self._probabilities = logits.softmax(1)
            self._confidence, self._prediction = self._probabilities.max(1, keepdim=True)
            labels = target.argmax(1) if target.ndim == 2 else target
            self._error = (self._prediction == labels[:, None]).to(logits.dtype).sub_(self._confidence)
        # Of −(c − u)² / t, only the terms in the centre u matter to the softmax: they are a line in c.
        intercepts, self._rates = _lines(loss.bins, loss.temperature, logits.dtype, logits.device)
        self._share = torch.addcmul(intercepts, self._confidence, self._rates).softmax(1)  # [N, bins]
        self.sums = torch.stack([self._weights, self._weights * self._error.T], dim=1) @ self._share

    def values_and_gradients(self, totals: Tensor) -> tuple[Tensor, Tensor]:
        """The losses [M], and their gradients [M, *logits.shape], given the `sums` over all processes.

        With r = gap / mass in each bin and n samples, the loss is L = √(Σ r·gap / n). A sample with the error e and the
        shares s, whose logarithms grow with its confidence at the rates a − s·a, has the derivative
        dL/dc = Σ s·r·((a − s·a)(e − r/2) − 1) / (n·L).
        """
        mass, gap = totals.split(1, dim=1)
        ratio = gap / (mass + _EMPTY_BIN)
        count = mass.sum(2, keepdim=True).clamp_min_(1)
        values = (ratio @ gap.mT).div_(count).sqrt_()
        growth = self._rates - self._share @ self._rates[:, None]
        terms = torch.addcmul(self._share, self._error.sub(ratio, alpha=0.5).mul_(growth), self._share, value=-1)
        derivative = (terms @ ratio.mT).mul_(self._weights[..., None]).div_(count.mul_(values))
        # That is −dL/dc, and the derivative of c by the logits is −c·(probabilities − one-hot prediction).
        if self._multilabel:
            away_from_top = self._confidence - 1
        else:
            away_from_top = self._probabilities.scatter(1, self._prediction, -1, reduce="add")
        gradients = (derivative.mul_(self._confidence) * away_from_top).nan_to_num_(0, 0, 0)
        if not self._multilabel and self._shape != self._probabilities.shape:  # one logit, which is that of class 1
            gradients = gradients[..., 1]
        return values.flatten().nan_to_num_(0, 0, 0), gradients.reshape(-1, *self._shape)


@lru_cache(16)
def _lines(bins: int, temperature: float, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    centres = torch.linspace(0, 1, bins, dtype=dtype, device=device)
    return -(centres**2) / temperature, 2 * centres / temperature
