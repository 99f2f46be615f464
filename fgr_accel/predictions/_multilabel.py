"""Reads the predictions of a multi-label task: a score for each label, and a 0 or 1 for each, or a list of names."""

import itertools
import re
import warnings
from typing import Any

import numpy as np
import pandas as pd

from fgr_accel._core.arrays import IGNORE, Array
from fgr_accel._core.classes import find_classes, fold_case, label_sets
from fgr_accel.predictions._cells import Column, stack
from fgr_accel.predictions._columns import ScoreColumns, families, listing, matching, preferred, with_role
from fgr_accel.predictions._labels import class_numbers, unknown_order
from fgr_accel.predictions._names import given_order, unquoted
from fgr_accel.predictions._options import FileOptions

_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,;|\[\]'"]+)""")


def multilabel_fields(
    columns: list[Column], truth: list[Column], options: FileOptions
) -> tuple[dict[str, Any], str, str | None]:
    """The keyword arguments of `Predictions`, how the scores were read, and the title of the labels' columns."""
    scores = _find_scores(columns, options)
    kind = options.scores or scores.kind
    if kind not in ("logits", "probs"):
        raise ValueError(
            f"Nothing says whether the scores in {scores.title} are logits or probabilities. Give --scores logits or "
            "--scores probs."
        )
    matrix, names = stack(scores.columns), scores.members
    if names is not None and len(options.score_columns or ()) == 1:  # `*_pred` leaves the label's own name
        before, _, after = map(re.escape, (options.score_columns or [""])[0].partition("*"))
        names = [re.sub(f"^{before}(.+){after}$", r"\1", name, flags=re.IGNORECASE) for name in names]
    listed = (column.text.tolist() for column in columns if fold_case(column.name) == "classes")
    classes = next(listed, None) if options.classes is None else [str(name) for name in options.classes]
    named = names if names is not None and class_numbers(names) is None else None
    if named is not None and classes is not None and (order := given_order(named, classes)) is not None:
        matrix, names = matrix[:, order], None
    numbered = named is None or classes is not None  # whether a label's number or position says which it is
    known_as = [spelling for spelling in (classes, names, numbered and [*map(str, range(matrix.shape[1]))]) if spelling]
    taken = set(scores.columns)
    labels, title = _find_labels([column for column in truth if column not in taken], known_as, numbered, options)
    fields = {kind: matrix, "labels": labels, "classes": classes or named, "task": "multilabel"}
    return fields, f"{scores.title} as {'logits' if kind == 'logits' else 'probabilities'}, one for each label", title


def _find_scores(columns: list[Column], options: FileOptions) -> ScoreColumns:
    if options.score_columns is not None:
        candidates = [[column for name in options.score_columns for column in matching(columns, name)]]
    else:
        roles: Any = ("probs", "logits", "scores") if options.scores == "probs" else ("logits", "probs", "scores")
        whole = [[column] for column in with_role(columns, "prediction") if np.ndim(column.stored) == 2]
        candidates = [
            choice for role in roles for choice in ([[c] for c in with_role(columns, role)] + families(columns, role))
        ]
        candidates += whole
    for choice in candidates:
        if (scores := ScoreColumns.of(choice)).is_matrix:
            return scores
    raise ValueError(
        f"It has no scores of several labels among {listing(columns)}. Name them logit_cat, logit_dog, ... or "
        "prob_cat, prob_dog, ..., or give --score-columns, such as '*_pred', and --scores."
    )


def _find_labels(
    columns: list[Column], known_as: list[list[str]], numbered: bool, options: FileOptions
) -> tuple[Array | None, str | None]:
    """The labels [N, K] and their columns' title. `known_as` has the spellings of the labels, the preferred first."""
    if options.label_column is not None:
        columns = matching(columns, options.label_column)
        if len(columns) == 1:
            return _from_one_column(columns[0], known_as[0], numbered), columns[0].name
    groups = [(family, [column.meaning.member or "" for column in family]) for family in families(columns, "label")]
    groups.append((columns, [column.name for column in columns]))  # columns that bear only the labels' names
    missing: list[str] = []
    for (group, members), names in itertools.product(groups, known_as):
        found = range(len(names)) if members == names else find_classes([*map(unquoted, names)], members)
        chosen = [group[at] for at in dict.fromkeys(found) if at is not None]
        if len(chosen) == len(names):
            if group is not columns and len(group) > len(chosen):
                unscored = sorted(column.name for column in set(group) - set(chosen))
                warnings.warn(f"The labels {unscored[:6]} have no scores, and are left out.", stacklevel=2)
            return np.stack([_outcomes(column) for column in chosen], 1), f"{chosen[0].name} ... {chosen[-1].name}"
        if not numbered and len(members) == len(names) and class_numbers(members) is not None:
            raise unknown_order(f"{group[0].name} ... {group[-1].name}", names)
        if chosen and not missing:
            missing = [name for name, at in zip(names, found, strict=True) if at is None]
    if (column := preferred(with_role(columns, "label"), "--label-column")) is not None:
        return _from_one_column(column, known_as[0], numbered), column.name
    if missing:
        raise ValueError(f"It has true labels, but no column for {missing[:6]}. Rename or add it.")
    if options.require_labels:
        raise ValueError(
            f"It has no true labels among {listing(columns)}. Give a column of 0 and 1 for each label, named as "
            f"label_{known_as[0][0]}, or one column `labels` that lists those of each row."
        )
    return None, None


def _outcomes(column: Column) -> Array:
    """An empty cell is not taken for an unknown label, since other tables mean a 0 by it."""
    if column.gaps.any():
        raise ValueError(
            f"{column.place(int(column.gaps.argmax()))}: {column.name} is empty. Write 0 if the label is absent, or "
            f"{IGNORE} if it is unknown."
        )
    wrong = ~np.isin(column.numbers, (0, 1, IGNORE))
    if wrong.any():
        raise column.error(int(wrong.argmax()), f"but a label is 0, 1, or {IGNORE} if it is unknown.")
    return column.numbers.astype(np.int64)


def _from_one_column(column: Column, names: list[str], numbered: bool) -> Array:
    """Each cell is a list: of a 0 or 1 for each label, or of the names or numbers of those that are present."""
    rows = None if np.ndim(column.stored) == 2 else [_items(cell) for cell in column.stored]
    items = {str(item) for row in rows or () for item in row} - set(names)
    if not numbered and (rows is None or any(re.fullmatch(r"[-\d.]+|True|False", item) for item in items)):
        raise unknown_order(column.name, names)
    try:
        return column.numbers if rows is None else label_sets(rows, [*map(unquoted, names)])
    except ValueError as error:
        raise ValueError(f"{column.name}: {error}") from None


def _items(cell: Any) -> list[Any]:
    if isinstance(cell, list | np.ndarray):
        return list(cell)
    if not isinstance(cell, str):
        return [] if pd.isna(cell) else [cell]
    if re.fullmatch(r"\[?[-\d.\s]+\]?", cell):  # numbers with spaces between them, as NumPy prints a row
        return cell.strip("[]").split()
    return [item for groups in _LIST_ITEM.findall(cell) if (item := "".join(groups).strip())]
