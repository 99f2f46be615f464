"""One split of a data set as images and named columns, and the labels and domains in those columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fgr_accel._core.arrays import IGNORE, Array
from fgr_accel._core.classes import cell_text, find_classes, label_sets, spelling_key

PLAIN_LABEL_COLUMNS = ("label", "labels", "fine_label")
LABEL_COLUMNS = (*PLAIN_LABEL_COLUMNS, "class", "class_name", "category", "target")
_MOST_CLASSES = 100_000
_MISSING = ("NaN", "nan", "NA", "N/A", "n/a", "#N/A", "NULL", "null")
_FLAGS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0, str(IGNORE): IGNORE}


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What the user says about a data set, and the class names of the model that it is for, if it has any.

    A column is named only where its name is no usual one. `domain_column` reads folders as <domain>/<class>/<image>.
    `encoding` is that of a metadata file or a class map.
    """

    image_column: str | None = None
    label_column: str | None = None
    domain_column: str | None = None
    encoding: str = "utf-8"
    known: Sequence[str] | None = None


@dataclass
class Table:
    """One split of a data set.

    Attributes:
        source: What a message calls it.
        images: As `Images.table`.
        columns: A list or an Arrow array for each column, with a value for each image. None is an empty cell.
        numbered: For the columns of numbers that stand for names, those names.
        empty_classes: The class folders without images. None if the labels are not the names of folders.
    """

    source: str
    images: Any
    columns: Mapping[str, Any]
    numbered: Mapping[str, Sequence[str]] = field(default_factory=dict)
    empty_classes: list[str] | None = None

    def values(self, column: str) -> list[Any]:
        values = self.columns[column]
        return values if isinstance(values, list) else values.to_pylist()

    def domains(self, chosen: str | None, rows: Array) -> Array | None:
        """The domain of each of `rows`, if a column is chosen."""
        if chosen is None:
            return None
        column = require_column(self.columns, chosen, (), "--domain-column", self.source)
        values = np.array(self.values(column), object)[rows].tolist()
        if None in values:
            raise ValueError(
                f"Row {rows[values.index(None)]} has no value in the domain column {column!r}. Fill it in."
            )
        return np.array([self.numbered[column][value] for value in values] if column in self.numbered else values, str)

    def labels(self, reading: Reading) -> tuple[list[str], Array, bool]:
        """The class names, each image's index among them (negative for none), and whether the data sets their order."""
        if not find_column(self.columns, LABEL_COLUMNS) and (flags := self._flags(reading)) is not None:
            if len(several := np.flatnonzero((flags == 1).sum(1) > 1)):
                raise ValueError(f"Row {several[0]} of {self.source} has several labels. Is it --task multilabel?")
            return list(reading.known or ()), np.where((flags == 1).any(1), flags.argmax(1), -1), True
        column = require_column(self.columns, reading.label_column, LABEL_COLUMNS, "--label-column", self.source)
        values = self.values(column)
        if any(isinstance(value, list) for value in values):
            raise ValueError(
                f"Column {column!r} holds lists. Only a multi-label checkpoint takes those; give one label a row."
            )
        if column in self.numbered:
            names, indices = list(self.numbered[column]), np.array([-1 if v is None else v for v in values], np.int64)
            if indices.max(initial=0) >= len(names):
                raise ValueError(f"Label {indices.max()} in column {column!r} is past its {len(names)} class names.")
            return names, indices, True
        is_table = self.empty_classes is None
        texts = {value: cell_text(value) for value in set(values) - {None, *(_MISSING if is_table else ())}}
        wrong = [value for value, text in texts.items() if not text.removeprefix("-").isdecimal()]
        if is_table and not wrong:
            if (largest := max(map(int, texts.values()), default=0)) >= _MOST_CLASSES:
                raise ValueError(f"Label {largest} in {column!r} is no class index: the limit is {_MOST_CLASSES:,}.")
            return list(map(str, range(largest + 1))), np.array([int(texts.get(value, -1)) for value in values]), True
        if fractions := [value for value in wrong if not isinstance(value, str)]:
            raise ValueError(f"Column {column!r} holds {fractions[0]}, not class indices. Check --label-column.")
        names = sorted(set(map(str, texts)))
        position = {name: index for index, name in enumerate(names)}
        return names, np.array([position[str(value)] if value in texts else -1 for value in values], np.int64), False

    def label_sets(self, reading: Reading) -> Array:
        """A multi-label task's labels [N, K], in the order of `reading.known`."""
        names = list(reading.known or ())
        if (flags := self._flags(reading)) is not None:
            return flags
        if self.empty_classes is not None or not (reading.label_column or find_column(self.columns, LABEL_COLUMNS)):
            raise ValueError(
                f"The model is multi-label, so class folders cannot label its images. {self.source} needs a table, "
                f"such as a metadata.csv with file_name, that has a column of 0 and 1 for each of {names[:8]}, or a "
                "column that lists each image's labels (--label-column)."
            )
        column = require_column(self.columns, reading.label_column, LABEL_COLUMNS, "--label-column", self.source)
        spelt = {spelling_key(name) for name in names}
        rows = [row if isinstance(row, list) else _items(row, spelt) for row in self.values(column)]
        if column in self.numbered and not all(name.isdecimal() for name in names):
            rows = [[self.numbered[column][int(item)] for item in row] for row in rows]
        return label_sets(rows, names)

    def _flags(self, reading: Reading) -> Array | None:
        """The labels [N, K], if each of the model's classes has a column of its own."""
        if not (columns := class_columns(list(self.columns), reading)):
            return None
        flags = [[_FLAGS.get(spelling_key(cell_text(value))) for value in self.values(column)] for column in columns]
        for column, values in zip(columns, flags, strict=True):
            if None in values:
                raise ValueError(
                    f"Row {values.index(None)} of {self.source} has {self.values(column)[values.index(None)]!r} in "
                    f"{column!r}: a label other than 0, 1, or -100 for an unknown one."
                )
        return np.array(flags, np.int64).T


def class_columns(columns: Sequence[str], reading: Reading) -> list[str]:
    """The column of each of the model's classes. Empty unless all have one, and no label column is chosen."""
    if reading.label_column is not None or not reading.known or len(columns) < len(reading.known):
        return []
    column_of = dict(zip(find_classes(columns, reading.known), columns, strict=True))
    found = [column_of[output] for output in range(len(reading.known)) if output in column_of]
    return found if len(found) == len(reading.known) else []


def find_column(columns: Any, wanted: Sequence[str]) -> str | None:
    """The first of the `wanted` columns that is there, in any spelling."""
    spelt = {spelling_key(name): name for name in columns} | {name: name for name in columns}
    return next((spelt[key] for name in wanted for key in (name, spelling_key(name)) if key in spelt), None)


def require_column(columns: Any, chosen: str | None, usual: Sequence[str], flag: str, source: str) -> str:
    wanted = usual if chosen is None else [chosen]
    if (found := find_column(columns, wanted)) is None:
        raise ValueError(f"{source} has no column {wanted[0]!r}, only {list(columns)}. Choose one with {flag}.")
    return found


def _items(cell: Any, names: set[str]) -> list[str]:
    """The labels that a cell lists, as in "cat dog", "cat|dog" or "['cat', 'dog']". `names` are never split."""
    text = "" if cell is None else cell_text(cell)
    for separator in (r"[|;]", ",", r"\s"):
        items = [item.strip("[]()'\" ") for item in re.split(separator, text)]
        if all(spelling_key(item) in names for item in items if item) or len(items) > 1:
            break
    return [item for item in items if item]
