"""Recognises the rows of scores that a calibrator was fitted on, so that they do not pass for held-out ones."""

import numpy as np
from torch import Tensor

from fgr_accel._core.arrays import Array, as_array

_COLUMNS = 8
# Rounded scores repeat by chance. Past this share of repeats among the fitted rows, a match proves nothing.
_MOST_REPEATS = 0.01
_FEWEST_MATCHES = 0.05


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
