"""Gives each score its true class: joins a file of labels, and turns a column's classes into class indices."""

import difflib
import itertools
import re
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fgr_accel._core.arrays import IGNORE, Array
from fgr_accel._core.classes import find_classes, fold_case, natural_key
from fgr_accel.predictions._cells import Column
from fgr_accel.predictions._formats import Layout, open_text, read_columns
from fgr_accel.predictions._names import MISSING, UNNAMED, Meaning, meaning_of, names_samples, number_of, unquoted
from fgr_accel.predictions._options import FileOptions

CLASS_LISTS = ("classes", "classes_", "class_names", "label_names")
NEGATIVE_AND_POSITIVE = (
    ("0", "1"),
    ("-1", "1"),
    ("no", "yes"),
    ("neg", "pos"),
    ("negative", "positive"),
    ("label_0", "label_1"),
)
_OTHER_NUMBERS = {"-1": -1, "false": 0, "true": 1}
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:[,.\s][0-9]{3})+")  # a number with thousands marks
_IMAGE_SUFFIX = r"(?i)\.(?:jpe?g|png|bmp|gif|tiff?|webp|dcm)$"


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
    others = [value for value in values.tolist() if value not in positions]
    for value, position in zip(others, find_classes(others, list(map(unquoted, names))), strict=True):
        if position is None:
            complaint = f"which is not one of the scores' classes, {list(names[:8])}. Name the classes alike."
            raise column.error(int((column.classes == value).argmax()), complaint)
        positions[value] = position
    return np.array([positions[value] for value in values.tolist()])[codes]


def match_to_columns(labels: Column, members: list[str] | None, count: int) -> tuple[Array, list[str] | None]:
    """The labels' indices among `count` columns of scores, and the class names if the columns give any.

    `members` is the class that each column is named after, or None for a matrix, whose columns count from 0.
    """
    numbers = list(range(count)) if members is None else class_numbers(members)
    if has_names(labels):
        found = distinct(labels)
        if members is not None and (numbers is None or None not in find_classes(found, members)):
            return indices_among(labels, members), members
        if numbers is not None and all(re.fullmatch(r"LABEL_[0-9]+", name) for name in found):  # transformers' default
            return indices_among(labels, [f"LABEL_{number}" for number in numbers]), None
        raise labels.error(
            labels.first_text_row(),
            "a name, but the scores are only numbered. Give their class names in order with --classes.",
        )
    present, from_zero = set(distinct(labels)), list(range(count))
    if numbers is None:
        assert members is not None
        numbers = _numbers_in(members)
        if numbers is None or not present <= set(numbers):
            if present:
                raise unknown_order(labels.name, members)
            return labels.classes, members
        return indices_among(labels, list(map(str, numbers))), members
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


def _numbers_in(names: list[str]) -> list[int] | None:
    """The numbers that class names such as grade_2, 2_benign or "positive" give away."""
    for pair in NEGATIVE_AND_POSITIVE:
        if sorted(map(fold_case, names)) == sorted(pair):
            return [pair.index(fold_case(name)) for name in names]
    matches = [re.fullmatch(r"([0-9]{1,9})[\W_]\D+|\D+([0-9]{1,9})", name) for name in names]
    numbers = [int(match[1] or match[2]) for match in matches if match]
    return numbers if sorted(numbers) in ([*range(len(names))], [*range(1, len(names) + 1)]) else None


def unknown_order(title: str, names: Sequence[str]) -> ValueError:
    """The error for numbered labels beside columns of scores that are named after their classes."""
    return ValueError(
        f"The labels in {title} are numbers, but the columns of scores are named {list(names[:4])}, and nothing says "
        "which number is which. Give --classes with the names in the order of the labels' numbers."
    )


