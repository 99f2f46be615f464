"""Metrics over more samples than memory holds, and over several processes."""

import zlib
from typing import Any, Self

import numpy as np
import torch

from fgr_accel._core.arrays import IGNORE, Array, Values, as_tensor
from fgr_accel._core.score_maps import Ignored, as_maps, as_rows, mark_ignored
from fgr_accel._core.tasks import Task, check_task
from fgr_accel.metrics._bins import check_bins
from fgr_accel.metrics._intervals import Interval
from fgr_accel.metrics._measure import measure
from fgr_accel.metrics._registry import METRICS, MetricInfo, metric_info
from fgr_accel.metrics._risk import mean_binned_error
from fgr_accel.metrics._statistics import gap_excess, interval_ends
from fgr_accel.metrics._table import Table, map_table
from fgr_accel.metrics._top_label import given_top_label
from fgr_accel.predictions import Predictions

_RESAMPLES, _FEWEST_IMAGES = 1000, 10
_BINNED = ("ece", "risk_ece")

Sums = dict[str, Array]  # the count of "rows", and the `Streaming.sums` of each metric


class Accumulator:
    """Collects batches into the sums of equal-width bins, so that its memory does not grow with the samples.

    `compute` gives `rows`, `accuracy`, `ece`, `ece_l2`, `mce`, `overconfidence` and, from full scores,
    `classwise_ece`, `nll` and `brier`: exactly as the functions would on all samples at once. For risks it gives the
    metrics that are means or binned. Score maps are read an image at a time, in their own precision.

    Args:
        bins: the number of bins.
        from_logits: whether `update` is given logits.
        keep_scores: keep every sample as well, so that `compute` gives all of `measure`, equal-mass metrics included.
        accelerator: the `Accelerator` that prepared the loader. Call `update` within the loop, on each process's own
            batch: samples that pad the last batch are dropped. Every process must then call `compute`.
        task: "binary" or "multilabel", for the metrics of the risk.
        ignore_index: a label to leave out besides −100, or several. Add the background to measure the foreground.

    Examples:
        >>> from fgr_accel.metrics import Accumulator
        >>> accumulator = Accumulator()
        >>> accumulator.update([[0.25, 0.75]] * 2, [1, 1])
        >>> accumulator.update([[0.25, 0.75]] * 2, [0, 0])
        >>> result = accumulator.compute()
        >>> result["rows"], result["ece"]
        (4, 0.25)
    """

    def __init__(
        self,
        bins: int = 15,
        *,
        from_logits: bool = False,
        keep_scores: bool = False,
        accelerator: Any = None,
        task: Task = "multiclass",
        ignore_index: Ignored = IGNORE,
    ) -> None:
        check_bins(bins)
        self._bins, self._from_logits, self._keep_scores = bins, from_logits, keep_scores
        self._accelerator, self._task, self._ignore_index = accelerator, check_task(task), ignore_index
        self.reset()

    def reset(self) -> None:
        """Forget all samples."""
        self._sums: Sums = {}
        self._kept: list[dict[str, torch.Tensor]] = []
        self._resampled: Sums = {}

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
            probs: probabilities [N, K], or logits if the accumulator was made with `from_logits=True`; or
                score maps [N, K, H, W].
            labels: class indices [N] or [N, H, W]; for a multi-label task, 0 or 1 for each score.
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
        if batch.keys() != {"probs", "labels"}:
            return self._add_top_label({name: batch.get(name) for name in given})
        scores, targets = as_maps(batch["probs"], batch["labels"], self._task)
        if scores.ndim <= 2:
            self._add_rows(*as_rows(scores, targets, self._task, self._ignore_index))
            return
        for image, mask in zip(scores, targets, strict=True):
            if self._task == "multiclass" and len(image) > 1 and not self._keep_scores:
                mask = mark_ignored(mask, self._ignore_index)
                sums = self._add_table(map_table(image, mask, self._from_logits, self._bins), {})
            else:
                sums = self._add_rows(*as_rows(image[None], mask[None], self._task, self._ignore_index))
            self._resampled = _added(self._resampled, _resampled(sums))

    def merge(self, other: "Accumulator") -> Self:
        """Add the samples of another accumulator.

        Args:
            other: an accumulator with the same `bins`, `from_logits` and `keep_scores`. It is not changed.

        Returns:
            This accumulator.
        """
        if any(vars(self)[name] != vars(other)[name] for name in ("_bins", "_from_logits", "_keep_scores", "_task")):
            raise ValueError("Only accumulators with the same bins, from_logits, keep_scores and task can be merged.")
        self._add(other._sums, other._kept, other._resampled)
        return self

    def compute(self) -> dict[str, float]:
        """The metrics of all samples so far, on all processes. The samples are not forgotten.

        Returns:
            The count of `rows`, and each metric under its name in `measure`.
        """
        whole = self._gathered()
        rows = int(whole._sums["rows"])
        if self._keep_scores:
            fields: Any = {name: torch.cat([batch[name] for batch in whole._kept]) for name in whole._kept[0]}
            return measure(Predictions(**fields, task=self._task), self._bins)
        result: dict[str, float] = {"rows": rows}
        for name, info in METRICS.items():
            if info.streaming is not None and name in whole._sums:
                result[name] = info.streaming.value(whole._sums[name], rows)
        return result

    def classwise(self) -> list[float]:
        """The ECE of each class's probability, or of each label's risk. Every process must call this.

        Returns:
            A fraction for each class, whose mean is `classwise_ece`; or for each label, NaN if it was never known.
        """
        sums = self._gathered()._sums
        if self._task == "multilabel":
            return [mean_binned_error(label[None]) for label in sums["risk_ece"]]
        if "classwise_ece" not in sums:
            raise ValueError("This needs every class's score, but only the top class's was given.")
        return (np.abs(sums["classwise_ece"]).sum(1) / sums["rows"]).tolist()

    def interval(self, metric: str = "ece", *, level: float = 0.95) -> Interval:
        """A bootstrap interval over whole score maps, since the pixels of one image are far from independent.

        Every process must call this. For other scores, use the function `interval`.

        Args:
            metric: "accuracy", "ece", "overconfidence", "nll" or "brier"; or a metric of the risk that is streamed
                and has an interval.
            level: the share of such intervals that should hold the true value.

        Returns:
            The metric on all pixels, and the ends of the interval.
        """
        whole = self._gathered()
        return _image_interval(metric_info(metric, self._task), whole._sums, whole._resampled, level)

    def _gathered(self) -> "Accumulator":
        whole = self
        if self._accelerator is not None:
            from accelerate.utils import gather_object

            whole = Accumulator(self._bins)
            for state in gather_object([(self._sums, self._kept, self._resampled)]):
                whole._add(*state)
        if not whole._sums.get("rows", 0):
            raise ValueError(f"There is no sample to measure. Call update() first, with labels other than {IGNORE}.")
        return whole

    def _add_rows(self, scores: torch.Tensor, labels: torch.Tensor) -> Sums:
        table = Table.of_task(scores, labels, self._from_logits, self._task, self._bins)
        if self._task != "multilabel":
            scores, labels = table.full.scores.matrix, labels.reshape(-1)
        return self._add_table(table, {"logits" if self._from_logits else "probs": scores, "labels": labels})

    def _add_top_label(self, batch: dict[str, Any]) -> None:
        rows = given_top_label(from_logits=self._from_logits, **batch)
        if self._task != "multiclass":
            raise ValueError(f"The task {self._task!r} needs probs and labels, and not confidence and correct.")
        # The classes are unknown, so every label is 1, and the prediction is 1 where it is right.
        table = Table(rows.confidence, rows.correct, np.ones_like(rows.correct), self._bins)
        columns = {"confidences": table.confidence, "predictions": table.prediction, "labels": table.label}
        self._add_table(table, {name: torch.from_numpy(column) for name, column in columns.items()})

    def _add_table(self, table: Table, kept: dict[str, torch.Tensor]) -> Sums:
        sums = {"rows": np.array(len(table))}
        for name, info in METRICS.items():
            if info.streaming is not None and info.applies_to(table):
                sums[name] = info.streaming.sums(table)
        self._add(sums, [{k: v.to("cpu", copy=True) for k, v in kept.items()}] if self._keep_scores else [], {})
        return sums

    def _add(self, sums: Sums, kept: list[dict[str, torch.Tensor]], resampled: Sums) -> None:
        shapes = [{name: values.shape for name, values in side.items()} for side in (self._sums, sums)]
        if all(shapes) and shapes[0] != shapes[1]:
            raise ValueError("These samples have another class count, or another form of input, than the earlier ones.")
        self._sums, self._resampled = _added(self._sums, sums), _added(self._resampled, resampled)
        self._kept += kept

    def _real_rows(self, rows: int) -> int:
        """How many of this batch's samples come before Accelerate's padding, which fills up the last global batch."""
        accelerator = self._accelerator
        if accelerator is None or accelerator.num_processes == 1 or not accelerator.even_batches:
            return rows
        state = accelerator.gradient_state
        if not state.end_of_dataloader or state.remainder <= 0:
            return rows
        return max(state.remainder - accelerator.process_index * rows, 0)


