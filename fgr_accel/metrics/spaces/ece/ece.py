"""Expected calibration error, as an `evaluate` module."""

from typing import Any

import evaluate

from fgr_accel._core.arrays import Array

# `evaluate` takes the first metric class that it finds here, so the base class stays inside its module.
from fgr_accel.metrics import _evaluate, _top_label_inputs, ece

_INPUTS = """
Args:
    predictions: probabilities [N, K], or one column that scores class 1.
    references: class indices [N]; -100 marks a row to ignore.
    bins: 15 unless given here or to evaluate.load.
    from_logits: True if the predictions are logits. Give it to evaluate.load to hold for every batch.
    task: given to evaluate.load. "binary" scores the probability of class 1, and "multilabel" takes [N, K] twice.
    ignore_index: given to evaluate.load. Another label to leave out, as in score maps [N, K, H, W].
    norm: "l1" (the default), "l2" or "max".
Returns:
    ece: a fraction from 0 to 1.
"""


class ECE(_evaluate.ReducingMetric):
    takes_tasks = True

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="Expected calibration error.",
            citation="https://arxiv.org/abs/1706.04599",
            inputs_description=_INPUTS,
            features=self._features(),
        )

    def _reduce(self, first: Any, second: Any, from_logits: bool) -> tuple[Array, Array]:
        rows = _top_label_inputs.top_label_or_empty(first, second, from_logits, None, None)
        return rows.confidence[:, None], rows.correct.astype("int64")

    def _score(self, first: Array, second: Array, bins: int, norm: Any) -> float:
        return ece(confidence=first, correct=second, bins=bins, norm=norm)

    def _score_risks(self, probs: Array, labels: Array, bins: int, norm: Any) -> float:
        return ece(probs, labels, bins, norm=norm, task=self.task)