def classes_from_predictions(prediction: Column, top: Array, count: int) -> list[str] | None:
    """The class of each of `count` columns, if the predicted classes and the highest columns `top` pair off exactly."""
    if prediction.gaps.any():
        return None
    pairs = sorted(set(zip(top.tolist(), prediction.classes.astype(str).tolist(), strict=True)))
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
            if name.lower() in MISSING:
                raise column.error(int((column.classes == name).argmax()), "a missing value. Drop the row.")
    names = distinct(prediction)
    folded = {fold_case(name) for name in names}
    if len(folded) < len(names):  # letter case tells classes apart, as in handwriting
        return sorted({*names, *distinct(labels)}, key=natural_key)
    only_true = {fold_case(name): name for name in distinct(labels) if fold_case(name) not in folded}
    candidates = list(only_true.values())
    unmatched = [name for name, found in zip(candidates, find_classes(candidates, names), strict=True) if found is None]
    if len(unmatched) == len({fold_case(name) for name in distinct(labels)}) > 1:
        raise ValueError(
            f"{labels.name} and {prediction.name} have no class in common: {unmatched[:3]} and {names[:3]}. Name the "
            "classes alike in both."
        )
    for name in unmatched[:20]:
        for similar in difflib.get_close_matches(name, names, n=1, cutoff=0.85):
            doubt = f"The label {name!r} is never predicted, but {similar!r} is."
            if fold_case(name).removesuffix("s") == fold_case(similar).removesuffix("s"):
                raise ValueError(f"{doubt} Spell them alike or, if they are two classes, list all with --classes.")
            warnings.warn(f"{doubt} They count as two classes.", stacklevel=2)
    return sorted([*names, *unmatched], key=natural_key)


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


def read_true_labels(path: Path, scored: Sequence[Column], options: FileOptions) -> tuple[list[Column], str]:
    """The columns of a file of labels, without its ids and in the order of `scored`; and how the rows were matched."""
    if path.suffix.lower() == ".txt" and options.label_column is None:
        with open_text(path, options.encoding) as file:
            lines = [line.strip() for line in file if line.strip()]
        has_header = len(lines) > 1 and meaning_of(lines[0]) == Meaning("label") and lines[0] not in lines[1:]
        columns = [Column("label", np.array(lines[has_header:], object).copy)]
    else:
        columns = read_columns(path, Layout(options.encoding, None, options.named_columns()))
    rows, keys = _matching_rows(_possible_ids(scored, options), _possible_ids(columns, options) if columns[1:] else [])

    def ordered(column: Column) -> Column:
        if rows is None:
            return Column(column.name, lambda: column.stored, lambda row: f"{path.name}, {column.place(row)}")
        return Column(
            column.name, lambda: np.asarray(column.stored)[rows], lambda row: f"{path.name}, {column.place(rows[row])}"
        )

    kept = [ordered(column) for column in columns if column not in keys]
    rest = [column for column in kept if not names_samples(column.name)] if kept[1:] else kept
    if len(rest) == 1:  # it holds the labels, whatever its name
        rest[0].meaning = Meaning("label")
    return kept, f" of {path.name}, matched by {' and '.join(key.name for key in keys) or 'their order'},"


def _possible_ids(columns: Sequence[Column], options: FileOptions) -> list[Column]:
    def is_possible(column: Column) -> bool:
        if column.meaning.role not in (None, "index", "domain") or fold_case(column.name) in no_ids:
            return False
        if not column.is_readable or column.values.ndim != 1:
            return False
        if names_samples(column.name):
            return True
        is_score = column.has_fractions and not _GROUPED.fullmatch(max(column.strings[:20], key=len))
        return not is_score and len(set(column.strings)) > 2 * column.is_numeric

    no_ids = {*CLASS_LISTS, *map(fold_case, [options.label_column or "", options.prediction_column or ""])}
    return list(filter(is_possible, columns))


