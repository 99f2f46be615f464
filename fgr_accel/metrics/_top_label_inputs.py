"""Reduces a score matrix to what the top-label metrics need of each row."""

from typing import NamedTuple

import numpy as np

from fgr_accel._core.arrays import IGNORE, Array, Scores, Values, fractions, pick, vector


class TopLabel(NamedTuple):
    confidence: Array  # float64
    correct: Array  # bool


def top_label(
    probs: Values | None, labels: Values | None, from_logits: bool, confidence: Values | None, correct: Values | None
) -> TopLabel:
    """From either form of input. There is at least one row."""
    rows = top_label_or_empty(probs, labels, from_logits, confidence, correct)
    if not len(rows.correct):
        raise ValueError(f"Every label is {IGNORE}, so there is no row to use.")
    return rows


def top_label_or_empty(
    probs: Values | None, labels: Values | None, from_logits: bool, confidence: Values | None, correct: Values | None
) -> TopLabel:
    if probs is not None and labels is not None and confidence is None and correct is None:
        scores = Scores(probs, labels, from_logits)
        result = TopLabel(np.empty(len(scores)), np.empty(len(scores), bool))
        for rows, block, top in scores.probabilities():
            result.confidence[rows] = np.minimum(pick(block, top), 1)
            result.correct[rows] = top == scores.labels[rows]
        return result
    if probs is not None or labels is not None or confidence is None or correct is None or from_logits:
        raise ValueError("Give either probs and labels (with from_logits=True for logits), or confidence and correct.")
    values = fractions(confidence, "confidence")
    outcomes = vector(correct, "correct", len(values))
    if outcomes.dtype == bool:
        return TopLabel(values, outcomes)
    if not np.isin(outcomes, (0, 1, IGNORE)).all():
        raise ValueError("correct must hold booleans, or 0 and 1: whether each prediction was right.")
    kept = outcomes != IGNORE
    return TopLabel(values[kept], outcomes[kept] == 1)
