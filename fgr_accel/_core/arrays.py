"""Turns what callers pass into checked arrays. Matrices are read in blocks that fit the cache, never copied whole."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Values = Tensor | ArrayLike
Array = NDArray[Any]

IGNORE = -100
NO_CLASS = -1  # the label of an image that shows none of the model's classes
NO_LABELS = f"Every label is {IGNORE} or was left out, so there is no sample to use. Give the true classes."
BLOCK_ENTRIES = 1 << 17
# Wide enough for bfloat16, and for a few classes printed with two decimals.
_SUM_TOLERANCE = 0.011
_ROUNDING = 1e-6
_FOR_PROBABILITIES = (
    "For probabilities, give probs=, from_logits=False or, for a file, --scores probs. Where only logits are taken, "
    "give those from before the model's softmax or sigmoid."
)


def as_tensor(values: Values, name: str) -> Tensor:
    """A tensor that shares the input's memory where it can. Python floats become float64."""
    if isinstance(values, Tensor):
        return values.detach()
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        values = [row.tolist() for row in values]
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"The rows of {name} differ in length. Give one score for each class in every row.") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be numbers, got {array.dtype} values. Use class indices, not names.")
    if array.dtype.itemsize > 8:  # torch has no extended precision
        array = array.astype(np.float64)
    if not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # read-only is fine: nothing here writes
        return torch.from_numpy(array)


def as_array(tensor: Tensor) -> Array:
    """The tensor as a NumPy array on the CPU. Half precision becomes float32."""
    return (tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor).cpu().numpy()


def vector(values: Values, name: str, rows: int | None = None) -> Array:
    """One value for each row, [N], from [N] or [N, 1]. `name` is what an error calls them."""
    array = as_array(as_tensor(values, name))
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        cure = ' For a 0 or 1 for each of several labels, give task="multilabel".' if name == "labels" else ""
        raise ValueError(f"{name} must hold one value for each row, got shape {list(array.shape)}.{cure}")
    if rows is not None and len(array) != rows:
        raise ValueError(f"Unequal lengths: {rows} rows of scores but {len(array)} {name}. Give one for each row.")
    if not len(array):
        raise ValueError(f"{name} is empty. Give at least one row.")
    return array


def class_indices(values: Values, name: str, rows: int | None, classes: int | None) -> Array:
    """Whole numbers from 0 to `classes` − 1, or `IGNORE`, as int64."""
    array = vector(values, name, rows)
    if array.dtype.kind == "f":
        _refuse(~np.isfinite(array) | (array != np.floor(array)), array, name, "must be whole class indices")
    array = array.astype(np.int64, copy=False)
    wrong = (array < 0) & (array != IGNORE)
    if classes is None:
        _refuse(wrong, array, name, f"are out of range: they start at 0 ({IGNORE} marks a row to ignore)")
    else:
        rule = f"are out of range: with {classes} classes they run from 0 to {classes - 1} ({IGNORE} is ignored)"
        _refuse(wrong | (array >= classes), array, name, rule)
    return array


def fractions(values: Values, name: str, rows: int | None = None) -> Array:
    """Numbers in [0, 1], as float64 [N]."""
    array = vector(values, name, rows).astype(np.float64)
    _refuse(
        ~((array >= 0) & (array <= 1 + _ROUNDING)), array, name, "must lie in [0, 1], not be NaN, logits or percent"
    )
    return np.minimum(array, 1, out=array)


def _refuse(wrong: Array, array: Array, name: str, rule: str) -> None:
    if wrong.any():
        row = int(wrong.argmax())
        raise ValueError(f"{name} {rule}; row {row} holds {array[row]}.")


def score_matrix(values: Values, from_logits: bool) -> Tensor:
    """Scores as [N, K ≥ 2], with their shape checked but not their values. One column is the score of class 1."""
    name = "logits" if from_logits else "probs"
    matrix = as_tensor(values, name)
    if matrix.ndim not in (1, 2) or not matrix.numel():
        raise ValueError(f"{name} must be [rows, classes] with at least one row, got shape {list(matrix.shape)}.")
    if not matrix.is_floating_point():
        matrix = matrix.cpu().double()
    if matrix.shape[1:] in ((), (1,)):
        column = matrix.reshape(-1).cpu().double()
        matrix = two_columns(column) if from_logits else torch.stack([1 - column, column], dim=1)
    return matrix


def two_columns(logits: Tensor) -> Tensor:
    """A single logit z, given as [N] or [N, 1], stands for the logits (0, z). Wider logits are returned as they are."""
    if logits.ndim == 1 or logits.shape[-1] == 1:
        return torch.stack([torch.zeros_like(logits), logits], dim=-1).reshape(-1, 2)
    return logits


def are_probabilities(matrix: Array) -> bool:
    """Whether every row of `matrix` [N, K] lies in [0, 1] and sums to 1, up to rounding."""
    in_range = matrix.min() >= -_ROUNDING and matrix.max() <= 1 + _ROUNDING
    return bool(in_range and np.abs(matrix.sum(1, dtype=np.float64) - 1).max() <= _SUM_TOLERANCE)


