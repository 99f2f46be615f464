"""Penalties to add to a main loss: on one batch, or over the training domains on the samples of all processes."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed as dist, nn

from fgr_accel._core.devices import at_least_float32, to_device
from fgr_accel.losses._inputs import checked, top_label


class MMCEPenalty(nn.Module):
    """Maximum mean calibration error (Kumar et al., ICML 2018). Add a multiple of it to a main loss.

    It is the root of Σ_ij v_i v_j exp(−|c_i − c_j| / 0.4), where c is the confidence and v is (correctness − c) / N.
    A soft target counts as its most probable class.

    Args:
        weighted: divide v by the count of right or of wrong samples in place of N, so that the two groups have an equal
            say. The penalty is then 0 if either is empty. The authors' code and the FGR code each compute another
            quantity under this name, so their multiples do not carry over.
        ignore_index: samples with this label are left out.
    """

    def __init__(self, *, weighted: bool = False, ignore_index: int = -100) -> None:
        super().__init__()
        self.weighted, self.ignore_index = weighted, ignore_index

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        """Compute the penalty of a batch. Time and memory grow as N².

        Args:
            logits: logits [N, K], or one column that scores class 1.
            target: class indices [N], or probabilities [N, K] as mixup makes them.

        Returns:
            A scalar in float32, or in float64 for float64 input.
        """
        logits, target, weight = checked(logits, target, self.ignore_index)
        confidence, correct = top_label(logits, target)
        rows, right = weight.sum(), (weight * correct).sum()
        group = right * correct + (rows - right) * (1 - correct) if self.weighted else rows
        residual = weight * (correct - confidence) / group.clamp_min(1)
        kernel = (-(confidence[:, None] - confidence).abs() / 0.4).exp()
        # Not a matrix product, which autocast would run in half precision.
        penalty = ((residual[:, None] * residual * kernel).sum().clamp_min(0) + 1e-10).sqrt()
        return penalty * (right * (rows - right) > 0) if self.weighted else penalty


Domains = Tensor | Sequence[int] | Sequence[str]


class _OverDomains(nn.Module):
    def __init__(self, across_processes: bool) -> None:
        super().__init__()
        self.across_processes = across_processes

    def _rows(self, values: Tensor, weight: Tensor, domains: Domains) -> tuple[Tensor, Tensor]:
        """The global batch's `values` [N, V], and its membership [N, E] of the domains: 1, or 0."""
        table, member = self._global_batch(torch.cat([values, weight[:, None]], dim=1), domains)
        return table[:, :-1], to_device(member, table.device) * table[:, -1:]

    def _global_batch(self, table: Tensor, domains: Domains) -> tuple[Tensor, Tensor]:
        """The samples of `table` from all processes and, on the CPU, a mask [N, E] of each domain's samples."""
        ids = _numbers(domains, len(table))
        together = self.across_processes and self.training and torch.is_grad_enabled()
        if together and dist.is_initialized() and dist.get_world_size() > 1:
            table, ids = _gather(table, ids.to(table.device))
        ids = ids.cpu()
        return table, ids[:, None] == ids.unique()


class CLOvE(_OverDomains):
    """The mean over the domains of their squared MMCE (Wald et al., arXiv 2102.10395). Add a multiple to a main loss.

    Call it with (logits, target, domains). It is 0 exactly when the model is calibrated in every domain. On n samples
    a domain it is too high by up to 1/n, so give each a good number. Time and memory grow as n log n.

    Args:
        classwise: take the mean over the classes of the MMCE of each one's probability, and not the MMCE of the
            top-label confidence. On Colored MNIST, this form leaves the spurious feature more readily.
        across_processes: in training mode, use the samples of all processes. Every process must then call it.
        ignore_index: samples with this label are left out.
    """

    def __init__(self, *, classwise: bool = False, across_processes: bool = True, ignore_index: int = -100) -> None:
        super().__init__(across_processes)
        self.classwise, self.ignore_index = classwise, ignore_index

    def forward(self, logits: Tensor, target: Tensor, domains: Domains) -> Tensor:
        """Compute the penalty of a batch. It waits for the device if `domains` is on it, or with several processes.

        Args:
            logits: logits [N, K], or one column that scores class 1.
            target: class indices [N], or probabilities [N, K] as mixup makes them.
            domains: each sample's domain: a tensor [N] of whole numbers, or a list of numbers or names.

        Returns:
            A scalar in float32, or in float64 for float64 input.
        """
        logits, target, weight = checked(logits, target, self.ignore_index)
        if self.classwise:
            classes = torch.arange(logits.shape[1], device=logits.device)
            truth = target if target.ndim == 2 else (target[:, None] == classes).to(logits.dtype)
            first = int(len(classes) == 2)  # the two classes give the same value
            pairs = torch.cat([logits.softmax(1)[:, first:], truth[:, first:]], dim=1)
        else:
            pairs = torch.stack(top_label(logits, target), dim=1)
        rows, member = self._rows(pairs, weight, domains)
        (forecast, outcome), counts = rows.chunk(2, dim=1), member.sum(0)
        forecast, order = forecast.sort(dim=0)
        residual = member[order] * (outcome.gather(0, order) - forecast)[..., None] / counts.clamp_min(1)
        # For u ≥ v the kernel is exp(−u / 0.4) exp(v / 0.4), so on sorted rows the double sum is a running one.
        growth = (forecast[..., None] / 0.4).exp()
        total = 2 * (residual / growth * (residual * growth).cumsum(0)).sum() - residual.square().sum()
        return total / forecast.shape[1] / (counts > 0).sum().clamp_min(1)


