"""Expected calibration error, as an `evaluate` module."""

from typing import Any

import datasets
import evaluate

# `evaluate` takes the first metric class that it finds here, so the base class stays inside its module.
from fgr_accel.metrics import _evaluate, _rows, ece
from fgr_accel.predictions._arrays import Array

_INPUTS = """
Args:
    predictions: probabilities [N, K], or one column that scores class 1.
    references: class indices [N]; -100 marks a row to ignore.
    bins: 15 unless given here or to evaluate.load.
    from_logits: True if the predictions are logits. Give it to evaluate.load to hold for every batch.
    norm: "l1" (the default), "l2" or "max".
Returns:
    ece: a fraction from 0 to 1.
"""


class ECE(_evaluate.ReducingMetric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="Expected calibration error.",
            citation="https://arxiv.org/abs/1706.04599",
            inputs_description=_INPUTS,
            features=datasets.Features({"predictions": _evaluate.SCORES, "references": _evaluate.LABEL}),
        )

    def _reduce(self, first: Any, second: Any, from_logits: bool) -> tuple[Array, Array]:
        rows = _rows.top_label_or_empty(first, second, from_logits, None, None)
        return rows.confidence[:, None], rows.correct.astype("int64")

    def _score(self, first: Array, second: Array, bins: int, norm: Any) -> float:
        return ece(confidence=first, correct=second, bins=bins, norm=norm)
