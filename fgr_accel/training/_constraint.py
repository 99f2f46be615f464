"""The constraint losses on the clean samples of all processes, and their gradients on this process's logits."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fgr_accel._core.devices import at_least_float32, to_device
from fgr_accel.losses import CLOvE, DeepCORAL, IRMv1, SoftECE
from fgr_accel.losses._inputs import check_label_targets, checked
from fgr_accel.losses._soft_ece import SoftBins
from fgr_accel.training._distributed import sum_each_over_processes

Loss = Callable[[Tensor, Tensor], Tensor]


class Rows(NamedTuple):
    """One batch, cut off from the autograd graph."""

    logits: Tensor
    target: Tensor
    clean: np.ndarray
    domains: Tensor | None


class Constraints:
    """Each of the losses, on each of `domains` domains or on the whole batch. There are `count` in all."""

    def __init__(
        self, given: Loss | Sequence[Loss] | None, domains: int | None, criterion: Loss | None, multilabel: bool = False
    ) -> None:
        if given is None:
            given = SoftECE(task="multilabel" if multilabel else "multiclass")
        self._losses: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if isinstance(criterion, type) or any(isinstance(loss, type) or not callable(loss) for loss in self._losses):
            raise TypeError("A loss must be an instance or a function, not a class. Add parentheses: SoftECE().")
        if any(isinstance(loss, CLOvE | DeepCORAL | IRMv1) for loss in self._losses):
            raise TypeError(
                "A penalty over domains is added to the main loss. For a constraint in each, set num_domains."
            )
        if any(isinstance(loss, SoftECE) and (loss.task == "multilabel") != multilabel for loss in self._losses):
            raise ValueError('Give task="multilabel" to both the rectifier and its SoftECE, or to neither.')
        self._check_target = check_label_targets if multilabel else partial(checked, wait=True)
        self.domains, self.count = domains, len(self._losses) * (1 if domains is None else domains)
        self.name = "soft_ece" if all(isinstance(loss, SoftECE) for loss in self._losses) else "constraint"
        self._ignore_index = getattr(criterion, "ignore_index", -100)
        self._checked_first_batch = False

    def take_domains(self, keywords: dict[str, Any], criterion: Any) -> Any:
        """Remove `domains` from the keywords of a call, unless they are meant for the criterion."""
        if self.domains is not None:
            return keywords.pop("domains", None)
        if "domains" in keywords and not _accepts_domains(criterion):
            raise TypeError("To pass domains=, give their number when attaching: GradientRectifier(num_domains=...).")
        return None

    def rows(self, logits: Tensor, target: Tensor, clean: np.ndarray | None, domains: Any) -> Rows | None:
        """Check a batch. Only the first has its values read from the device. Returns None if `clean` is None."""
        if self._ignore_index != -100 and not target.is_floating_point():
            target = target.long().masked_fill(target == self._ignore_index, -100)
        domains = None if self.domains is None else self._checked_domains(domains, self.domains, len(logits))
        if not self._checked_first_batch:
            self._check_target(logits.detach(), target, -100)
            self._checked_first_batch = True
        return None if clean is None else Rows(logits.detach(), target, clean, domains)

    def _checked_domains(self, domains: Any, count: int, rows: int) -> Tensor:
        expected = f"each sample's domain as a number from 0 to {count - 1}"
        if domains is None:
            raise ValueError(
                f"With num_domains, pass {expected}: criterion(logits, target, domains=...). A Trainer "
                "needs such numbers in the column `domain`, and remove_unused_columns=False."
            )
        if not isinstance(domains, Tensor) or domains.shape != (rows,) or domains.is_floating_point():
            raise ValueError(f"domains must be a tensor with {expected}.")
        if (domains.is_cpu or not self._checked_first_batch) and not 0 <= domains.min() <= domains.max() < count:
            raise ValueError(f"domains must hold {expected}, but runs from {domains.min()} to {domains.max()}.")
        return domains

    def values_and_gradients(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The values [M], and the gradients [M, *logits.shape]. Every process must call this, clean samples or none."""
        masks = torch.from_numpy(rows.clean)[None]
        if rows.domains is not None:
            numbers = torch.arange(self.domains or 0, device=rows.domains.device)[:, None]
            masks = to_device(masks, rows.domains.device) & (rows.domains == numbers)
        terms = [
            (SoftBins if type(loss) is SoftECE else _RowMean)(loss, rows.logits, rows.target, masks)
            for loss in self._losses
        ]
        totals = sum_each_over_processes([term.sums for term in terms])
        results = [term.values_and_gradients(total) for term, total in zip(terms, totals, strict=True)]
        if len(results) == 1:
            return results[0]
        values, gradients = zip(*results, strict=True)
        return torch.cat(values), torch.cat(gradients)


class _RowMean:
    """Any loss, taken as a mean over samples, with the interface of `SoftBins`."""

    def __init__(self, loss: Loss, logits: Tensor, target: Tensor, masks: Tensor) -> None:
        self._logits = at_least_float32(logits).detach().requires_grad_()
        with torch.enable_grad():
            self._parts = [self._sum_and_count(loss, target, mask) for mask in masks]
        self.sums = torch.stack([torch.stack(part) for part in self._parts])

    def _sum_and_count(self, loss: Loss, target: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._logits
        rows = to_device(mask.nonzero()[:, 0], logits.device)
        value = loss(logits[rows], target[rows]) if len(rows) else logits.new_zeros(())
        if value.ndim:
            raise ValueError(
                f'The constraint must return a scalar, got shape {list(value.shape)}. Use reduction="mean".'
            )
        count = (target[rows].reshape(len(rows), target[0].numel()) != -100).any(1).sum().to(logits.dtype)
        return torch.where(count > 0, value * count, 0), count

    def values_and_gradients(self, totals: Tensor) -> tuple[Tensor, Tensor]:
        counts = totals[:, 1].clamp_min(1)
        gradients = []
        for (part, _), count in zip(self._parts, counts, strict=True):
            if part.requires_grad:
                (gradient,) = torch.autograd.grad(part, self._logits, 1 / count, retain_graph=True)
                gradients.append(torch.where(gradient.isfinite().all(), gradient, 0))
            else:
                gradients.append(torch.zeros_like(self._logits))
        return (totals[:, 0] / counts).nan_to_num(0, 0, 0), torch.stack(gradients)


def _accepts_domains(criterion: Any) -> bool:
    parameters = inspect.signature(criterion.forward if isinstance(criterion, nn.Module) else criterion).parameters
    return "domains" in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
