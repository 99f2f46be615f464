"""Gives each score its true class: joins a file of labels, and turns a column's classes into class indices."""

import difflib
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fgr_accel._core.arrays import IGNORE, Array
from fgr_accel._core.classes import fold_case, match_classes, natural_key
from fgr_accel.predictions._cells import Column
from fgr_accel.predictions._columns import ROW_NAMES, find_labels
from fgr_accel.predictions._formats import Layout, open_text, read_columns
from fgr_accel.predictions._names import UNNAMED, number_of
from fgr_accel.predictions._options import FileOptions

# What R, pandas and spreadsheets write for a missing value.
_MISSING = {"na", "nan", "n/a", "#n/a", "<na>", "null"}
_OTHER_NUMBERS = {"-1": -1, "false": 0, "true": 1}


def has_names(column: Column) -> bool:
    """Whether the column's classes are names, and not numbers."""
    return column.classes.dtype.kind == "U"


def distinct(column: Column) -> list:
    """The classes that occur in the column, sorted."""
    return [value for value in np.unique(column.classes).tolist() if value not in (IGNORE, str(IGNORE))]


def class_numbers(names: Sequence[str]) -> list[int] | None:
    """The number that each name is, or None if any is not a number."""
    numbers = [_OTHER_NUMBERS.get(name.lower(), number_of(name)) for name in names]
    return None if None in numbers else [number for number in numbers if number is not None]


def indices_among(column: Column, names: Sequence[str]) -> Array:
    """The position of each row's class in `names`. Numbers are class indices, unless the names are these numbers."""
    values, codes = np.unique(column.classes, return_inverse=True)
    if not has_names(column):
        numbers = class_numbers(names)
        if numbers is None or not set(distinct(column)) <= set(numbers):
            return column.classes
        by_number = {IGNORE: IGNORE} | {number: position for position, number in enumerate(numbers)}
        return np.array([by_number[value] for value in values.tolist()])[codes]
    positions = {str(IGNORE): IGNORE} | {name: position for position, name in enumerate(names)}
    inexact = {value: fold_case(value) for value in values.tolist() if value not in positions}
    if others := sorted(set(inexact.values())):
        try:
            outputs = dict(zip(others, match_classes(others, names, len(names), order="text").outputs, strict=True))
        except ValueError as error:
            known = {*map(fold_case, names)}
            stranger = next((value for value, folded in inexact.items() if folded not in known), next(iter(inexact)))
            place = column.place(int((column.classes == stranger).argmax()))
            raise ValueError(f"{place}: The classes in {column.name} are not those of the scores. {error}") from None
        positions |= {value: outputs[folded] for value, folded in inexact.items()}
    return np.array([positions[value] for value in values.tolist()])[codes]


def match_to_columns(labels: Column, members: list[str] | None, count: int) -> tuple[Array, list[str] | None]:
    """The labels' indices among `count` columns of scores, and the class names if the columns give any.

    `members` is the class that each column is named after, or None for a matrix, whose columns count from 0.
    """
    numbers = list(range(count)) if members is None else class_numbers(members)
    if has_names(labels):
        found = distinct(labels)
        if members is not None and (numbers is None or {*map(fold_case, found)} <= {*map(fold_case, members)}):
            return indices_among(labels, members), members
        if numbers is not None and all(re.fullmatch(r"LABEL_[0-9]+", name) for name in found):  # transformers' default
            return indices_among(labels, [f"LABEL_{number}" for number in numbers]), None
        raise labels.error(
            labels.first_text_row(),
            "a name, but the scores are only numbered. Give their class names in order with --classes.",
        )
    if numbers is None:
        assert members is not None
        warnings.warn(
            f"The labels are numbers and the columns have names, so label 0 is taken for {members[0]!r}, 1 for "
            f"{members[1]!r}, and so on. Give --classes in the labels' order to confirm or change that.",
            stacklevel=2,
        )
        return labels.classes, members
    present, from_zero = set(distinct(labels)), list(range(count))
    if present <= set(numbers):
        return (labels.classes, None) if numbers == from_zero else (indices_among(labels, members or []), members)
    if numbers == list(range(1, count + 1)) and present <= set(from_zero):  # R counts columns from 1
        return labels.classes, None
    unknown = min(present - set(numbers))
    if numbers == from_zero and min(present) == 1 and max(present) == count:
        cure = "If the labels count from 1, say so with --classes 1 2 ..."
    else:
        cure = f"Name the class of each column with --classes, or label the row {IGNORE} to ignore it."
    raise labels.error(
        int((labels.classes == unknown).argmax()),
        f"which is out of range: the scores are for the classes {numbers[0]} to {numbers[-1]}. {cure}",
    )


