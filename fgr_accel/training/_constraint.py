"""The constraint losses on the clean rows of all processes, and their gradients on this process's logits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fgr_accel.losses import CLOvE, DeepCORAL, IRMv1, SoftECE
from fgr_accel.training._distributed import process_count
from fgr_accel.training._projection import MOST_CONSTRAINTS, wide

Loss = Callable[[Tensor, Tensor], Tensor]


class Constraints:
    """Each of the losses, on each of `domains` domains or on the whole batch."""

    def __init__(self, given: Loss | Sequence[Loss] | None, domains: int | None) -> None:
        self.losses = [SoftECE()] if given is None else list(given) if isinstance(given, list | tuple) else [given]
        if any(isinstance(loss, type) or not callable(loss) for loss in self.losses):
            raise TypeError("A loss must be an instance or a function, not a class. Add parentheses: SoftECE().")
        if any(isinstance(loss, CLOvE | DeepCORAL | IRMv1) for loss in self.losses):
            raise TypeError(
                "A penalty over domains is added to the main loss. For a constraint in each, set num_domains."
            )
        self.domains, self.count = domains, len(self.losses) * (1 if domains is None else domains)
        if not 1 <= self.count <= MOST_CONSTRAINTS:
            raise ValueError(
                f"The rectifier takes 1 to {MOST_CONSTRAINTS} constraints, counting each domain's; got {self.count}. "
                "Merge domains into larger groups."
            )

    def check_domains(self, domains: object, rows: int, values: bool) -> Tensor | None:
        """`values` reads from the device."""
        if self.domains is None:
            return None
        expected = f"each row's domain as a number from 0 to {self.domains - 1}"
        if domains is None:
            raise ValueError(
                f"With num_domains, pass {expected}: criterion(logits, target, domains=...). A Trainer "
                "needs such numbers in the column `domain`, and remove_unused_columns=False."
            )
        if not isinstance(domains, Tensor) or domains.shape != (rows,) or domains.is_floating_point():
            raise ValueError(f"domains must be a tensor with {expected}.")
        if (values or domains.is_cpu) and not 0 <= domains.min() <= domains.max() < self.domains:
            raise ValueError(f"domains must hold {expected}, but runs from {domains.min()} to {domains.max()}.")
        return domains

    def values_and_slopes(
        self, logits: Tensor, target: Tensor, clean: Tensor, domains: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """[M] and [M, *logits.shape]. `clean` is on the CPU. Every process must call this, clean rows or none."""
        logits = wide(logits.detach()).requires_grad_()
        masks = [clean]
        if domains is not None:
            masks = [clean.to(domains.device, non_blocking=True) & (domains == d) for d in range(self.domains or 0)]
        cases = [(loss, mask) for loss in self.losses for mask in masks]
        with torch.enable_grad():
            shares = [_share(loss, logits, target, mask) for loss, mask in cases]  # type: ignore[arg-type]
            totals = _total(torch.cat([share.flatten() for share in shares])).split([s.numel() for s in shares])
            values, slopes = [], []
            for (loss, _), share, total in zip(cases, shares, totals, strict=True):
                if type(loss) is SoftECE:
                    value = loss._from_sums(total.view(share.shape))
                else:
                    value = total[0] / total[1].detach().clamp_min(1)
                slope = (
                    torch.autograd.grad(value, logits, retain_graph=True)[0]
                    if value.requires_grad
                    else torch.zeros_like(logits)
                )
                values.append(value.detach().nan_to_num(0, 0, 0))
                slopes.append(torch.where(slope.isfinite().all(), slope, 0))
        return torch.stack(values), torch.stack(slopes)


def _share(loss: Loss, logits: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """What adds up over the processes: Soft-ECE's bin sums, or any other loss times its rows, and their count."""
    if type(loss) is SoftECE:
        return loss._bin_sums(logits, target, mask.to(logits.device, non_blocking=True))
    rows = mask.nonzero()[:, 0].to(logits.device, non_blocking=True)
    value = loss(logits[rows], target[rows]) if len(rows) else logits.new_zeros(())
    if value.ndim:
        raise ValueError(f'The constraint must return a scalar, got shape {list(value.shape)}. Use reduction="mean".')
    count = (target[rows].reshape(len(rows), target[0].numel())[:, 0] != -100).sum().to(logits.dtype)
    return torch.stack([torch.where(count > 0, value * count, 0), count])


def _total(local: Tensor) -> Tensor:
    """The sum over the processes, with a gradient to this one's share."""
    if process_count() == 1:
        return local
    total = local.detach().clone()
    torch.distributed.all_reduce(total)
    return total + (local - local.detach())