class _Pair(NamedTuple):
    """A column of the scores' file and one of the labels', with their cells spelled alike as far as possible."""

    ours: Column
    theirs: Column
    wanted: pd.Index
    offered: pd.Index

    @classmethod
    def of(cls, ours: Column, theirs: Column) -> "_Pair":
        """Folders, an image's suffix, leading zeros and thousands marks may stand on one side only."""
        sides = [pd.Index(column.strings, dtype=object) for column in (ours, theirs)]
        if not sides[0].isin(sides[1]).all():
            paths = [list(map(_path_parts, side)) for side in sides]
            depth = min(max(map(len, side)) for side in paths)
            sides = [pd.Index(["/".join(parts[-depth:]) for parts in side], dtype=object) for side in paths]
        return cls(ours, theirs, *sides)

    @property
    def same_name(self) -> bool:
        is_index = self.ours.name == UNNAMED and (_counts(self.wanted) or _counts(self.offered))
        return fold_case(self.ours.name) == fold_case(self.theirs.name) and not is_index

    @property
    def both_ids(self) -> bool:
        """Whether both are named as ids. An index of numbers without a heading may be left from any other table."""
        return all(names_samples(c.name) and not (c.name == UNNAMED and c.is_numeric) for c in (self.ours, self.theirs))

    @property
    def overlaps(self) -> bool:
        """Whether the two hold the same kind of ids, even if some are missing. Small numbers overlap by chance."""
        share = self.wanted.isin(self.offered).mean() * (self.offered.nunique() > len(self.offered) / 2)
        if not self.ours.is_numeric:
            return share > 0
        mostly_distinct = self.wanted.nunique() > len(self.wanted) / 2
        return share >= 0.5 and mostly_distinct and UNNAMED not in (self.ours.name, self.theirs.name)

    @property
    def strength(self) -> int:
        """How surely the labels' column finds each score's row: 0 is not at all, and 1 may be a coincidence."""
        named = self.same_name or self.both_ids
        if not (self.offered.is_unique and self.wanted.isin(self.offered).all() and (named or self.wanted.is_unique)):
            return 0
        if not _counts(self.offered, ordered=False):
            return 3
        return 2 if named or len(self.wanted) != len(self.offered) else 1


def _path_parts(cell: str) -> list[str]:
    cell = re.sub(r"\D", "", cell) if _GROUPED.fullmatch(cell) else cell.removeprefix("./")
    *folders, name = re.split(r"[/\\]+", re.sub(_IMAGE_SUFFIX, "", unicodedata.normalize("NFKC", cell)))
    return [*folders, re.sub(r"^0*([0-9]+)(\.0)?$", r"\1", name)]


def _counts(cells: pd.Index, ordered: bool = True) -> bool:
    """Whether the cells number the rows, from 0 or from 1."""
    numbers = pd.Index(np.arange(len(cells)) + ("0" not in cells)).astype(str)
    return bool((cells == numbers).all() if ordered else numbers.isin(cells).all())


def _matching_rows(ours: list[Column], theirs: list[Column]) -> tuple[Array | None, list[Column]]:
    """The row of the labels for each row of scores, and the columns that say so; None if they go by their order."""
    pairs = [_Pair.of(*sides) for sides in itertools.product(ours, theirs)]
    best = max(pairs, key=lambda pair: (pair.strength, pair.same_name), default=None)
    if best is not None and best.strength == 3:
        return best.offered.get_indexer(best.wanted), [best.theirs]
    shared = [pair for pair in pairs if pair.same_name and not _counts(pair.offered)]
    if len(shared) > 1:  # such as a patient and a slice
        wanted, offered = (pd.MultiIndex.from_arrays([pair[side] for pair in shared]) for side in (2, 3))
        if offered.is_unique and wanted.isin(offered).all():
            return offered.get_indexer(wanted), [pair.theirs for pair in shared]
    rows, keys = None, []
    if best is not None and best.strength == 2:
        rows, keys = best.offered.get_indexer(best.wanted), [best.theirs]
    confirmed = bool(keys) or any(pair.both_ids and pair.wanted.equals(pair.offered) for pair in pairs)
    for pair in pairs:
        found = pair.wanted.isin(pair.offered)
        unrelated_ids = pair.both_ids and not (_counts(pair.wanted) or _counts(pair.offered))
        relevant = pair.same_name or pair.overlaps or (not confirmed and (unrelated_ids or pair.strength == 1))
        if not relevant or pair.wanted.equals(pair.offered if rows is None else pair.offered[rows]):
            continue
        if not found.all():
            cause = f"Its {pair.theirs.name} lacks the scores' {pair.ours.name} {pair.ours.strings[found.argmin()]!r}"
        elif pair.offered.has_duplicates:
            cause = f"Its {pair.theirs.name} {pair.theirs.strings[pair.offered.duplicated().argmax()]!r} occurs twice"
        else:
            cause = f"Its {pair.theirs.name} is in another order than the scores' {pair.ours.name}"
        raise ValueError(
            f"{cause}, so the rows cannot be matched. Give both files a column `id` with each sample once or, if the "
            "rows are in the same order, remove that column."
        )
    return rows, keys