def names_from_predictions(prediction: Column, top: Array, count: int) -> list[str] | None:
    """The name of each of `count` columns, if the predicted names and the highest columns `top` pair off exactly."""
    if prediction.values.shape != top.shape or prediction.is_numeric:
        return None
    pairs = sorted(set(zip(top.tolist(), prediction.text.tolist(), strict=True)))
    names = [name for _, name in pairs]
    return names if [column for column, _ in pairs] == list(range(count)) and len(set(names)) == count else None


def shared_classes(labels: Column, prediction: Column) -> list[str] | None:
    """The class names of a file that has only labels and predictions, or None if both are numbers."""
    if not has_names(labels) and not has_names(prediction):
        _refuse_offset(labels, prediction)
        return None
    for column, other in ((labels, prediction), (prediction, labels)):
        if has_names(column) and not has_names(other):
            complaint = f"a name, but {other.name} holds numbers. Give the class names in order with --classes."
            raise column.error(column.first_text_row(), complaint)
        for name in set(distinct(column)) - set(distinct(other)):
            if name.lower() in _MISSING:
                raise column.error(int((column.classes == name).argmax()), "a missing value. Drop the row.")
    names = distinct(prediction)
    folded = {fold_case(name) for name in names}
    if len(folded) < len(names):  # letter case tells classes apart, as in handwriting
        return sorted({*names, *distinct(labels)}, key=natural_key)
    only_true = {fold_case(name): name for name in distinct(labels) if fold_case(name) not in folded}
    unmatched = [name for name in only_true.values() if not _is_another_spelling(name, names)]
    if len(unmatched) == len({fold_case(name) for name in distinct(labels)}) > 1:
        raise ValueError(
            f"{labels.name} and {prediction.name} have no class in common: {unmatched[:3]} and {names[:3]}. Name the "
            "classes alike in both."
        )
    for name in unmatched[:20]:
        if similar := difflib.get_close_matches(name, names, n=1, cutoff=0.85):
            warnings.warn(
                f"The label {name!r} is never predicted, and counts as another class than {similar[0]!r}. If they are "
                "the same, spell them alike.",
                stacklevel=2,
            )
            break
    return sorted([*names, *unmatched], key=natural_key)


def _is_another_spelling(name: str, names: list[str]) -> bool:
    try:
        return match_classes([name], names, len(names), order="text").rule == "by name"
    except ValueError:
        return False


def _refuse_offset(labels: Column, prediction: Column) -> None:
    """Refuse numbers of which one column plainly counts from 0, and the other from 1."""
    for low, high in ((prediction, labels), (labels, prediction)):
        lows, highs = distinct(low), distinct(high)
        if not lows or not highs or (lows[0], highs[0]) != (0, 1) or highs[-1] <= max(lows[-1], 1):
            continue
        if (low.classes + 1 == high.classes).sum() > max((low.classes == high.classes).sum(), 5):
            raise ValueError(
                f"{high.name} runs from 1 to {highs[-1]}, but {low.name} from 0 to {lows[-1]}. Number the classes "
                "alike in both."
            )


def read_true_labels(path: Path, scores_file: Sequence[Column], options: FileOptions) -> Column:
    """The labels for the rows of `scores_file`: matched by a file name or id if both files have one, else in order."""
    if path.suffix.lower() == ".txt" and options.label_column is None:
        with open_text(path, options.encoding) as file:
            lines = np.array([line.strip() for line in file if line.strip()], object)
        return Column(path.name, lines.copy)
    columns = read_columns(path, Layout(options.encoding, None, options.named_columns()))
    columns = [column for column in columns if column.name != UNNAMED]
    labels = columns[0] if len(columns) == 1 else find_labels(columns, options)
    theirs, ours = ({fold_case(column.name): column for column in side} for side in (columns, scores_file))
    key = next((name for name in ROW_NAMES if name in theirs and name in ours), None)
    if key is None or np.array_equal(theirs[key].text, ours[key].text):
        return Column(path.name, labels.values.copy, labels.place)
    index = pd.Index(theirs[key].text)
    if index.has_duplicates:
        raise theirs[key].error(int(index.duplicated().argmax()), "which occurs twice, so the rows cannot be matched.")
    rows = index.get_indexer(ours[key].text)
    if (rows < 0).any():
        raise ValueError(f"It has no label for the {key} {str(ours[key].text[(rows < 0).argmax()])!r}.")
    return Column(f"{path.name} (matched by {key})", labels.values[rows].copy, lambda row: labels.place(rows[row]))
