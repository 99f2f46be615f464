"""Losses that are a mean over the samples: the Brier score, and the focal loss with its variants."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional as F

from fgr_accel.losses._inputs import check_labels, checked


class RowLoss(nn.Module):
    """With a soft target, the loss is the target-weighted mean of the losses for each class as the label."""

    def __init__(self, *, ignore_index: int = -100) -> None:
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


class BrierLoss(RowLoss):
    """The Brier score as a loss: the mean of Σ_k (p_k − [y = k])².

    Args:
        ignore_index: samples with this label are left out. If all are, the loss is 0.
    """

    def _losses(self, probs: Tensor, log_own: Tensor, labels: Tensor) -> Tensor:
        return squared_error(probs, labels)


def squared_error(probs: Tensor, labels: Tensor) -> Tensor:
    """‖p − e_y‖² for each of the candidate `labels` [N, L]."""
    own = probs.gather(1, labels)
    return (probs.square().sum(1, keepdim=True) - own**2).clamp_min(0) + (1 - own) ** 2


class _Weighted(RowLoss):
    def __init__(self, gamma: float, ignore_index: int) -> None:
        super().__init__(ignore_index=ignore_index)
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
        ignore_index: samples with this label are left out. If all are, the loss is 0.
    """

    def __init__(self, gamma: float = 3.0, *, ignore_index: int = -100) -> None:
        super().__init__(gamma, ignore_index)

    def _losses(self, probs: Tensor, log_own: Tensor, labels: Tensor) -> Tensor:
        return focal(log_own, self.gamma)


class FLSD53Loss(RowLoss):
    """The focal loss with γ = 5 where p_y < 0.2, and 3 elsewhere (Mukhoti et al., NeurIPS 2020).

    Args:
        ignore_index: samples with this label are left out. If all are, the loss is 0.
    """

    def _losses(self, probs: Tensor, log_own: Tensor, labels: Tensor) -> Tensor:
        return focal(log_own, torch.where(log_own < math.log(0.2), 5, 3))


class BSCEGRALoss(_Weighted):
    """Cross-entropy, each sample's gradient scaled by ‖p − e_y‖₂^γ (Lin et al., CVPR 2025). The scale is a constant.

    Args:
        gamma: the exponent γ; 0 is cross-entropy.
        ignore_index: samples with this label are left out. If all are, the loss is 0.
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
        ignore_index: samples with this label are left out. If all are, the loss is 0.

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


class MaxEntLoss(_Weighted):
    """The focal loss, plus penalties that tie moments of the class index to the prior's and the label's.

    From Neo et al., AAAI 2024, as their code has it. Class indices count as numbers, so their order matters.

    Args:
        classes: the number of classes if they are balanced, or else the training set's count of each.
        moments: "mean" constrains E k, "variance" constrains E k², and "both" constrains E k and Var k.
        gamma: the exponent of the focal loss.
        ignore_index: samples with this label are left out. If all are, the loss is 0.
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


def closed_form_applies(logits: Tensor) -> bool:
    """False under `torch.compile`, which fuses the plain formula, and under `torch.func` and forward-mode autograd."""
    if torch.compiler.is_compiling():
        return False
    return torch.func.debug_unwrap(logits) is logits and forward_ad.unpack_dual(logits).tangent is None


class DualFocal(torch.autograd.Function):
    """The dual focal loss with its gradient in closed form, which takes half as many operations as autograd's.

    It is the mean over the kept samples of b^γ · n, where b = 1 − p_y + p_j, n = −log p_y and γ ≥ 1.
    With e = p − onehot(y) and c = γ · n · b^(γ − 1), a sample's gradient on its logits is
    (b^γ + c · (1 − b)) · e + c · p_j · (onehot(j) − onehot(y)).
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, ignore_index: int, gamma: float, formula: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """`formula` gives the same loss from the logits in plain operations. It serves second derivatives."""
        with torch.autocast(logits.device.type, enabled=False):
            log_probs = logits.log_softmax(1)
            nll = F.nll_loss(log_probs, target, ignore_index=ignore_index, reduction="none").clamp_max(1e30)[:, None]
            keep = target[:, None] != ignore_index
            labels = target[:, None] * keep
            error = log_probs.exp().scatter_(1, labels, -1.0, reduce="add")
            rival, rival_class = error.max(1, keepdim=True)  # the label's own entry is at most 0
            base = rival - error.gather(1, labels)
            # Each row's share of the mean, times b^(γ − 1). An ignored row gets its `nll`, which is 0.
            weight = torch.where(keep, base ** (gamma - 1) / keep.sum(), nll)
            weighted_nll = weight * nll
            ctx.save_for_backward(logits, labels, error, rival, rival_class, base, weight, weighted_nll)
            ctx.gamma, ctx.formula = gamma, formula
            return torch.dot(weighted_nll[:, 0], base[:, 0])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None, None]:
        """The gradient on the logits."""
        logits, labels, error, rival, rival_class, base, weight, weighted_nll = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True
            (gradient,) = torch.autograd.grad(ctx.formula(logits), logits, upstream, create_graph=True)
            return gradient, None, None, None, None
        through_base = ctx.gamma * weighted_nll
        gradient = torch.lerp(through_base, weight, base) * error
        to_rival = through_base * rival
        gradient.scatter_add_(1, rival_class, to_rival).scatter_add_(1, labels, -to_rival)
        return gradient * upstream, None, None, None, None
