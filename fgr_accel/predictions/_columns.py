"""Finds a file's columns by name and role, and chooses those of the true and the predicted classes."""

import warnings
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fgr_accel._core.classes import fold_case
from fgr_accel.predictions._cells import Column, one_hot_classes, stack
from fgr_accel.predictions._names import Role
from fgr_accel.predictions._options import FileOptions

ROW_NAMES = ("filename", "file_name", "file", "path", "image", "image_id", "id")


def listing(columns: Sequence[Column]) -> str:
    """The first few names, for a message."""
    return f"{[column.name[:40] for column in columns[:8]]}{'...' if len(columns) > 8 else ''}"


def named(columns: Sequence[Column], name: str) -> Column:
    """The column that the user named. Letter case counts only where it must."""
    found = [column for column in columns if column.name == name]
    found = found or [column for column in columns if fold_case(column.name) == fold_case(name)]
    if len(found) != 1:
        raise ValueError(f"It has {len(found) or 'no'} columns named {name!r} among {listing(columns)}.")
    return found[0]


def with_role(columns: Sequence[Column], role: Role) -> list[Column]:
    """The columns whose whole name gives them this role, the preferred spelling first."""
    found = [column for column in columns if column.meaning.role == role and column.meaning.member is None]
    return sorted(found, key=lambda column: column.meaning.rank)


def preferred(candidates: Sequence[Column], flag: str) -> Column | None:
    """The first of the candidates for one role. Two that are spelled equally well and differ are refused."""
    for other in candidates[1:]:
        if other.meaning.rank == candidates[0].meaning.rank and not np.array_equal(other.values, candidates[0].values):
            raise ValueError(f"It has both {candidates[0].name!r} and {other.name!r}. Choose one with {flag}.")
    return candidates[0] if candidates else None


def families(columns: Sequence[Column], role: Role) -> list[list[Column]]:
    """The families of columns with this role, such as prob_0, prob_1, ..."""
    groups = defaultdict(list)
    for column in columns:
        if column.meaning.role == role and column.meaning.member is not None:
            groups[column.meaning.family].append(column)
    return list(groups.values())


class NoLabelsError(ValueError):
    """The file has no column of true classes."""


def find_labels(columns: Sequence[Column], options: FileOptions) -> Column:
    """The column of true classes. One-hot columns are joined into one."""
    if options.label_column is not None:
        return named(columns, options.label_column)
    columns = [column for column in columns if not scores_the_class_true(column)]
    candidates = with_role(columns, "label")
    if (guess := predicted_label(columns)) is not None:
        candidates.remove(guess)
    if (labels := preferred(candidates, "--label-column")) is not None:
        for other in candidates[1:]:
            if other.meaning.rank == 1 and not _same_grouping(labels, other):
                warnings.warn(
                    f"The columns {labels.name!r} and {other.name!r} differ, and {labels.name!r} is taken for the true "
                    "class. Give --label-column to choose.",
                    stacklevel=2,
                )
        return labels
    for family in families(columns, "label"):
        if len(family) > 1 and all(column.is_numeric and np.isin(column.numbers, (0, 1)).all() for column in family):
            members = np.array([column.meaning.member for column in family])
            title = f"{family[0].name} ... {family[-1].name}"
            classes = members[one_hot_classes(stack(family), Column(title, family[0].values.copy, family[0].place))]
            return Column(title, classes.copy, family[0].place)
    raise NoLabelsError(
        f"It has no label column among {listing(columns)}. Name it with --label-column, or give the labels in a file "
        "of their own with --true-labels."
    )


def scores_the_class_true(column: Column) -> bool:
    """Whether this is the column of scores that stands beside one named False."""
    return fold_case(column.name) == "true" and column.has_fractions


def predicted_label(columns: Sequence[Column]) -> Column | None:
    """The column `label`, where it is the model's answer, as timm's inference.py and transformers' pipelines write it.

    That is so if it stands beside another column of true classes and one score, and no column names a prediction.
    """
    candidates = [column for column in with_role(columns, "label") if column.meaning.rank <= 1]
    plain = [column for column in candidates if fold_case(column.name) == "label"]
    if len(plain) != 1 or len(candidates) < 2 or with_role(columns, "prediction"):
        return None
    scores = [column for role in ("probs", "scores", "confidence", "logits") for column in with_role(columns, role)]
    beside = any(column.values.shape == plain[0].values.shape for column in scores)
    differs = all(not np.array_equal(other.values, plain[0].values) for other in candidates if other is not plain[0])
    return plain[0] if beside and differs else None


def _same_grouping(first: Column, second: Column) -> bool:
    """Whether two columns say the same, perhaps one in numbers and one in names."""
    if first.values.shape != second.values.shape:
        return True
    a, b = (list(map(str, column.values.tolist())) for column in (first, second))
    return len(set(a)) == len(set(b)) == len(set(zip(a, b, strict=True)))


def find_prediction(columns: Sequence[Column], labels: Column, options: FileOptions) -> Column | None:
    """The column of predicted classes, if there is one. `columns` lacks the labels and the scores."""
    if options.prediction_column is not None:
        return named(columns, options.prediction_column)
    candidates = [column for column in with_role(columns, "prediction") if _holds_classes(column)]
    if candidates:
        return preferred(candidates, "--prediction-column")
    # timm's inference.py writes `index` and `label`, or index_0, index_1, ... from the most probable class down.
    timm = any(column.name == "filename" for column in columns)
    names = ["index_0", "label_0", "index", "label"] if timm else ["index_0", "label_0", "label"]
    candidates = [column for name in names for column in columns if fold_case(column.name) == name]
    candidates = [column for column in candidates if not column.has_fractions and not _numbers_the_rows(column)]
    return min(candidates, key=lambda column: column.is_numeric != labels.is_numeric, default=None)


def _holds_classes(column: Column) -> bool:
    try:
        return not column.has_fractions
    except ValueError:  # it cannot be read, and the scores may not need it
        return False


def _numbers_the_rows(column: Column) -> bool:
    return column.is_numeric and column.values.ndim == 1 and len(np.unique(column.values)) == len(column.values) > 2
