"""One pass over the scores that leaves all that the metrics need: a few numbers a sample, and the class-wise bins."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from fgr_accel._core.arrays import (
    BLOCK_ENTRIES,
    IGNORE,
    NO_LABELS,
    Array,
    Scores,
    as_array,
    pick,
    refuse_probabilities,
    softmax,
)
from fgr_accel._core.tasks import Risks, Task
from fgr_accel.metrics._bins import Bins, width_edges
from fgr_accel.metrics._full_scores import add_class_gaps, row_brier, row_nll
from fgr_accel.predictions import Predictions
from fgr_accel.predictions._predictions import scores_of

_Result = TypeVar("_Result")
_SUM_TOLERANCE = 0.01


@dataclass(frozen=True)
class FullScores:
    """What is known only when every class has a score."""

    scores: Scores
    nll: Array  # [N]
    brier: Array  # [N]
    class_gaps: Array  # [K, bins]: the sum of probability − outcome


@dataclass(frozen=True)
class Table:
    """The samples that are not ignored. Every metric of the registry is computed from one of these.

    For a multi-label task, `confidence`, `prediction` and `label` are [N, K]: each label's own answer of 0 or 1.
    """

    confidence: Array
    prediction: Array
    label: Array
    bins: int
    full_scores: FullScores | None = None
    classes: Sequence[str] | None = None
    stored_risks: Risks | None = None
    row_names: list[str] | None = None

    def __len__(self) -> int:
        return len(self.label)

    @cached_property
    def correct(self) -> Array:
        """Whether each prediction is right, [N]."""
        return self.prediction == self.label

    def once(self, key: Hashable, compute: Callable[[], _Result]) -> _Result:
        """The result of `compute`, which is kept under `key` because several parts of a report need it."""
        results = vars(self).setdefault("_results", {})
        if key not in results:
            results[key] = compute()
        return results[key]

    @cached_property
    def binned(self) -> Bins:
        """The sums of the equal-width bins."""
        return Bins.of(self.confidence, self.correct, width_edges(self.bins))

    @property
    def top(self) -> dict[str, Any]:
        """The keyword arguments of a top-label metric."""
        return {"confidence": self.confidence, "correct": self.correct}

    @property
    def full(self) -> FullScores:
        """The `full_scores`, for a metric whose record says `needs_all_scores`."""
        if self.full_scores is None:
            raise ValueError("This metric needs every class's score, but the predictions hold the top class's alone.")
        return self.full_scores

    @property
    def task(self) -> Task:
        if self.stored_risks is None:
            return "multiclass"
        return "multilabel" if self.label.ndim == 2 else "binary"

    @property
    def risks(self) -> Risks:
        """The `stored_risks`, for a metric whose record says `of_risks`."""
        if self.stored_risks is None:
            raise ValueError('This is a metric of risks. Give the predictions task="binary" or task="multilabel".')
        return self.stored_risks

    @property
    def label_names(self) -> list[str]:
        """The name of each label of `risks`. For a binary task that is class 1."""
        return list(map(self.class_name, range(self.label.shape[1]) if self.task == "multilabel" else [1]))

    def class_name(self, index: int) -> str:
        """The name of a class or label, or else its number."""
        word = "label" if self.task == "multilabel" else "class"
        return f"{word} {index}" if self.classes is None else self.classes[index]

    def of_label(self, column: int) -> "Table":
        """One label of `risks` as a binary task. It may have no samples."""
        label = self.risks.label(column)
        risks = Risks(label.risk[:, None], label.logit[:, None], label.present[:, None].astype(np.int64))
        confidence, prediction = np.maximum(label.risk, 1 - label.risk), (label.risk > 0.5).astype(np.int64)
        return Table(confidence, prediction, risks.outcome[:, 0], self.bins, stored_risks=risks)

    def paired_with(self, other: "Table") -> "Table | None":
        """This table with its classes numbered as in `other`, or None if the two hold different samples.

        Two files may list the same class names in different orders. Only the labels and predictions are renumbered.
        """
        ours, theirs = self.row_names or [], other.row_names or []
        if ours != theirs and not set(ours).isdisjoint(theirs):  # names without any in common say nothing
            return None
        if np.array_equal(self.label, other.label):
            return self
        if self.classes is None or other.classes is None or "multilabel" in (self.task, other.task):
            return None
        numbers = {name: number for number, name in enumerate(other.classes)}
        new = np.array([numbers.get(name, len(other.classes) + own) for own, name in enumerate(self.classes)])
        if not np.array_equal(new[self.label], other.label):
            return None
        return replace(self, prediction=new[self.prediction], label=other.label, classes=None, stored_risks=None)

    @classmethod
    def of_scores(cls, scores: Scores, bins: int) -> "Table":
        """The table of a matrix of scores. It may have no samples."""
        edges = width_edges(bins)
        confidence, nll, brier = np.empty((3, len(scores)))
        prediction, gaps = np.empty(len(scores), np.int64), np.zeros((scores.classes, bins))
        for rows, block, top in scores.blocks():
            probs, labels = softmax(block) if scores.from_logits else block, scores.labels[rows]
            confidence[rows], prediction[rows] = np.minimum(pick(probs, top), 1), top
            nll[rows] = row_nll(block, probs if scores.from_logits else None, top, labels)
            brier[rows] = row_brier(probs, labels)
            add_class_gaps(gaps, probs, labels, edges)
        return cls(confidence, prediction, scores.labels, bins, FullScores(scores, nll, brier, gaps))

    @classmethod
    def of_task(cls, matrix: Any, labels: Any, from_logits: bool, task: Task, bins: int) -> "Table":
        """The table of scores [N, K] of any task. It may have no samples."""
        if task == "multilabel":
            risks = Risks.of(matrix, labels, from_logits, task)
            prediction = np.where(risks.outcome == IGNORE, IGNORE, risks.risk > 0.5)
            confidence = np.maximum(risks.risk, 1 - risks.risk)
            return cls(confidence, prediction, risks.outcome, bins, stored_risks=risks)
        scores = Scores(matrix, labels, from_logits)
        table = cls.of_scores(scores, bins)
        return replace(table, stored_risks=Risks.of_two_classes(scores)) if task == "binary" else table

    @classmethod
    def of(cls, record: Predictions, bins: int = 15) -> "Table":
        """The table of a `Predictions`. It has at least one sample."""
        if not isinstance(record, Predictions):
            raise TypeError(f"Expected Predictions(logits=..., labels=...), got {type(record).__name__}.")
        kept = record.labels != IGNORE
        if not kept.any():
            raise ValueError(NO_LABELS)
        if record.confidences is None or record.predictions is None:
            matrix, from_logits = scores_of(record)
            table = cls.of_task(matrix, record.labels, from_logits, record.task, bins)
        else:
            table = cls(
                record.confidences[kept].numpy(), record.predictions[kept].numpy(), record.labels[kept].numpy(), bins
            )
        return replace(table, classes=record.classes, row_names=record.row_names)


def map_table(scores: Tensor, labels: Tensor, from_logits: bool, bins: int) -> Table:
    """The table of the pixels of `scores` [K ≥ 2, ...] against `labels` [...].

    It reads the scores class by class, as they lie in memory, and the softmax keeps their precision.
    """
    checked = Scores(scores.flatten(1).cpu().T, labels.flatten(), from_logits, doubt=False)
    planes, targets = as_array(checked.matrix.T), as_array(labels.flatten()).astype(np.int64, copy=False)
    classes, pixels = planes.shape
    if from_logits:
        refuse_probabilities(planes[:, :: max(1, pixels // 256)].T)
    confidence, nll, brier = np.empty((3, pixels))
    prediction, gaps = np.empty(pixels, np.int64), np.zeros((classes, bins))
    countdown = np.arange(classes, 0, -1, dtype=np.min_scalar_type(classes))[:, None]
    size = max(1, 2 * BLOCK_ENTRIES // classes)
    for part in (slice(start, start + size) for start in range(0, pixels, size)):
        block, ignored = planes[:, part], targets[part] == IGNORE
        own = np.where(ignored, 0, targets[part]), np.arange(block.shape[1])
        largest = block.max(0)
        prediction[part] = classes - ((block == largest) * countdown).max(0)  # the first of any ties
        with np.errstate(all="ignore"):
            probs = np.exp(block - largest) if from_logits else block.copy()
            total = probs.sum(0)
            valid = np.isfinite(total)
            if from_logits:
                probs /= total
                confidence[part], nll[part] = 1 / total, largest - block[own] + np.log(total)
            else:
                valid &= (np.abs(total - 1) <= _SUM_TOLERANCE) & (block.min(0) >= 0)
                confidence[part], nll[part] = np.minimum(largest, 1), -np.log(block[own].clip(0, 1))
        if not (valid | ignored).all():
            return Table.of_scores(checked, bins)  # it names the fault, or takes what is only rounding
        if ignored.any():
            np.copyto(probs, 0, where=ignored)
        of_label = probs[own]
        brier[part] = np.einsum("kp,kp->p", probs, probs) - 2 * of_label + 1
        _add_class_gaps(gaps, probs, own[0][~ignored], of_label[~ignored])
    kept = slice(None) if checked.kept is None else checked.kept
    full = FullScores(checked, nll[kept], brier[kept], gaps)
    return Table(confidence[kept], prediction[kept], checked.labels, bins, full)


def _add_class_gaps(gaps: Array, probs: Array, labels: Array, of_label: Array) -> None:
    """As `add_class_gaps`, for `probs` [K, pixels]."""
    bins = gaps.shape[1]

    def cells(classes: Array, values: Array) -> Array:
        return classes * bins + (np.ceil(values.astype(np.float64) * bins) - 1).clip(0, bins - 1).astype(np.int64)

    moved = np.flatnonzero(probs > 0.99 / bins)
    classes, values = moved // probs.shape[1], probs.take(moved)
    added = np.bincount(cells(classes, values), values, gaps.size).reshape(gaps.shape)
    gaps += added - np.bincount(cells(labels, of_label), minlength=gaps.size).reshape(gaps.shape)
    gaps[:, 0] += probs.sum(1) - added.sum(1)
