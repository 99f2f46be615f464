"""The task: whether a sample has one of several classes, a yes or a no, or a yes or a no for each of several labels."""

from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
import torch
from torch import Tensor

from fgr_accel._core.arrays import (
    BLOCK_ENTRIES,
    IGNORE,
    NO_LABELS,
    Array,
    Scores,
    Values,
    as_array,
    as_tensor,
    refuse_sigmoids,
)

Task = Literal["multiclass", "binary", "multilabel"]
MULTILABEL_PROBLEM = "multi_label_classification"  # the `problem_type` of a transformers config


def check_task(task: Any) -> Task:
    if task not in get_args(Task):
        raise ValueError(f'task must be "multiclass", "binary" or "multilabel", got {task!r}.')
    return task


def is_multilabel(model: Any) -> bool:
    """Whether a model or a timm task says that it has a sigmoid for each of several outputs."""
    config: Any = getattr(model, "config", None)
    if getattr(config, "problem_type", None) == MULTILABEL_PROBLEM:
        return config.num_labels > 1
    return getattr(model, "multi_label", False) is True


def mark_multilabel(model: Any) -> None:
    """Make `is_multilabel` true, under the name that the model's library uses."""
    if hasattr(getattr(model, "config", None), "problem_type"):
        model.config.problem_type = MULTILABEL_PROBLEM
    else:
        model.multi_label = True


def label_scores(values: Values, from_logits: bool) -> Tensor:
    """A checked score for each label, [N, K ≥ 2]. A logit may be infinite."""
    name = "logits" if from_logits else "probs"
    matrix = as_tensor(values, name)
    if matrix.ndim != 2 or matrix.shape[1] < 2 or not len(matrix):
        raise ValueError(
            f"Multi-label {name} must be [rows, labels] with at least one row and two labels, got shape "
            f'{list(matrix.shape)}. For a single label, the task is "binary".'
        )
    matrix = matrix if matrix.is_floating_point() else matrix.cpu().double()
    wrong = matrix.isnan() if from_logits else ~((matrix >= 0) & (matrix <= 1))
    if wrong.any():
        row, column = wrong.nonzero()[0].tolist()
        cure = "Check the model for overflow."
        if not matrix[row, column].isnan():
            cure = "If they are logits, pass from_logits=True or, for a file, --scores logits."
        raise ValueError(f"Row {row} of {name} holds {float(matrix[row, column]):.4g}. {cure}")
    if from_logits:
        refuse_sigmoids(as_array(matrix[: max(1, BLOCK_ENTRIES // matrix.shape[1])]))
    return matrix


def label_matrix(labels: Values | None, shape: tuple[int, ...]) -> Array:
    """0, 1 or `IGNORE` for each sample and label, as int64. Without `labels`, all are `IGNORE`."""
    if labels is None:
        return np.full(shape, IGNORE)
    matrix = as_array(as_tensor(labels, "labels"))
    if matrix.shape != tuple(shape):
        raise ValueError(
            f"Multi-label labels must have the shape of the scores, {list(shape)}, with 0 or 1 for each label; got "
            f"{list(matrix.shape)}."
        )
    wrong = ~np.isin(matrix, (0, 1, IGNORE))
    if wrong.any():
        row, column = np.argwhere(wrong)[0]
        raise ValueError(
            f"Multi-label labels must be 0, 1, or {IGNORE} where one is unknown; row {row} holds {matrix[row, column]}."
        )
    return matrix.astype(np.int64)


class Label(NamedTuple):
    """The samples in which one label is known: their indices, its probability and log-odds, and the outcome."""

    rows: Array
    risk: Array
    logit: Array
    present: Array


class Risks(NamedTuple):
    """Yes-or-no outcomes with their scores, each [N, L]. A binary task has one label: "the class is 1".

    Attributes:
        risk: The probability of a yes, in float64.
        logit: Its log-odds, which may be infinite.
        outcome: 0, 1 or `IGNORE`. Every sample has a label that is known.
    """

    risk: Array
    logit: Array
    outcome: Array

    @classmethod
    def of(cls, values: Values, labels: Values | None, from_logits: bool, task: Task) -> Self:
        """It may have no samples."""
        if task == "binary":
            return cls.of_two_classes(Scores(values, labels, from_logits).check())
        matrix = label_scores(values, from_logits).cpu().double()
        outcome = label_matrix(labels, matrix.shape)
        kept = (outcome != IGNORE).any(1)
        risk, logit = (matrix.sigmoid(), matrix) if from_logits else (matrix, matrix.logit())
        # Most of the work is on one label at a time, so each label's values are kept together in memory.
        return cls(*(np.asfortranarray(values[kept]) for values in (risk.numpy(), logit.numpy(), outcome)))

    @classmethod
    def of_two_classes(cls, scores: Scores) -> Self:
        require_two_classes(scores.classes)
        negative, positive = scores.matrix[scores.source_rows(slice(None))].cpu().double().split(1, dim=1)
        logit = positive - negative if scores.from_logits else positive.clamp_min(0).log() - negative.clamp_min(0).log()
        risk = torch.sigmoid(logit) if scores.from_logits else positive.clamp(0, 1)
        return cls(risk.numpy(), logit.numpy(), scores.labels[:, None])

    def require_rows(self) -> Self:
        if not len(self.outcome):
            raise ValueError(NO_LABELS)
        return self

    def label(self, column: int) -> Label:
        rows = np.flatnonzero(self.outcome[:, column] != IGNORE)
        known = slice(None) if len(rows) == len(self.outcome) else rows
        return Label(rows, self.risk[known, column], self.logit[known, column], self.outcome[known, column] == 1)

    def labels(self) -> list[Label]:
        """Those that are known in at least one sample."""
        return [label for label in map(self.label, range(self.risk.shape[1])) if len(label.rows)]


def require_two_classes(classes: int) -> None:
    if classes != 2:
        raise ValueError(
            f"A binary task has one column of scores, or two classes, but these scores have {classes}. If each column "
            'has a sigmoid of its own, the task is "multilabel".'
        )
