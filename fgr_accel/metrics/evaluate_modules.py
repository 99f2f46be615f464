"""The metrics as `evaluate` modules. `evaluate.load(module_path(name))` returns one of these.

`evaluate` passes every input through Arrow and back into Python lists, which takes hundreds of times as long as a
calibration metric, and truncates float labels. Here each batch is checked and reduced at once and kept as arrays.
Only when several processes must meet do those go through `evaluate`'s own files.
"""

import inspect
from abc import ABC, abstractmethod
from typing import Any

import datasets
import evaluate
import numpy as np

from fgr_accel._core.arrays import IGNORE, Array, Scores, as_array
from fgr_accel._core.score_maps import Ignored, as_rows
from fgr_accel._core.tasks import Risks, Task, check_task
from fgr_accel.metrics._full_scores import ace
from fgr_accel.metrics._top_label import adaptive_ece, ece, top_label
from fgr_accel.metrics._tpcr import top_classes

__all__ = ["ACE", "ECE", "TPCR"]

_SCORES = datasets.List(datasets.Value("float64"))
_LABEL = datasets.Value("int64")


class _ReducingMetric(evaluate.Metric, ABC):
    """A subclass reduces each batch to two arrays that fit its two features, and scores them. Its docstring is shown.

    For a binary or multi-label task, the probabilities and labels are kept as they are.
    """

    paper: str
    takes_tasks = True

    def __init__(
        self,
        *args: Any,
        bins: int = 15,
        from_logits: bool = False,
        task: Task = "multiclass",
        ignore_index: Ignored = IGNORE,
        **kwargs: Any,
    ) -> None:
        unknown = kwargs.keys() - inspect.signature(evaluate.Metric.__init__).parameters.keys()
        if unknown:  # `evaluate` would ignore them
            raise ValueError(
                f"Unknown options {sorted(unknown)}. This metric's own are bins, from_logits, task and ignore_index."
            )
        if not self.takes_tasks and (task, ignore_index) != ("multiclass", IGNORE):
            raise ValueError("This metric takes no task and no ignore_index.")
        self.task, self.ignore_index = check_task(task), ignore_index
        super().__init__(*args, **kwargs)
        self.bins, self.from_logits = bins, from_logits
        self._parts: list[tuple[Array, Array]] = []
        self._held_logits = from_logits

    def _info(self) -> evaluate.MetricInfo:
        description, _, inputs = inspect.cleandoc(self.__doc__ or "").partition("\n\n")
        labels = datasets.List(_LABEL) if self.task == "multilabel" else _LABEL
        features = {"predictions": _SCORES, "references": labels}
        return evaluate.MetricInfo(
            description=description,
            citation=f"https://arxiv.org/abs/{self.paper}",
            inputs_description=inputs,
            features=datasets.Features(features if self.takes_tasks else {"before": _SCORES, "after": _SCORES}),
        )

    def __len__(self) -> int:
        return sum(len(first) for first, _ in self._parts)

    def add(self, *, prediction: Any = None, reference: Any = None, **inputs: Any) -> None:
        """Add one sample."""
        row = {"predictions": prediction, "references": reference, **inputs}
        batch: dict[str, Any] = {name: [value] for name, value in row.items() if value is not None}
        self.add_batch(**batch)

    def add_batch(self, *, from_logits: bool | None = None, **inputs: Any) -> None:
        """Add a batch of samples."""
        first, second = self._take(inputs, from_logits)
        self._parts.append((first.copy(), second.copy()))  # the caller may reuse its buffers

    def compute(self, *, bins: int | None = None, from_logits: bool | None = None, **inputs: Any) -> Any:
        """The metric of the samples that were added and those given here. They are then forgotten."""
        options = {"bins": self.bins if bins is None else bins, "norm": inputs.pop("norm", "l1")}
        if any(value is not None for value in inputs.values()):
            self._parts.append(self._take(inputs, from_logits))
        elif from_logits not in (None, self._held_logits):
            raise ValueError("The batches were read as they were added. Give from_logits to evaluate.load.")
        if not self._parts:
            raise ValueError("There is no sample to measure. Call add_batch first, or give compute the inputs.")
        parts = self._parts[0] if len(self._parts) == 1 else map(np.concatenate, zip(*self._parts, strict=True))
        columns: dict[str, Any] = dict(zip(self.features, parts, strict=True))
        if self.num_process == 1:
            result = self._compute(**columns, **options)
        else:
            super().add_batch(**columns)
            result = super().compute(**options)
        self._parts = []
        return result

    def _take(self, inputs: dict[str, Any], from_logits: bool | None) -> tuple[Array, Array]:
        unknown = set(inputs) - {"predictions", "references", "before", "after"}  # `combine` gives all to each
        names = (
            list(self.features) if inputs.get(next(iter(self.features))) is not None else ["predictions", "references"]
        )
        if unknown or any(inputs.get(name) is None for name in names):
            raise ValueError(
                f"{self.name} takes {list(self.features)}, bins, norm and from_logits; got {list(inputs)}."
            )
        logits = self.from_logits if from_logits is None else from_logits
        first, second = inputs[names[0]], inputs[names[1]]
        if self.takes_tasks:
            first, second = as_rows(first, second, self.task, self.ignore_index)
        if self.task == "multiclass":
            part = self._reduce(first, second, logits)
        else:
            risks = Risks.of(first, second, logits, self.task)
            part = risks.risk, risks.outcome if self.task == "multilabel" else risks.outcome[:, 0]
        if self._parts and (logits != self._held_logits or part[0].shape[1:] != self._parts[0][0].shape[1:]):
            raise ValueError("This batch has another class count, or another from_logits, than the earlier ones.")
        self._held_logits = logits
        return part

    def _compute(self, *, bins: int, norm: str, **columns: Any) -> dict[str, float]:
        first, second = (np.asarray(columns[name]) for name in self.features)
        return {self.name: self._score(first, second, bins, norm)}

    @abstractmethod
    def _reduce(self, first: Any, second: Any, from_logits: bool) -> tuple[Array, Array]: ...

    @abstractmethod
    def _score(self, first: Array, second: Array, bins: int, norm: Any) -> float: ...


