"""The base of the `evaluate` modules in spaces/.

`evaluate` passes every input through Arrow and back into Python lists, which takes hundreds of times as long as a
calibration metric, and truncates float labels. Here each batch is checked and reduced at once and kept as arrays.
Only when several processes must meet do those go through `evaluate`'s own files.
"""

import inspect
from typing import Any

import datasets
import evaluate
import numpy as np

from fgr_accel._core.arrays import IGNORE, Array
from fgr_accel._core.score_maps import Ignored, as_rows
from fgr_accel._core.tasks import Risks, Task, check_task

SCORES = datasets.List(datasets.Value("float64"))
LABEL = datasets.Value("int64")


class ReducingMetric(evaluate.Metric):
    """A subclass gives `_reduce`, which returns two arrays that fit its two features, and `_score`.

    One that sets `takes_tasks` also takes `task` and `ignore_index`. For a binary or multi-label task, the scores and
    labels are kept as they are, and `_score_risks` measures them.
    """

    takes_tasks = False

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

    def _features(self) -> datasets.Features:
        labels = datasets.List(LABEL) if self.task == "multilabel" else LABEL
        return datasets.Features({"predictions": SCORES, "references": labels})

    def __len__(self) -> int:
        return sum(len(first) for first, _ in self._parts)

    def add(self, *, prediction: Any = None, reference: Any = None, **inputs: Any) -> None:
        """Add one row."""
        row = {"predictions": prediction, "references": reference, **inputs}
        batch: dict[str, Any] = {name: [value] for name, value in row.items() if value is not None}
        self.add_batch(**batch)

    def add_batch(self, *, from_logits: bool | None = None, **inputs: Any) -> None:
        """Add a batch of rows."""
        first, second = self._take(inputs, from_logits)
        self._parts.append((first.copy(), second.copy()))  # the caller may reuse its buffers

    def compute(self, *, bins: int | None = None, from_logits: bool | None = None, **inputs: Any) -> Any:
        """The metric of the rows that were added and those given here. They are then forgotten."""
        options = {"bins": self.bins if bins is None else bins, "norm": inputs.pop("norm", "l1")}
        if any(value is not None for value in inputs.values()):
            self._parts.append(self._take(inputs, from_logits))
        elif from_logits not in (None, self._held_logits):
            raise ValueError("The batches were read as they were added. Give from_logits to evaluate.load.")
        if not self._parts:
            raise ValueError("There is no row to measure. Call add_batch first, or give compute the inputs.")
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
        score = self._score if self.task == "multiclass" else self._score_risks
        return {self.name: score(first, second, bins, norm)}

    def _score_risks(self, probs: Array, labels: Array, bins: int, norm: Any) -> float:
        raise NotImplementedError

    def _reduce(self, first: Any, second: Any, from_logits: bool) -> tuple[Array, Array]:
        raise NotImplementedError

    def _score(self, first: Array, second: Array, bins: int, norm: Any) -> float:
        raise NotImplementedError
