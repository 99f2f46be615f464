"""The dual focal loss with its gradient in closed form, which takes half as many operations as autograd's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F


def closed_form_applies(logits: Tensor) -> bool:
    """False under `torch.compile`, which fuses the plain formula, and under `torch.func` and forward-mode autograd."""
    if torch.compiler.is_compiling():
        return False
    return torch.func.debug_unwrap(logits) is logits and forward_ad.unpack_dual(logits).tangent is None


class DualFocal(torch.autograd.Function):
    """The mean over the kept rows of b^γ · n, where b = 1 − p_y + p_j, n = −log p_y and γ ≥ 1.

    With e = p − onehot(y) and c = γ · n · b^(γ − 1), a row's gradient on its logits is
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
