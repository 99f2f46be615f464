"""Measures of calibration.

Scores are probabilities [N, K], or logits with `from_logits=True`; nothing is guessed. A single column is the
score of class 1. Tensors, arrays and lists are accepted, in any float precision; sums run in float64. Rows labelled
−100 are left out, and ties for the top class go to the lowest index. Results are fractions, not percentages.
"""

from fgr_accel.metrics._classwise import ace, classwise_ece
from fgr_accel.metrics._proper import brier, nll
from fgr_accel.metrics._top_label import accuracy, adaptive_ece, ece, overconfidence
from fgr_accel.metrics._tpcr import tpcr

__all__ = ["accuracy", "ace", "adaptive_ece", "brier", "classwise_ece", "ece", "nll", "overconfidence", "tpcr"]
