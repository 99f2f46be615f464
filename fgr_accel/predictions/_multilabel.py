"""Reads the predictions of a multi-label task: a score for each label, and a 0 or 1 for each, or a list of names."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fgr_accel._core.arrays import IGNORE, Array
from fgr_accel._core.classes import fold_case, label_sets
from fgr_accel._core.tasks import Task
from fgr_accel.predictions._cells import Column, stack
from fgr_accel.predictions._columns import ROW_NAMES, ScoreColumns, families, listing, matching, preferred, with_role
from fgr_accel.predictions._formats import Layout, read_columns
from fgr_accel.predictions._options import FileOptions

_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,;|\[\]'"]+)""")


def stated_task(columns: Sequence[Column]) -> Task | None:
    """A file says that it is multi-label in a column `task`, as `fgr-accel predict --out` writes it."""
    for column in columns:
        if fold_case(column.name) == "task" and set(map(str, np.ravel(column.stored))) == {"multilabel"}:
            return "multilabel"
    return None


def multilabel_fields(columns: list[Column], options: FileOptions) -> tuple[dict[str, Any], list[str]]:
    """The keyword arguments of `Predictions`, and the parts of the sentence that says how they were read."""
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
    classes = None if options.classes is None else [str(name) for name in options.classes]
    if names is not None and not all(name.isdecimal() for name in names):
        if classes is not None and list(map(fold_case, classes)) != list(map(fold_case, names)):
            raise ValueError(f"The columns of scores name the labels {names[:8]}. Leave out --classes.")
        classes = names
    elif classes is None:
        classes = next((column.text.tolist() for column in columns if fold_case(column.name) == "classes"), None)
    fields = {kind: matrix, "classes": classes, "task": "multilabel"}
    parts = [f"{scores.title} as {'logits' if kind == 'logits' else 'probabilities'}, one for each label"]

    others = [column for column in columns if column not in scores.columns]
    if options.true_labels is not None:
        others = _aligned(
            read_columns(Path(options.true_labels), Layout(options.encoding, None, options.named_columns())), columns
        )
    known_as = [classes or [], names or [], [str(number) for number in range(matrix.shape[1])]]
    found = _find_labels(others, known_as, options)
    if found is not None:
        fields["labels"] = found[0]
        return fields, [*parts, f"{found[1]} as the true labels"]
    if options.require_labels:
        raise ValueError(
            f"It has no true labels among {listing(others)}. Give a column of 0 and 1 for each label, named as "
            f"label_{(classes or names or ['0'])[0]}, or one column `labels` that lists those of each row."
        )
    return fields, [*parts, "no labels"]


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


def _aligned(theirs: list[Column], ours: list[Column]) -> list[Column]:
    """The columns of a file of labels, in the order of our rows if both files have a file name or an id."""
    by_name = [{fold_case(column.name): column for column in side} for side in (theirs, ours)]
    their_key, our_key = (next((side[name] for name in ROW_NAMES if name in side), None) for side in by_name)
    if their_key is None or our_key is None:
        return [Column("labels", lambda: theirs[0].stored)] if len(theirs) == 1 else theirs
    index = pd.Index(their_key.text)
    if index.has_duplicates or ((rows := index.get_indexer(our_key.text)) < 0).any():
        raise ValueError(
            f"The column {their_key.name} of the labels must hold each {our_key.name} of the scores exactly once, "
            "spelled the same."
        )
    return [Column(column.name, np.asarray(column.stored)[rows].copy) for column in theirs]


def _find_labels(columns: list[Column], known_as: list[list[str]], options: FileOptions) -> tuple[Array, str] | None:
    """The labels [N, K] and their columns' title. `known_as` has the spellings of the labels, the preferred first."""
    if options.label_column is not None:
        columns = matching(columns, options.label_column)
        if len(columns) == 1:
            return _from_one_column(columns[0], known_as), columns[0].name
    groups = [{fold_case(c.meaning.member or ""): c for c in family} for family in families(columns, "label")]
    groups.append({fold_case(column.name): column for column in columns})  # columns that bear only the labels' names
    for group in groups:
        for names in filter(None, known_as):
            if all(fold_case(name) in group for name in names):
                chosen = [group[fold_case(name)] for name in names]
                if group is not groups[-1] and (unscored := [c.name for c in group.values() if c not in chosen]):
                    warnings.warn(f"The labels {unscored[:6]} have no scores, and are left out.", stacklevel=2)
                return np.stack([_outcomes(column) for column in chosen], 1), f"{chosen[0].name} ... {chosen[-1].name}"
    column = preferred(with_role(columns, "label"), "--label-column")
    for group in groups if column is None else ():
        names = next(filter(None, known_as))
        missing = [name for name in names if fold_case(name) not in group]
        if len(missing) < len(names):
            raise ValueError(f"It has true labels, but no column for {missing[:6]}. Rename or add it.")
    return None if column is None else (_from_one_column(column, known_as), column.name)


def _outcomes(column: Column) -> Array:
    """An empty cell is not taken for an unknown label, since other tables mean a 0 by it."""
    if (empty := pd.isna(column.values) | (column.values == "")).any():
        raise ValueError(
            f"{column.place(int(empty.argmax()))}: {column.name} is empty. Write 0 if the label is absent, or "
            f"{IGNORE} if it is unknown."
        )
    wrong = ~np.isin(column.numbers, (0, 1, IGNORE))
    if wrong.any():
        raise column.error(int(wrong.argmax()), f"but a label is 0, 1, or {IGNORE} if it is unknown.")
    return column.numbers.astype(np.int64)


def _from_one_column(column: Column, known_as: list[list[str]]) -> Array:
    """Each cell is a list: of a 0 or 1 for each label, or of the names or numbers of those that are present."""
    if np.ndim(column.stored) == 2:
        return column.numbers
    rows = [_items(cell) for cell in column.stored]
    try:
        return label_sets(rows, next(filter(None, known_as)))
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
