"""Bins that are open on the left and closed on the right; 0 belongs to the first."""

from numbers import Integral
from typing import NamedTuple

import numpy as np

from fgr_accel._core.arrays import Array

MAX_BINS = 10_000


def check_bins(bins: int) -> None:
    if not isinstance(bins, Integral) or not 1 <= bins <= MAX_BINS:
        raise ValueError(f"bins must be a whole number from 1 to {MAX_BINS}, got {bins!r}.")


def width_edges(bins: int) -> Array:
    """The inner edges m / M, correctly rounded. Scores are compared with them: rounding score × M can cross one."""
    check_bins(bins)
    return np.arange(1, bins) / bins


def mass_ranks(rows: int, bins: int) -> Array:
    """Where the inner edges of equal-mass bins lie among the sorted scores. Tied scores thus share a bin."""
    check_bins(bins)
    return -(-np.arange(1, bins) * rows // bins) - 1


def mass_edges(scores: Array, bins: int) -> Array:
    return np.sort(scores)[mass_ranks(len(scores), bins)]


class Bins(NamedTuple):
    """The samples of each bin, and the sums of their scores and of their 0/1 outcomes."""

    count: Array  # type: ignore[assignment]
    score: Array
    hits: Array

    @classmethod
    def of(cls, scores: Array, outcomes: Array, edges: Array) -> "Bins":
        index = np.searchsorted(edges, scores)
        return cls(*(np.bincount(index, weights, len(edges) + 1) for weights in (None, scores, outcomes)))

    def error(self, norm: str = "l1") -> float:
        filled = self.count > 0
        gap, share = np.abs(self.hits - self.score)[filled] / self.count[filled], self.count[filled] / self.count.sum()
        if norm == "l1":
            return float(share @ gap)
        if norm == "l2":
            return float(np.sqrt(share @ gap**2))
        if norm == "max":
            return float(gap.max())
        raise ValueError(f'norm must be "l1", "l2" or "max", got {norm!r}.')
