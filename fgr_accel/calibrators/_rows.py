"""The samples that a calibrator is fitted on: two repairs of them, and keys by which to recognise them later.

The NLL grows without bound as the label's score falls. One masked logit, or one probability that was rounded to 0,
would therefore outweigh thousands of ordinary samples.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fgr_accel._core.arrays import Array, as_array
from fgr_accel.calibrators._solvers import fit_inverse_temperature
from fgr_accel.calibrators._tensors import as_logits, row_blocks

# A distance between two logits is extreme if it exceeds both of these: a number, and a multiple of a usual distance.
_EXTREME_DISTANCE, _EXTREME_FACTOR = 50.0, 10.0
_MASKED_DISTANCE = 1e30
# Where probabilities as small as this occur, a 0 is an underflow or a mask, and does not come from rounding.
_FINEST_ROUNDING = 1e-20
_SAMPLE_ROWS = 2000
_COLUMNS = 8
# Rounded scores repeat by chance. Past this share of repeats among the fitted samples, a match proves nothing.
_MOST_REPEATS = 0.01
_FEWEST_MATCHES = 0.05


class Rows(NamedTuple):
    """The checked samples that `Calibrator.fit_values` receives.

    Attributes:
        logits: [N, K], in float32 or float64. If probabilities were given, these are their logarithms.
        labels: class indices [N], on the same device.
        from_logits: False if probabilities were given.
        domains: a boolean mask [N] for each domain, or None if no domains were given.
    """

    logits: Tensor
    labels: Tensor
    from_logits: bool = True
    domains: list[Tensor] | None = None

    def masks(self) -> list[Tensor]:
        """Return `domains`, or raise a ValueError if none were given."""
        if self.domains is None:
            raise ValueError(
                "A robust calibrator needs to know each sample's domain. Give domains=, or a domain column."
            )
        return self.domains

    def without(self, dropped: Tensor) -> "Rows":
        """Return the samples where the mask `dropped` [N] is False. A domain that has no sample left disappears."""
        if not dropped.any():
            return self
        kept = ~dropped
        domains = None if self.domains is None else [mask[kept] for mask in self.domains if mask[kept].any()]
        return Rows(self.logits[kept], self.labels[kept], self.from_logits, domains)


def extreme_rows(logits: Tensor, labels: Tensor) -> Tensor:
    """A mask [N] of the samples whose label is masked: its logit is −inf, or far lower than the others explain."""
    gaps = logits.amax(1) - logits.gather(1, labels[:, None])[:, 0]
    if gaps.max() <= _EXTREME_DISTANCE:
        return torch.zeros_like(labels, dtype=torch.bool)
    sample = slice(None, None, max(1, len(logits) // _SAMPLE_ROWS))
    first, second = logits[sample].topk(2).values.unbind(1)
    # The lead of a correct sample shows the scale of the logits even where the model makes next to no errors.
    return gaps > _extreme_limit(torch.maximum(gaps[sample], first - second))


def unusually_wide_rows(logits: Tensor) -> Tensor:
    """A mask [N] of the few samples whose logits span a far wider range than those of the other samples."""
    spans = (logits.amax(1) - logits.amin(1)).clamp_max(_MASKED_DISTANCE / 100)
    return spans > _extreme_limit(spans)


def _extreme_limit(distances: Tensor) -> float:
    ordered = distances[distances < _MASKED_DISTANCE].sort().values
    if not len(ordered):
        return _MASKED_DISTANCE
    median, high = (float(ordered[int(share * (len(ordered) - 1))]) for share in (0.5, 0.9))
    usual = min(high, _EXTREME_FACTOR * median)  # the median takes over if over a tenth are extreme
    return max(_EXTREME_DISTANCE, _EXTREME_FACTOR * usual)


def warn_of_extreme_rows(row_numbers: list[int], total: int) -> None:
    """Name the samples that are left out of a fit. Raises a ValueError if no sample would remain."""
    cause = "the label's score is 0, −inf or extremely far below the others"
    cure = "Check for a mask over the true class, an overflow or a wrong label."
    if len(row_numbers) == total:
        raise ValueError(f"In every sample {cause}, so there is nothing to fit. {cure}")
    shown = ", ".join(map(str, row_numbers[:10]))
    if len(row_numbers) > 10:
        shown += ", ..."
    warnings.warn(
        f"In {len(row_numbers):,} of {total:,} samples {cause} (row {shown}, counted from 0). They would decide the "
        f"fit alone, so they were left out of it. {cure}",
        stacklevel=4,
    )


def estimate_zero_logit(probs: Tensor, labels: Tensor) -> float | None:
    """The log-probability that a 0 stands for in rounded probabilities [N, K]. None if no 0 comes from rounding.

    Given that the label is among the classes above 0, its distribution does not depend on the lost values. The samples
    where it is therefore give a temperature. The result is the value at which, under that temperature, the zeros
    get as many labels as they really have. It is at most half of the smallest probability above 0.
    """
    if probs.min() > 0:
        return None
    smallest = min(float(probs[rows].masked_fill(probs[rows] <= 0, 1).min()) for rows in row_blocks(probs))
    if smallest < _FINEST_ROUNDING:
        return None
    from scipy.optimize import brentq

    zeros = probs <= 0
    logits, lost = as_logits(probs, False).masked_fill_(zeros, -math.inf), zeros.gather(1, labels[:, None])[:, 0]
    inverse = 1.0
    if (logits.argmax(1) != labels)[~lost].any():
        with warnings.catch_warnings(action="ignore"):
            inverse = fit_inverse_temperature(logits[~lost], labels[~lost])
    # In each sample, the log-odds of the zeros against the other classes are this offset plus inverse × the result.
    offsets = zeros.sum(1).double().log() - logits.mul_(inverse).logsumexp(1)

    def excess_labels(zero_logit: float) -> float:
        return float((offsets + inverse * zero_logit).sigmoid().sum()) - max(int(lost.sum()), 0.5)

    lowest, highest = math.log(_FINEST_ROUNDING / 2), math.log(smallest / 2)
    if excess_labels(highest) <= 0:
        return highest
    if excess_labels(lowest) >= 0:
        return lowest
    return float(brentq(excess_labels, lowest, highest))


def warn_of_zeros(probs: Tensor, labels: Tensor, zero_logit: float) -> None:
    """Say how zeros were read, if some label has one."""
    lost = int((probs.gather(1, labels[:, None]) <= 0).sum())
    if lost:
        warnings.warn(
            f"In {lost:,} of {len(labels):,} samples the label has a probability of exactly 0, as happens when "
            f"probabilities are rounded. Each 0 was read as {math.exp(zero_logit):.1e}, which fits these samples best. "
            "Logits, or more digits, give a better calibrator.",
            stacklevel=4,
        )


def fill_zeros(probs: Tensor, zero_logit: float) -> Tensor:
    """The logarithms of `probs` [N, K], with `zero_logit` for each 0. A 0 never passes another class in its row."""
    logits = as_logits(probs, False)
    for rows in row_blocks(logits, 4):
        zeros = probs[rows] <= 0
        floor = logits[rows].masked_fill(zeros, 0).amin(1, keepdim=True).clamp_max(zero_logit)
        logits[rows] = torch.where(zeros, floor, logits[rows])
    return logits


def row_keys(scores: Tensor) -> Array:
    """64 bits [N] that stand for the first columns of each row of `scores` [N, K], as float32."""
    bits = np.ascontiguousarray(as_array(scores[:, :_COLUMNS].float())).view(np.uint32).astype(np.uint64)
    keys = np.zeros(len(bits), np.uint64)
    for column in bits.T:
        keys = keys * np.uint64(0x9E3779B97F4A7C15) + column
    return keys


def matching_rows(fitted: Array | None, scores: Tensor) -> Array:
    """A mask [N] of the rows of `scores` that have one of the keys `fitted`. All False if chance explains them."""
    none = np.zeros(len(scores), bool)
    if fitted is None or len(np.unique(fitted)) < (1 - _MOST_REPEATS) * len(fitted):
        return none
    matches = np.isin(row_keys(scores), fitted)
    return matches if matches.mean() >= _FEWEST_MATCHES else none
