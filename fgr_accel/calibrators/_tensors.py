"""Operations on score matrices that the calibrators share."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fgr_accel._core.arrays import BLOCK_ENTRIES
from fgr_accel._core.devices import at_least_float32


def row_blocks(matrix: Tensor, factor: int = 1) -> Iterator[slice]:
    """Runs of rows that fit a CPU's cache. An accelerator gets far longer ones."""
    size = max(1, BLOCK_ENTRIES * (factor if matrix.is_cpu else 256) // matrix.shape[1])
    return (slice(start, start + size) for start in range(0, len(matrix), size))


def as_logits(scores: Tensor, from_logits: bool) -> Tensor:
    """Logits in float32 or better. A probability of 0 counts as the smallest normal number of that precision."""
    scores = at_least_float32(scores)
    if from_logits:
        return scores
    logits, top = scores.clamp_min(torch.finfo(scores.dtype).tiny).log(), scores.argmax(1, keepdim=True)
    tied = logits.argmax(1) != top[:, 0]  # the logarithm can round a narrow lead away
    logits[tied] = keep_top(logits[tied], top[tied], logarithms=True)
    return logits


def keep_top(scores: Tensor, top: Tensor, *, logarithms: bool) -> Tensor:
    """`scores`, with each row's entry `top` [N, 1] a few units in the last place or more above all others.

    Rounding can close a lead that exact arithmetic keeps.
    """
    rival = scores.detach().scatter(1, top, -1e30).amax(1, keepdim=True)
    return scores.scatter(1, top, torch.maximum(scores.gather(1, top), just_above(rival, logarithms=logarithms)))


def just_above(rival: Tensor, *, logarithms: bool) -> Tensor:
    """A score whose lead over `rival` outlasts a later exp or log in the same dtype."""
    size = rival.abs().clamp_min(1) if logarithms else rival * (1 - rival.clamp_min(1e-30).log())
    return rival + 4 * torch.finfo(rival.dtype).eps * size


def fold_numbers(labels: Tensor, folds: int, seed: int = 0) -> Tensor:
    """A fold for each sample, such that every class is spread evenly."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    order = order[labels.cpu()[order].argsort(stable=True)]
    return (order.argsort() % folds).to(labels.device)
