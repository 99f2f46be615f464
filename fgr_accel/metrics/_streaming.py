"""Metrics over more rows than memory holds, and over several processes."""

from typing import Any, Self

import numpy as np
import torch

from fgr_accel._core.arrays import IGNORE, Array, Scores, Values, as_tensor
from fgr_accel.metrics._bins import check_bins
from fgr_accel.metrics._measure import measure
from fgr_accel.metrics._registry import METRICS
from fgr_accel.metrics._table import Table
from fgr_accel.metrics._top_label_inputs import top_label_or_empty
from fgr_accel.predictions import Predictions


class Accumulator:
    """Collects batches into the sums of equal-width bins, so that its memory does not grow with the rows.

    `compute` gives `rows`, `accuracy`, `ece`, `ece_l2`, `mce`, `overconfidence` and, from full scores,
    `classwise_ece`, `nll` and `brier`: exactly as the functions would on all rows at once.

    Args:
        bins: the number of bins.
        from_logits: whether `update` is given logits.
        keep_scores: keep every row as well, so that `compute` gives all of `measure`, equal-mass metrics included.
        accelerator: the `Accelerator` that prepared the loader. Call `update` within the loop, on each process's own
            batch: rows that pad the last batch are dropped. Every process must then call `compute`.

    Example:
        >>> from fgr_accel.metrics import Accumulator
        >>> accumulator = Accumulator()
        >>> accumulator.update([[0.25, 0.75]] * 2, [1, 1])
        >>> accumulator.update([[0.25, 0.75]] * 2, [0, 0])
        >>> result = accumulator.compute()
        >>> result["rows"], result["ece"]
        (4, 0.25)
    """

    def __init__(
        self, bins: int = 15, *, from_logits: bool = False, keep_scores: bool = False, accelerator: Any = None
    ) -> None:
        check_bins(bins)
        self._bins, self._from_logits, self._keep_scores = bins, from_logits, keep_scores
        self._accelerator = accelerator
        self.reset()

    def reset(self) -> None:
        """Forget all rows."""
        self._sums: dict[str, Array] = {}
        self._kept: list[dict[str, torch.Tensor]] = []

    def update(
        self,
        probs: Values | None = None,
        labels: Values | None = None,
        *,
        confidence: Values | None = None,
        correct: Values | None = None,
    ) -> None:
        """Add a batch. Tensors on a GPU are copied to the CPU, which waits for the device.

        Args:
            probs: probabilities [N, K], or logits if the accumulator was made with `from_logits=True`.
            labels: class indices [N]. Rows labelled −100 are left out.
            confidence: the top class's probability [N]. Give it with `correct`, in place of `probs` and `labels`.
            correct: whether each prediction was right, [N].
        """
        given = {"probs": probs, "labels": labels, "confidence": confidence, "correct": correct}
        batch = {
            name: torch.atleast_1d(as_tensor(values, name)) for name, values in given.items() if values is not None
        }
        if len({values.shape[:1] for values in batch.values()}) == 1:  # or else the checks below name the fault
            batch = {name: values[: self._real_rows(len(values))] for name, values in batch.items()}
            if not len(next(iter(batch.values()))):
                return
        if batch.keys() == {"probs", "labels"}:
            scores = Scores(batch["probs"], batch["labels"], self._from_logits)
            table = Table.of_scores(scores, self._bins)
            kept = {"logits" if self._from_logits else "probs": scores.matrix, "labels": batch["labels"].reshape(-1)}
        else:
            rows = top_label_or_empty(from_logits=self._from_logits, **{name: batch.get(name) for name in given})
            # The classes are unknown, so every label is 1, and the prediction is 1 where it is right.
            table = Table(rows.confidence, rows.correct, np.ones_like(rows.correct), self._bins)
            columns = {"confidences": table.confidence, "predictions": table.prediction, "labels": table.label}
            kept = {name: torch.from_numpy(column) for name, column in columns.items()}
        sums = {"rows": np.array(len(table))}
        for name, info in METRICS.items():
            if info.streaming is not None and info.applies_to(table):
                sums[name] = info.streaming.sums(table)
        self._add(sums, [{k: v.to("cpu", copy=True) for k, v in kept.items()}] if self._keep_scores else [])

    def merge(self, other: "Accumulator") -> Self:
        """Add the rows of another accumulator.

        Args:
            other: an accumulator with the same `bins`, `from_logits` and `keep_scores`. It is not changed.

        Returns:
            This accumulator.
        """
        if (self._bins, self._from_logits, self._keep_scores) != (other._bins, other._from_logits, other._keep_scores):
            raise ValueError("Only accumulators with the same bins, from_logits and keep_scores can be merged.")
        self._add(other._sums, other._kept)
        return self

    def compute(self) -> dict[str, float]:
        """The metrics of all rows so far, on all processes. The rows are not forgotten.

        Returns:
            The count of `rows`, and each metric under its name in `measure`.
        """
        whole = self
        if self._accelerator is not None:
            from accelerate.utils import gather_object

            whole = Accumulator(self._bins)
            for state in gather_object([(self._sums, self._kept)]):
                whole._add(*state)
        rows = int(whole._sums.get("rows", 0))
        if not rows:
            raise ValueError(f"There is no row to measure. Call update() first, with labels other than {IGNORE}.")
        if self._keep_scores:
            fields: Any = {name: torch.cat([batch[name] for batch in whole._kept]) for name in whole._kept[0]}
            return measure(Predictions(**fields), self._bins)
        result: dict[str, float] = {"rows": rows}
        for name, info in METRICS.items():
            if info.streaming is not None and name in whole._sums:
                result[name] = info.streaming.value(whole._sums[name], rows)
        return result

    def _add(self, sums: dict[str, Array], kept: list[dict[str, torch.Tensor]]) -> None:
        shapes = [{name: values.shape for name, values in side.items()} for side in (self._sums, sums)]
        if all(shapes) and shapes[0] != shapes[1]:
            raise ValueError("These rows have another class count, or another form of input, than the earlier ones.")
        self._sums |= {name: self._sums.get(name, 0) + values for name, values in sums.items()}
        self._kept += kept

    def _real_rows(self, rows: int) -> int:
        """How many of this batch's rows come before Accelerate's padding, which fills up the last global batch."""
        accelerator = self._accelerator
        if accelerator is None or accelerator.num_processes == 1 or not accelerator.even_batches:
            return rows
        state = accelerator.gradient_state
        if not state.end_of_dataloader or state.remainder <= 0:
            return rows
        return max(state.remainder - accelerator.process_index * rows, 0)
