"""One pass over the scores that leaves all that the summaries need: a few numbers a row, and the class-wise bins."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fgr_accel._core.arrays import IGNORE, Array, Scores, pick, softmax
from fgr_accel.metrics._bins import width_edges
from fgr_accel.metrics._classwise import add_class_gaps
from fgr_accel.metrics._proper import row_brier, row_nll
from fgr_accel.predictions import Predictions


@dataclass
class Table:
    """The rows that are not ignored. The last three fields are None where only the top class's score is known."""

    confidence: Array
    prediction: Array
    label: Array
    nll: Array | None = None
    brier: Array | None = None
    class_gaps: Array | None = None

    @property
    def correct(self) -> Array:
        return self.prediction == self.label

    @property
    def top(self) -> dict[str, Any]:
        """The keyword arguments of a top-label metric."""
        return {"confidence": self.confidence, "correct": self.correct}

    @classmethod
    def of_scores(cls, scores: Scores, bins: int) -> "Table":
        edges = width_edges(bins)
        confidence, nll, brier = np.empty((3, len(scores)))
        prediction, gaps = np.empty(len(scores), np.int64), np.zeros((scores.classes, bins))
        for rows, block, top in scores.blocks():
            probs, labels = softmax(block) if scores.from_logits else block, scores.labels[rows]
            confidence[rows], prediction[rows] = np.minimum(pick(probs, top), 1), top
            nll[rows] = row_nll(block, probs if scores.from_logits else None, top, labels)
            brier[rows] = row_brier(probs, labels)
            add_class_gaps(gaps, probs, labels, edges)
        return cls(confidence, prediction, scores.labels, nll, brier, gaps)

    @classmethod
    def of(cls, record: Predictions, bins: int = 15) -> "Table":
        if not isinstance(record, Predictions):
            raise TypeError(f"Expected Predictions(logits=..., labels=...), got {type(record).__name__}.")
        kept = record.labels != IGNORE
        if not kept.any():
            raise ValueError(f"Every label is {IGNORE}, so there is no row to use.")
        if record.confidences is not None and record.predictions is not None:
            return cls(*(column[kept].numpy() for column in (record.confidences, record.predictions, record.labels)))
        matrix, from_logits = scores_of(record)
        return cls.of_scores(Scores(matrix, record.labels, from_logits), bins)


def scores_of(record: Predictions) -> tuple[Any, bool]:
    """The record's matrix, if it has one, and whether that holds logits."""
    return (record.probs, False) if record.logits is None else (record.logits, True)