class ECE(_ReducingMetric):
    """Expected calibration error.

    Args:
        predictions: probabilities [N, K], or one column that scores class 1.
        references: class indices [N]; -100 marks a sample to ignore.
        bins: 15 unless given here or to evaluate.load.
        from_logits: True if the predictions are logits. Give it to evaluate.load to hold for every batch.
        task: given to evaluate.load. "binary" scores the probability of class 1, and "multilabel" takes [N, K] twice.
        ignore_index: given to evaluate.load. Another label to leave out, as in score maps [N, K, H, W].
        norm: "l1" (the default), "l2" or "max".

    Returns:
        ece: a fraction from 0 to 1.
    """

    paper = "1706.04599"

    def _reduce(self, first: Any, second: Any, from_logits: bool) -> tuple[Array, Array]:
        top = top_label(Scores(first, second, from_logits))
        return top.confidence[:, None], top.correct.astype("int64")

    def _score(self, first: Array, second: Array, bins: int, norm: Any) -> float:
        if self.task == "multiclass":
            return ece(confidence=first, correct=second, bins=bins, norm=norm)
        return ece(first, second, bins, norm=norm, task=self.task)


class ACE(_ReducingMetric):
    """Adaptive calibration error.

    Args:
        predictions: probabilities [N, K], or one column that scores class 1.
        references: class indices [N]; -100 marks a sample to ignore.
        bins: 15 unless given here or to evaluate.load.
        from_logits: True if the predictions are logits. Give it to evaluate.load to hold for every batch.
        task: given to evaluate.load. "binary" scores the probability of class 1, and "multilabel" takes [N, K] twice.
        ignore_index: given to evaluate.load. Another label to leave out, as in score maps [N, K, H, W].

    Returns:
        ace: a fraction from 0 to 1.
    """

    paper = "1904.01685"

    def _reduce(self, first: Any, second: Any, from_logits: bool) -> tuple[Array, Array]:
        scores = Scores(first, second, from_logits).check()
        return as_array(scores.matrix[scores.source_rows(slice(None))]), scores.labels

    def _score(self, first: Array, second: Array, bins: int, norm: Any) -> float:
        if self.task != "multiclass":
            return adaptive_ece(first, second, bins, norm=norm, task=self.task)
        if norm != "l1":
            raise ValueError(f"ACE has no {norm!r} norm.")
        return ace(first, second, bins, self._held_logits)


class TPCR(_ReducingMetric):
    """Top-1 prediction change rate.

    Args:
        before: probabilities [N, K] before calibration. Where there is no `before`, `references` holds them.
        after: probabilities [N, K] after calibration. Where there is no `before`, `predictions` holds them.
        from_logits: True if they are logits. Give it to evaluate.load to hold for every batch.

    Returns:
        tpcr: a fraction from 0 to 1.
    """

    paper = "2609.01072"
    takes_tasks = False

    def _reduce(self, first: Any, second: Any, from_logits: bool) -> tuple[Array, Array]:
        before, after, _ = top_classes(first, second, None, from_logits)
        return before[:, None], after[:, None]

    def _score(self, first: Array, second: Array, bins: int, norm: Any) -> float:
        return float((first != second).mean())