def _added(total: Sums, sums: Sums) -> Sums:
    return total | {name: total.get(name, 0) + values for name, values in sums.items()}


def _resampled(sums: Sums) -> Sums:
    """What one image adds to each resample of a bootstrap over whole images, and to the count of images and pixels.

    It joins each resample a Poisson(1) number of times, which needs no knowledge of the other images.
    """
    kept = {name: values for name, values in sums.items() if name == "rows" or METRICS[name].interval is not None}
    # The image seeds its own counts, so neither the order nor the division among processes matters.
    seed = zlib.crc32(b"".join(values.tobytes() for values in kept.values()))
    counts = np.random.default_rng(seed).poisson(1, _RESAMPLES)
    with np.errstate(invalid="ignore"):  # an infinite NLL
        resampled = {name: np.multiply.outer(counts, values) for name, values in kept.items()}
    return resampled | {"images": np.sign(sums["rows"]), "pixels": sums["rows"]}


def _image_interval(info: MetricInfo, totals: Sums, resampled: Sums, level: float) -> Interval:
    """`totals` are the sums of all images, each taken once, and `resampled` is the total of `_resampled`."""
    images, pixels = resampled.get("images", 0), int(resampled.get("pixels", 0))
    if pixels != totals["rows"] or images < _FEWEST_IMAGES:
        raise ValueError(
            f"This interval resamples score maps. It needs {_FEWEST_IMAGES} of them or more, and nothing else; "
            f"there are {images}. For other scores, use fgr_accel.metrics.interval."
        )
    if info.streaming is None or info.name not in resampled:
        raise ValueError(f"There is no interval for {info.name!r}. Choose one of {sorted(METRICS.keys() & resampled)}.")
    value, filled = info.streaming.value(totals[info.name], pixels), resampled["rows"] > 0
    resamples, rows = resampled[info.name][filled], resampled["rows"][filled]
    if info.name in _BINNED:
        gaps, drawn = _gaps(totals[info.name]), np.array([_gaps(sums) for sums in resamples])
        standard_errors = drawn.std(0)
        least, most = np.array([gap_excess(gaps, one, standard_errors) for one in drawn]).T
    else:
        least = most = value - np.array(list(map(info.streaming.value, resamples, rows)))
    return Interval(value, *np.clip(interval_ends(value, least, most, level), *info.bounds).tolist())


def _gaps(sums: Array) -> Array:
    """The weighted gaps whose absolute values add up to the ECE, from bin sums [3, bins] or [labels, 3, bins]."""
    count, score, hits = np.moveaxis(sums.reshape(-1, *sums.shape[-2:]), 1, 0)
    rows = count.sum(1, keepdims=True)
    return ((hits - score) / np.maximum(rows, 1) / np.count_nonzero(rows)).ravel()
