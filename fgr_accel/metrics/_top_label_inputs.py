"""Reduces a score matrix to what the top-label metrics need of each row."""

from typing import NamedTuple

import numpy as np
import torch

from fgr_accel._core.arrays import (
    BLOCK_ENTRIES,
    IGNORE,
    NO_LABELS,
    Array,
    Scores,
    Values,
    as_array,
    fractions,
    pick,
    softmax,
    vector,
)
from fgr_accel._core.score_maps import Ignored, as_rows
from fgr_accel._core.tasks import Risks, Task

# Confidences worked out in float32 are off by far less than this.
_FLOAT32_MARGIN = 1e-5
# If a row's largest logit is no farther than this from 0, exp neither overflows nor underflows where it matters.
_LARGEST_PLAIN_LOGIT = 60


class TopLabel(NamedTuple):
    confidence: Array  # float64
    correct: Array  # bool


def forecasts(
    probs: Values | None,
    labels: Values | None,
    from_logits: bool,
    confidence: Values | None,
    correct: Values | None,
    task: Task,
    ignore_index: Ignored,
    *,
    edges: Array | None = None,
) -> list[TopLabel]:
    """What a metric averages over: the top class, or else each label's risk with whether the label is present."""
    if probs is None or labels is None or confidence is not None or correct is not None:
        if task != "multiclass" or ignore_index != IGNORE:
            raise ValueError("task and ignore_index are about probs and labels. Give those two.")
        return [top_label(probs, labels, from_logits, confidence, correct)]
    probs, labels = as_rows(probs, labels, task, ignore_index)
    if task == "multiclass":
        return [top_label(probs, labels, from_logits, None, None, edges=edges)]
    risks = Risks.of(probs, labels, from_logits, task).require_rows()
    return [TopLabel(label.risk, label.present) for label in risks.labels()]


def top_label(
    probs: Values | None,
    labels: Values | None,
    from_logits: bool,
    confidence: Values | None,
    correct: Values | None,
    *,
    edges: Array | None = None,
) -> TopLabel:
    """Each row's confidence and correctness, from either form of input. There is at least one row.

    A caller that only sums the confidences within bins can give the bins' `edges`, which allows a faster softmax.
    """
    rows = top_label_or_empty(probs, labels, from_logits, confidence, correct, edges=edges)
    if not len(rows.correct):
        raise ValueError(NO_LABELS)
    return rows


def top_label_or_empty(
    probs: Values | None,
    labels: Values | None,
    from_logits: bool,
    confidence: Values | None,
    correct: Values | None,
    *,
    edges: Array | None = None,
) -> TopLabel:
    """`top_label`, for a batch in which every row may be ignored."""
    if probs is not None and labels is not None and confidence is None and correct is None:
        scores = Scores(probs, labels, from_logits)
        large = scores.classes >= 32 and len(scores) * scores.classes > BLOCK_ENTRIES
        if edges is not None and from_logits and large and scores.matrix.dtype != torch.float64:
            return _in_float32(scores, edges)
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


def _in_float32(scores: Scores, edges: Array) -> TopLabel:
    """Confidences to about 1e-7. Rows near an edge are redone in float64, so that none lands in another bin."""
    confidence, prediction = np.empty(len(scores)), np.empty(len(scores), np.int64)
    scratch = torch.empty(max(BLOCK_ENTRIES, scores.classes), dtype=torch.float32, device="cpu")
    for rows, block, top in scores.blocks():
        largest, powers = pick(block, top), scratch[: block.size].view(block.shape)
        if np.abs(largest).max() > _LARGEST_PLAIN_LOGIT:
            torch.sub(torch.from_numpy(block), torch.from_numpy(largest)[:, None], out=powers).exp_()
        else:
            torch.exp(torch.from_numpy(block), out=powers)
        confidence[rows], prediction[rows] = pick(powers.numpy(), top) / powers.sum(1).numpy(), top
    below, above = (np.searchsorted(edges, confidence + step) for step in (-_FLOAT32_MARGIN, _FLOAT32_MARGIN))
    near, size = np.flatnonzero(below != above), max(1, BLOCK_ENTRIES // scores.classes)
    for start in range(0, len(near), size):
        chosen = near[start : start + size]
        source = chosen if scores.kept is None else scores.kept[chosen]
        confidence[chosen] = pick(softmax(as_array(scores.matrix[torch.from_numpy(source)])), prediction[chosen])
    return TopLabel(np.minimum(confidence, 1), prediction == scores.labels)
