"""One column or array of a file, and its cells as numbers, classes or text."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from fgr_accel._core.arrays import Array, as_array
from fgr_accel.predictions._names import meaning_of

_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,\[\]]+)""")
# What str() makes of a torch or NumPy number, such as tensor(3, device='cuda:0') or np.float32(0.5).
_WRAPPED_NUMBER = re.compile(r"(?:tensor|np\.\w+)\(([^()=]*?)(?:,\s*\w+=[^()]*)?\)")
_SPREADSHEET_SPELLINGS = str.maketrans({",": ".", "−": "-", "%": None})


class Column:
    """A named column or array. It is read when first needed, so unrelated columns cost nothing.

    Args:
        name: its name in the file.
        read: returns its content, as an array or a tensor.
        place: says where a row is in the file, such as "line 5".
    """

    def __init__(self, name: str, read: Callable[[], Any], place: Callable[[int], str] = "row {}".format) -> None:
        self.name, self.place, self._read = name, place, read
        self.meaning = meaning_of(name)

    @cached_property
    def stored(self) -> Any:
        """The content as the file has it."""
        return self._read()

    @cached_property
    def values(self) -> Array:
        """The cells as [N], or as [N, K] if each holds several values. Text is an array of objects."""
        values = as_array(self.stored) if isinstance(self.stored, Tensor) else np.asarray(self.stored)
        if not values.ndim or not values.size:
            raise ValueError(f"{self.name} has no rows. Give one value for each row.")
        if values.dtype.kind in "SU":
            values = values.astype(str).astype(object)
        if values.dtype == object and values.ndim == 1:
            values = self._unpack_lists(values)
        values = values.reshape(len(values), *(size for size in values.shape[1:] if size != 1))
        if values.ndim > 2:
            raise ValueError(f"{self.name} has the shape {list(values.shape)}. Give one row of scores for each label.")
        return values

    @cached_property
    def numbers(self) -> Array:
        """`values` as numbers. Text may have a decimal comma, a typographic minus or a percent sign."""
        if self._as_numbers is None:
            raise self.error(self.first_text_row(), "not a number. Correct it.")
        self._require_filled()
        return self._as_numbers

    @property
    def is_readable(self) -> bool:
        """False for a pickled array or lists of unequal length. That is no fault in a column that nothing needs."""
        try:
            return self.values is not None
        except ValueError:
            return False

    @property
    def is_numeric(self) -> bool:
        """Whether every cell that is filled in holds numbers."""
        return self._as_numbers is not None

    @property
    def has_fractions(self) -> bool:
        """Whether it holds numbers that are not all whole, as scores are and classes are not."""
        numbers = self._as_numbers
        return numbers is not None and numbers.dtype.kind == "f" and bool((np.abs(np.modf(numbers)[0]) > 0).any())

    @cached_property
    def text(self) -> Array:
        """`values` as strings without surrounding space."""
        self._require_filled()
        return self.strings.astype(str)

    @cached_property
    def classes(self) -> Array:
        """One class for each row: int64 if all are whole numbers, true or false, and otherwise their names."""
        if self.values.ndim == 2:
            return one_hot_classes(self.numbers, self)
        if not self.is_numeric:
            return self.text
        numbers = self.numbers
        if numbers.dtype.kind == "f" and (wrong := (numbers != np.floor(numbers)) | (np.abs(numbers) > 2**62)).any():
            raise self.error(int(wrong.argmax()), "but classes must be whole class indices or names.")
        return numbers.astype(np.int64)

    def first_entries(self) -> "Column":
        """The column of each row's first value."""
        return self if self.values.ndim == 1 else Column(self.name, lambda: self.values[:, 0], self.place)

    @cached_property
    def gaps(self) -> Array:
        """Which cells are empty."""
        return self.strings == "" if self.values.dtype == object else pd.isna(self.values)

    def first_text_row(self) -> int:
        """The first row that is filled in with something other than numbers."""
        rows = (row for row, cells in enumerate(self.strings) if _parse_numbers(np.ravel(cells)) is None)
        return next(rows, 0)

    def error(self, row: int, complaint: str) -> ValueError:
        """An error that quotes a cell and says where it is."""
        return ValueError(f"{self.place(row)}: {self.name} is {str(self.values[row])[:40]!r}, {complaint}")

    def decimal_marks(self) -> set[str]:
        """Which of the point and the comma its numbers use."""
        if self.values.dtype != object:
            return {"."} if self.has_fractions else set()
        joined = "".join(cell for cell in self.values.ravel() if isinstance(cell, str))
        return {mark for mark in ".," if mark in joined}

    @cached_property
    def strings(self) -> Array:
        """`text`, in which a cell may be empty."""
        cells = np.where(pd.isna(self.values), "", self.values.astype(object)).ravel()
        strings = [
            _WRAPPED_NUMBER.sub(r"\1", text) if text.startswith(("tensor(", "np.")) else text.strip()
            for text in map(str, cells)
        ]
        return np.array(strings, object).reshape(self.values.shape)

    @cached_property
    def _as_numbers(self) -> Array | None:
        if self.values.dtype.kind in "biuf":
            return self.values
        numbers = _parse_numbers(self.strings.ravel())
        return None if numbers is None else numbers.reshape(self.values.shape)

    def _require_filled(self) -> None:
        if self.values.ndim == 1 and self.gaps.any():
            raise ValueError(
                f"{self.place(int(self.gaps.argmax()))}: {self.name} is empty or NaN. Fill it in or drop the row, and "
                "check that the file is not cut off."
            )

    def _unpack_lists(self, cells: Array) -> Array:
        """Cells that are lists, or the text that Python and NumPy print for one, become the rows of a matrix."""
        first = cells[0]
        if isinstance(first, list | np.ndarray):
            rows: Sequence[Any] = [np.ravel(np.array(cell, object)) for cell in cells]
        elif isinstance(first, str) and first.startswith(("[", "tensor([")) and first.endswith(("]", ")")):
            texts = [_WRAPPED_NUMBER.sub(r"\1", str(cell)) for cell in cells]
            if not all(text.endswith("]") for text in texts[:2]):
                return cells
            rows = [["".join(groups) for groups in _LIST_ITEM.findall(text)] for text in texts]
        else:
            return cells
        for row, entries in enumerate(rows):
            if len(entries) != len(rows[0]) or not len(entries):
                raise ValueError(
                    f"{self.place(row)}: the rows of {self.name!r} differ in length. Give one score for each class."
                )
        return np.array(rows, object)


