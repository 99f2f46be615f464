"""The constraint loss on the clean rows of all processes, and its gradient on this process's logits."""

from collections.abc import Callable

import torch
from torch import Tensor

from fgr_accel.losses import SoftECE
from fgr_accel.training._projection import process_count, wide

Loss = Callable[[Tensor, Tensor], Tensor]


def value_and_slope(constraint: Loss, logits: Tensor, target: Tensor, clean: Tensor) -> tuple[Tensor, Tensor]:
    """`clean` is a mask on the CPU. Every process must call this, one without a clean row too."""
    logits = wide(logits.detach()).requires_grad_()
    with torch.enable_grad():
        if type(constraint) is SoftECE:
            sums = constraint._bin_sums(logits, target, clean.to(logits.device, non_blocking=True))
            value = constraint._from_sums(_total(sums))
        else:
            value = _mean_over_rows(constraint, logits, target, clean)
        slope = torch.autograd.grad(value, logits)[0] if value.requires_grad else torch.zeros_like(logits)
    return value.detach().nan_to_num(0, 0, 0), torch.where(slope.isfinite().all(), slope, 0)


def _mean_over_rows(constraint: Loss, logits: Tensor, target: Tensor, clean: Tensor) -> Tensor:
    """Each process's loss, weighted by its rows: the loss of the global batch if that is a mean over rows."""
    rows = clean.nonzero()[:, 0].to(logits.device, non_blocking=True)
    value = constraint(logits[rows], target[rows]) if len(rows) else logits.new_zeros(())
    if value.ndim:
        raise ValueError(f'The constraint must return a scalar, got shape {list(value.shape)}. Use reduction="mean".')
    count = (target[rows].reshape(len(rows), target[0].numel())[:, 0] != -100).sum().to(logits.dtype)
    weighted, count = _total(torch.stack([torch.where(count > 0, value * count, 0), count]))
    return weighted / count.detach().clamp_min(1)


def _total(local: Tensor) -> Tensor:
    """The sum over the processes, with a gradient to this one's share."""
    if process_count() == 1:
        return local
    total = local.detach().clone()
    torch.distributed.all_reduce(total)
    return total + (local - local.detach())