class IRMv1(_OverDomains):
    """The mean over the domains of the squared gradient of their loss in a scale on the logits (arXiv 1907.02893).

    Call it with (logits, target, domains), and add a multiple of it to the main loss.

    Args:
        unbiased: multiply only the gradients of different samples, which suits small batches. The result can be
            negative, and a domain with a single sample is left out.
        regression: the loss is the squared error of one output, and not cross-entropy.
        across_processes: in training mode, use the samples of all processes. Every process must then call it.
        ignore_index: samples with this label are left out.
    """

    def __init__(
        self,
        *,
        unbiased: bool = False,
        regression: bool = False,
        across_processes: bool = True,
        ignore_index: int = -100,
    ) -> None:
        super().__init__(across_processes)
        self.unbiased, self.regression, self.ignore_index = unbiased, regression, ignore_index

    def forward(self, logits: Tensor, target: Tensor, domains: Domains) -> Tensor:
        """Compute the penalty of a batch. It waits for the device if `domains` is on it, or with several processes.

        Args:
            logits: logits [N, K]; for regression, one output a sample.
            target: class indices [N] or probabilities [N, K]; for regression, the true values [N].
            domains: each sample's domain: a tensor [N] of whole numbers, or a list of numbers or names.

        Returns:
            A scalar in float32, or in float64 for float64 input.
        """
        gradients, member = self._rows(*self._gradients(logits, target), domains)
        counts, sums = member.sum(0), (member * gradients).sum(0)
        products, pairs = sums**2, counts**2
        if self.unbiased:
            products, pairs = products - (member * gradients**2).sum(0), pairs - counts
        return (products * (pairs > 0) / pairs.clamp_min(1)).sum() / (pairs > 0).sum().clamp_min(1)

    def _gradients(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if self.regression:
            if not logits.numel() == target.numel() == len(logits):
                raise ValueError(
                    f"Regression takes one output and target a row, got {list(logits.shape)} and {list(target.shape)}."
                )
            output = at_least_float32(logits).reshape(-1, 1)
            return 2 * (output - target.reshape(-1, 1)) * output, output.new_ones(len(output))
        logits, target, weight = checked(logits, target, self.ignore_index)
        logits = logits.log_softmax(1).clamp_min(-1e30)  # a shift of the logits leaves the gradient as it is
        own = (logits * target).sum(1, keepdim=True) if target.ndim == 2 else logits.gather(1, target[:, None])
        return ((logits.exp() * logits).sum(1, keepdim=True) - own) * weight[:, None], weight


class DeepCORAL(_OverDomains):
    """How far the domains' features are apart in mean and covariance (arXiv 1607.01719), as WILDS computes it.

    Call it with (features, domains), the features [N, D] being the head's input, and add a multiple of it to the main
    loss. It is the mean over pairs of domains of |Δ mean|² / D + |Δ covariance|² / D². A domain with a single sample
    is left out, and with fewer than two domains it is 0.

    Args:
        across_processes: in training mode, use the samples of all processes. Every process must then call it.
    """

    def __init__(self, *, across_processes: bool = True) -> None:
        super().__init__(across_processes)

    def forward(self, features: Tensor, domains: Domains) -> Tensor:
        """Compute the penalty of a batch. It waits for the device if `domains` is on it, or with several processes.

        Args:
            features: the input of the model's head, [N, D].
            domains: each sample's domain: a tensor [N] of whole numbers, or a list of numbers or names.

        Returns:
            A scalar in float32, or in float64 for float64 input.
        """
        if features.ndim != 2:
            raise ValueError(f"DeepCORAL takes features [N, D], got {list(features.shape)}. Pool or flatten them.")
        features = at_least_float32(features)
        features, member = self._global_batch(features, domains)
        parts = [features[to_device(mask.nonzero()[:, 0], features.device)] for mask in member.T if mask.sum() > 1]
        if len(parts) < 2:
            return features[:0].sum()
        with torch.autocast(features.device.type, enabled=False):
            moments = [torch.stack([part.mean(0) for part in parts]), torch.stack(list(map(_covariance, parts)))]
        # The mean squared difference over pairs is twice the variance.
        return 2 * (moments[0].var(0).mean() + moments[1].var(0).mean())


def _covariance(rows: Tensor) -> Tensor:
    """As `rows.T.cov()`, which would wait for the device."""
    centred = rows - rows.mean(0)
    return centred.T @ centred / (len(rows) - 1)


def _numbers(domains: Any, rows: int) -> Tensor:
    if domains is None:
        raise ValueError("This penalty needs each sample's domain. Pass one number or name for each sample.")
    if not isinstance(domains, Tensor):
        # A name's checksum is the same in every process.
        domains = torch.tensor([zlib.crc32(name.encode()) if isinstance(name, str) else name for name in domains])
    if domains.shape != (rows,) or domains.is_floating_point():
        raise ValueError(
            f"domains must be one whole number or name for each of the {rows} rows, got {domains.dtype} "
            f"{list(domains.shape)}."
        )
    return domains.long()


def _gather(table: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """All processes' samples. The gradient to this one's is multiplied by their number, which DDP's average undoes."""
    count, rank = dist.get_world_size(), dist.get_rank()
    sizes = ids.new_zeros(count)
    sizes[rank] = len(ids)
    dist.all_reduce(sizes)
    before, total = int(sizes[:rank].sum()), int(sizes.sum())
    own = nn.functional.pad(table, (0, 0, before, total - before - len(ids)))
    everyones, ids = own.detach().clone(), nn.functional.pad(ids, (before, total - before - len(ids)))
    dist.all_reduce(everyones)
    dist.all_reduce(ids)
    return everyones + count * (own - own.detach()), ids
