"""Measures of calibration.

Scores are probabilities [N, K], or logits with `from_logits=True`; nothing is guessed. A single column is the
score of class 1. Tensors, arrays and lists are accepted, in any float precision; sums run in float64. Samples labelled
−100 are left out, and ties for the top class go to the lowest index. Results are fractions, not percentages.

With `task="binary"`, a metric is about the probability of class 1, and not about the top class. With
`task="multilabel"`, scores and labels are both [N, K], and it is the mean of that over the labels. Score maps
[N, K, H, W] with labels [N, H, W] count each pixel as a sample.

A row of probabilities may miss a sum of 1 by 0.011. Bins are closed on the right, and a score is compared with the
edges as it is stored: float32 0.6 is slightly above 0.6. For speed, `ece` takes the softmax of a large float32 matrix
in float32, which moves it by less than 1e-6 and puts no sample in another bin.
"""

from fgr_accel.metrics._full_scores import ace, brier, classwise_ece, nll
from fgr_accel.metrics._intervals import Interval, ece_floor, interval, paired_interval
from fgr_accel.metrics._measure import compute_metrics, measure, measure_domains, measure_labels, module_path
from fgr_accel.metrics._registry import list_metrics
from fgr_accel.metrics._streaming import Accumulator
from fgr_accel.metrics._top_label import (
    accuracy,
    adaptive_ece,
    aurc,
    debiased_ece,
    ece,
    error_auroc,
    mmce,
    overconfidence,
    smooth_ece,
)
from fgr_accel.metrics._tpcr import prediction_changes, tpcr

__all__ = [
    "Accumulator",
    "Interval",
    "accuracy",
    "ace",
    "adaptive_ece",
    "aurc",
    "brier",
    "classwise_ece",
    "compute_metrics",
    "debiased_ece",
    "ece",
    "ece_floor",
    "error_auroc",
    "interval",
    "list_metrics",
    "measure",
    "measure_domains",
    "measure_labels",
    "mmce",
    "module_path",
    "nll",
    "overconfidence",
    "paired_interval",
    "prediction_changes",
    "smooth_ece",
    "tpcr",
]
