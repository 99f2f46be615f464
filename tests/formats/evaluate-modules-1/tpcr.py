"""Top-1 prediction change rate, as an `evaluate` module."""

from typing import Any

import datasets
import evaluate

# `evaluate` takes the first metric class that it finds here, so the base class stays inside its module.
from fgr_accel.metrics import _evaluate, _tpcr
from fgr_accel.predictions._arrays import Array

_INPUTS = """
Args:
    before: probabilities [N, K] before calibration. Where there is no `before`, `references` holds them.
    after: probabilities [N, K] after calibration. Where there is no `before`, `predictions` holds them.
    from_logits: True if they are logits. Give it to evaluate.load to hold for every batch.
Returns:
    tpcr: a fraction from 0 to 1.
"""


class TPCR(_evaluate.ReducingMetric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="Top-1 prediction change rate.",
            citation="https://arxiv.org/abs/2609.01072",
            inputs_description=_INPUTS,
            features=datasets.Features({"before": _evaluate.SCORES, "after": _evaluate.SCORES}),
        )

    def _reduce(self, first: Any, second: Any, from_logits: bool) -> tuple[Array, Array]:
        before, after, _ = _tpcr.top_classes(first, second, None, from_logits)
        return before[:, None], after[:, None]

    def _score(self, first: Array, second: Array, bins: int, norm: Any) -> float:
        return float((first != second).mean())