def _parse_numbers(strings: Array) -> Array | None:
    """Strings as float64, with NaN for an empty one; None if any is not a number. True and false are 1 and 0."""
    words = {"": "nan", "true": "1", "false": "0"}
    try:
        numbers = [float(words.get(text.lower(), text).translate(_SPREADSHEET_SPELLINGS)) for text in strings]
    except ValueError:
        return None
    if any("_" in text for text in strings):  # Python reads 1_0 as ten
        return None
    return np.array(numbers) / np.where([text.endswith("%") for text in strings], 100, 1)


def stack(columns: Sequence[Column]) -> Array:
    """The numbers of several columns as a matrix [N, K], or those of a single column as they are."""
    marks: set[str] = set()
    for column in columns:
        if len(columns) > 1 and column.numbers.shape != columns[0].numbers.shape[:1]:
            raise ValueError(f"{columns[0].name} and {column.name} must each hold one number for every row.")
        marks |= column.decimal_marks()
        if len(marks) > 1:
            raise ValueError(
                f"The numbers use both '.' and ',', first in {column.name}. Use one decimal mark and no thousands mark."
            )
    return columns[0].numbers if len(columns) == 1 else np.stack([column.numbers for column in columns], axis=1)


def one_hot_classes(matrix: Array, column: Column) -> Array:
    """The position of the 1 in each row of `matrix` [N, K]. `column` names the rows in an error."""
    wrong = ((matrix == 1).sum(1) != 1) | ((matrix != 0).sum(1) != 1)
    if wrong.any():
        raise ValueError(
            f"{column.place(int(wrong.argmax()))}: the labels in {column.name} are not one-hot. Give one class for "
            "each row or, for a multi-label task, --task multilabel. Soft labels are not supported."
        )
    return matrix.argmax(1)