class Scores:
    """Logits or probabilities and, optionally, their labels. Samples labelled `IGNORE` are left out."""

    def __init__(self, values: Values, labels: Values | None, from_logits: bool, doubt: bool = True) -> None:
        self.doubt_logits = doubt and from_logits
        self.matrix = score_matrix(values, from_logits)
        self.from_logits = from_logits
        total, self.classes = self.matrix.shape
        self.kept: Array | None = None
        self.labels: Array = np.zeros(total, np.int64)
        if labels is not None:
            self.labels = class_indices(labels, "labels", total, self.classes)
            if (self.labels == IGNORE).any():
                self.kept = np.flatnonzero(self.labels != IGNORE)
                self.labels = self.labels[self.kept]

    def __len__(self) -> int:
        return len(self.labels)

    def require_rows(self) -> "Scores":
        if not len(self):
            raise ValueError(NO_LABELS)
        return self

    def source_rows(self, rows: slice) -> slice | Tensor:
        """Where these of the kept rows stand in `matrix`."""
        return rows if self.kept is None else torch.from_numpy(self.kept[rows])

    def blocks(self) -> Iterator[tuple[slice, Array, Array]]:
        """Checked blocks on the CPU: the rows that they stand for, the scores as given, and each row's argmax."""
        size = max(1, BLOCK_ENTRIES // self.classes)
        for start in range(0, len(self), size):
            rows = slice(start, start + size)
            block = as_array(self.matrix[self.source_rows(rows)])
            top = block.argmax(1)  # the first NaN, if there is one
            self._check(block, pick(block, top), start)
            yield rows, block, top

    def probabilities(self) -> Iterator[tuple[slice, Array, Array]]:
        """`blocks`, as probabilities. Softmax runs in float64."""
        for rows, block, top in self.blocks():
            yield rows, softmax(block) if self.from_logits else block, top

    def check(self) -> "Scores":
        for _ in self.blocks():
            pass
        return self

    def _check(self, block: Array, largest: Array, start: int) -> None:
        name = "logits" if self.from_logits else "probs"
        wrong = ~np.isfinite(largest)
        problem = f"{name} hold NaN or infinite values, first in row {{row}}. Check the model for overflow."
        if not (self.from_logits or wrong.any()):
            sums = np.einsum("ij->i", block)
            wrong = (np.abs(sums - 1) > _SUM_TOLERANCE) | (largest > 1 + _ROUNDING)
            if block.min() < -_ROUNDING:
                wrong |= block.min(1) < -_ROUNDING
            problem = (
                "probs are not probabilities: row {row} runs from {low:.4g} to {high:.4g} and sums to {sum:.4g}. {cure}"
            )
        if wrong.any():
            first = int(wrong.argmax())
            row, values = start + first if self.kept is None else self.kept[start + first], block[first]
            with np.errstate(invalid="ignore"):
                low, high, total = values.min(), values.max(), values.sum()
            cure = "If they are logits, pass from_logits=True or, for a file, --scores logits."
            if low >= 0 and abs(total - 1) < 0.2:
                cure = "If they were rounded, save more digits, or divide each row by its sum."
            elif low >= 0 and abs(total - 100) < 20:
                cure = "If they are percentages, divide them by 100."
            elif low >= 0 and high <= 1:
                cure += ' If each is a sigmoid of its own, pass task="multilabel" or --task multilabel.'
            raise ValueError(problem.format(row=row, low=low, high=high, sum=total, cure=cure))
        if self.doubt_logits and not start:
            refuse_probabilities(block)


def refuse_probabilities(logits: Array) -> None:
    """Refuse logits [N, K] that are plainly a softmax's output, percentages, or one sigmoid's output."""
    if len(logits) < 5 or not logits[0].min() >= 0 or not logits.min() >= 0:
        return
    if logits.shape[1] == 2 and not logits[:, 0].any():  # one column, as `two_columns` widens it
        return refuse_sigmoids(logits[:, 1])
    sums, largest = logits.sum(1, dtype=np.float64), logits.max(1)
    for total, cure in ((1, _FOR_PROBABILITIES), (100, f"Divide them by 100. {_FOR_PROBABILITIES}")):
        # An untrained model's logits are nearly constant with any sum, so rounding counts only beside a spread.
        tolerance = total * (_SUM_TOLERANCE if np.ptp(logits, axis=0).max() > total / 10 else 1e-4)
        harmless = (largest == logits.min(1)).all() or (largest == 100).all()  # uniform, or certain either way
        if np.abs(sums - total).max() <= tolerance and not harmless:
            raise ValueError(f"These were given as logits, but every row is positive and sums to {total}. {cure}")


def refuse_sigmoids(logits: Array) -> None:
    """Refuse logits that stay within [0, 1] although their spread would carry real ones beyond it.

    A weak model's logits may lie within [0, 1] too, but they thin out towards its ends.
    """
    if logits.size < 20 or not 0 <= logits.min() < logits.max() <= 1 or np.isin(logits, (0, 1)).all():
        return
    mean, spread = float(logits.mean()), float(logits.std()) * math.sqrt(2)
    inside = (math.erf((1 - mean) / spread) + math.erf(mean / spread)) / 2  # for a normal distribution
    if inside**logits.size < 1e-4 or (logits.min() < 0.01 and logits.max() > 0.99):
        raise ValueError(f"These were given as logits, but they fill the range from 0 to 1. {_FOR_PROBABILITIES}")


def pick(block: Array, columns: Array) -> Array:
    """One entry of each row."""
    return block[np.arange(len(block)), columns]


def softmax(logits: Array) -> Array:
    return torch.from_numpy(logits).softmax(1, dtype=torch.float64).numpy()
