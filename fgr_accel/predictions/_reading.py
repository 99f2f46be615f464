"""Reads a predictions file into the fields of `Predictions`, and says which reading it took."""

import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fgr_accel._core.arrays import IGNORE, Array, are_probabilities
from fgr_accel._core.classes import find_classes, fold_case
from fgr_accel._core.files import check_stamp, read_tensors
from fgr_accel.predictions import _columns, _labels
from fgr_accel.predictions._cells import Column, stack
from fgr_accel.predictions._columns import ScoreColumns
from fgr_accel.predictions._formats import Layout, read_columns, reading_file
from fgr_accel.predictions._labels import class_numbers, distinct, has_names, indices_among
from fgr_accel.predictions._multilabel import multilabel_fields
from fgr_accel.predictions._names import UNNAMED, given_order, meaning_of, names_samples, unquoted
from fgr_accel.predictions._one_score import OneScore
from fgr_accel.predictions._options import FileOptions, Kind

_BEST_ROW_NAMES = ("filename", "file_name", "file", "path", "image", "image_id", "id")


def read_fields(path: Path, options: FileOptions) -> tuple[dict[str, Any], str]:
    """The keyword arguments of `Predictions`, and a sentence that says how the file was read."""

    def holds_names(name: str) -> bool:
        is_domain = meaning_of(name).role == "domain" or fold_case(name) == fold_case(options.domain_column or "")
        return is_domain or names_samples(name)

    columns = read_columns(path, Layout(options.encoding, options.sheet, options.named_columns(), holds_names))
    metadata = read_tensors(path)[1] if path.suffix.lower() == ".safetensors" else {}
    if metadata.get("format", "").startswith("fgr-accel/"):
        return _own_fields(columns, metadata, options)
    _columns.complete_families(columns)
    truth, source = columns, ""
    if options.true_labels is not None:
        with reading_file(Path(options.true_labels)):
            truth, source = _labels.read_true_labels(Path(options.true_labels), columns, options)
    if options.domain_column is None:
        domains = _columns.preferred(_columns.with_role(columns, "domain"), "--domain-column")
    else:
        domains = _columns.named(columns, options.domain_column)
    task = options.task or _stated_task(columns)
    read = multilabel_fields if task == "multilabel" else _single_label_fields
    fields, scores, labels = read([column for column in columns if column is not domains], truth, options)
    parts = [scores, "no labels"]
    if labels is not None:
        parts[1] = f"{labels}{source} as the true {'labels' if task == 'multilabel' else 'class'}"
        if unlabelled := int((fields["labels"] == IGNORE).reshape(len(fields["labels"]), -1).all(1).sum()):
            parts[1] += f" ({unlabelled:,} without one are left out)"
    if domains is not None:
        text = [re.sub(r"^'(?=[-=+@])", "", name) for name in domains.text]  # which keeps it from being a formula
        fields["domains"] = domains.values if domains.values.dtype.kind in "iu" else text
        parts.append(f"{domains.name} as the domain")
    classes = fields["classes"] and [*map(unquoted, fields["classes"])]
    rows = len(next(fields[kind] for kind in ("logits", "probs", "confidences") if kind in fields))
    fields |= {"task": task, "classes": classes, "row_names": _row_names(columns, rows)}
    return fields, _sentence(parts, classes)


def _stated_task(columns: list[Column]) -> str:
    """A file says that it is binary or multi-label in a column `task`, as `write_csv` writes it."""
    stated = [set(map(str, np.ravel(column.stored))) for column in columns if fold_case(column.name) == "task"]
    return next((task for task in ("binary", "multilabel") if {task} in stated), "multiclass")


def _single_label_fields(
    columns: list[Column], truth: list[Column], options: FileOptions
) -> tuple[dict[str, Any], str, str | None]:
    """The keyword arguments of `Predictions`, how the scores were read, and the name of the labels' column."""
    found = _columns.find_labels(truth, options)
    columns = [column for column in columns if column is not found]
    labels = Column("no labels", lambda: np.full(1, IGNORE)) if found is None else _columns.without_gaps(found, truth)
    scores = _columns.find_scores(columns, labels, options)
    rows, taken = len(scores.columns[0].values), set(scores.columns)
    if found is None:
        if not scores.is_matrix:
            raise ValueError(f"It has no labels, and only one score a row in {scores.title}. Give one for every class.")
        labels = Column("no labels", lambda: np.full(rows, IGNORE))
    elif rows != len(labels.values):
        raise ValueError(f"Unequal lengths: {rows} rows of scores but {len(labels.values)} labels.")
    prediction = _columns.find_prediction([column for column in columns if column not in taken], labels, options)
    kind, reason = _kind_of(scores, labels, prediction, options)
    classes = _class_list(columns, labels, options)
    if classes is None and scores.members and class_numbers(scores.members) is None and not has_names(labels):
        spelled = _columns.labels_by_name(labels, truth)
        if None not in find_classes(distinct(spelled) if has_names(spelled) else [], scores.members):
            labels = spelled

    if prediction is not None and _is_ranked(scores, prediction):
        if kind == "logits":
            raise ValueError("It holds the logits of the top classes alone. Export probabilities, or all logits.")
        scores, kind = ScoreColumns([scores.columns[0].first_entries()], "confidence", None), "confidence"
    if scores.is_matrix:
        if kind == "confidence":
            raise ValueError(f"A confidence is one number a row, but {scores.title} holds several.")
        fields = _matrix_fields(scores, kind, labels, prediction, classes)
        taken_for = _rescale(fields)
    else:
        fields, taken_for = OneScore(
            score=scores.columns[0],
            kind=kind,
            member=scores.members[0] if scores.members else None,
            stated=options.scores is not None,
            labels=labels,
            prediction=None if prediction is None else prediction.first_entries(),
            classes=classes,
        ).read()
    return fields, f"{scores.title} as {taken_for}{reason}", None if found is None else labels.name


def _rescale(fields: dict[str, Any]) -> str:
    """Turn percentages and coarsely rounded rows into probabilities, in place. Returns what they were taken for."""
    if "probs" not in fields:
        return "logits"
    probs, taken_for = fields["probs"], "probabilities"
    if isinstance(probs, Tensor) or are_probabilities(probs) or not probs.min() >= 0:
        return taken_for
    if np.abs(probs.sum(1) - 100).max() < 20:
        probs, taken_for = probs / 100, "percentages"
    sums = probs.sum(1, keepdims=True)
    for step in (0.01, 0.001):  # rounding moves a row's sum by at most half a step for each class
        within = np.abs(sums - 1).max() <= min(probs.shape[1] * step / 2, 0.2)
        if within and not are_probabilities(probs) and np.abs(probs / step - np.round(probs / step)).max() < 1e-3:
            probs, taken_for = probs / sums, f"rounded {taken_for}, each row divided by its sum"
    if are_probabilities(probs):
        fields["probs"] = probs
    return taken_for


def _row_names(columns: list[Column], rows: int) -> list[str] | None:
    """The column of file names or ids. An index without a heading serves only if it is text."""
    ranks = {name: rank for rank, name in enumerate(_BEST_ROW_NAMES)}
    candidates = [column for column in columns if names_samples(column.name)]
    for column in sorted(candidates, key=lambda column: ranks.get(fold_case(column.name), len(ranks))):
        with suppress(ValueError):  # they are not needed, so a column that cannot be read is no fault
            if column.values.shape == (rows,) and not (column.name == UNNAMED and column.is_numeric):
                return column.text.tolist()
    return None


def _sentence(parts: list[str], classes: Sequence[str] | None) -> str:
    sentence = f"Read {'; '.join(parts)}."
    if classes is None:
        return sentence
    shown = classes if len(classes) <= 6 else [*classes[:4], "...", classes[-1]]
    separator = "; " if any("," in name for name in shown) else ", "
    return f"{sentence} The classes, in order: {separator.join(shown)}."


def _own_fields(columns: list[Column], metadata: dict[str, str], options: FileOptions) -> tuple[dict[str, Any], str]:
    """Our own format says all that there is to say, so no option applies to it."""
    check_stamp(metadata, "predictions", "It")
    known = ("logits", "probs", "confidences", "predictions", "labels", "domains")
    fields = {column.name: column.stored for column in columns if column.name in known}
    if "labels" not in fields:
        raise ValueError("It has no labels. Save it again.")
    fields["task"] = metadata.get("task", "multiclass")
    if options.task is not None and (options.task == "multilabel") != (fields["task"] == "multilabel"):
        raise ValueError(f"It was saved for the task {fields['task']!r}, and not for {options.task!r}.")
    parts = [", ".join(name for name in known if name in fields) + " as they were saved"]
    try:
        if "domains" in metadata:
            fields["domains"] = np.array(json.loads(metadata["domains"]))[fields["domains"].numpy()]
        fields["classes"] = json.loads(metadata.get("classes", "null"))
    except (ValueError, LookupError) as error:
        raise ValueError(f"It has a damaged list of domains or classes ({error}). Save it again.") from None
    return fields, _sentence(parts, fields["classes"])


def _kind_of(scores: ScoreColumns, labels: Column, prediction: Column | None, options: FileOptions) -> tuple[Kind, str]:
    """The kind of the scores, and the reason for it if neither a name nor the user says."""
    if (kind := options.scores or scores.kind) is not None:
        return kind, ""
    if scores.sum_to_one():
        return "probs", " (every row lies in [0, 1] and sums to 1)"
    if (fold_case(scores.title), fold_case(labels.name)) == ("predictions", "label_ids"):
        return "logits", " (as transformers' Trainer writes them)"
    if prediction is not None and fold_case(scores.title) == "score" and not scores.is_matrix:
        return "probs", ""  # as a transformers pipeline writes it; anything outside [0, 1] is refused later
    stack(scores.columns)  # a cell that is no number is the likelier cause
    doubt = "their rows do not sum to 1" if scores.is_matrix else "one column cannot show it"
    raise ValueError(
        f"Nothing says whether the scores in {scores.title} are logits or probabilities, and {doubt}. Give --scores "
        "logits or --scores probs."
    )


def _class_list(columns: list[Column], labels: Column, options: FileOptions) -> list[str] | None:
    """The class names that the user gave, or that the file keeps in an array of their own."""
    if options.classes is not None:
        return [str(name) for name in options.classes]
    for column in columns:
        if fold_case(column.name) in _labels.CLASS_LISTS:
            try:
                names = column.text.tolist()
            except ValueError as error:
                warnings.warn(f"The class names are not used: {error}", stacklevel=2)
                return None
            if column.values.ndim != 1 or len(set(names)) != len(names):
                return None  # a name for each row
            # Folders named 0, 1, 10, 2, ... are listed as text, and the labels are positions in that list.
            reordered = sorted(class_numbers(names) or []) == list(range(len(names)))
            return None if reordered and column.values.dtype == object and not has_names(labels) else names
    return None


def _is_ranked(scores: ScoreColumns, prediction: Column) -> bool:
    """Whether the scores are those of the top classes from the highest down, as timm writes them with --topk."""
    if not scores.is_matrix or (prediction.values.ndim == 1 and prediction.meaning.member is None):
        return False
    return bool((np.diff(stack(scores.columns), axis=1) <= 0).all())


def _matrix_fields(
    scores: ScoreColumns, kind: Kind, labels: Column, prediction: Column | None, classes: list[str] | None
) -> dict[str, Any]:
    """The fields of a file that has a score for every class."""
    matrix, members = stack(scores.columns), scores.members
    (rows, count), columns_have_names = matrix.shape, members is not None and class_numbers(members) is None
    if prediction is not None and (prediction.meaning.role != "prediction" or prediction.values.shape != (rows,)):
        prediction = None
    # The predicted classes can show which column is which class.
    implied = None
    if prediction is not None and not prediction.has_fractions and has_names(labels) != prediction.is_numeric:
        implied = _labels.classes_from_predictions(prediction, matrix.argmax(1), count)
    if classes is not None:
        if len(classes) != count:
            raise ValueError(f"There are {len(classes)} class names for {count} columns of scores.")
        if columns_have_names and (order := given_order(members or [], classes)) is not None:
            matrix = matrix[:, order]
        indices = indices_among(labels, classes)
    elif implied and has_names(labels) != columns_have_names and {*map(str, distinct(labels))} <= {*implied}:
        indices, classes = indices_among(labels, implied), members if columns_have_names else implied
        prediction = None
    else:
        indices, classes = _labels.match_to_columns(labels, members, count)
    if prediction is not None and has_names(labels) != prediction.is_numeric:
        _compare_predictions(prediction, matrix, classes)
    stored = scores.columns[0].stored
    if isinstance(stored, Tensor) and stored.shape == matrix.shape:
        return {kind: stored, "labels": indices, "classes": classes}  # in its own precision
    return {kind: matrix, "labels": indices, "classes": classes}


def _compare_predictions(prediction: Column, matrix: Array, classes: list[str] | None) -> None:
    """Refuse a file whose own predictions show another order of the classes, and warn if they follow another rule."""
    try:
        stated = prediction.classes if classes is None else indices_among(prediction, classes)
    except ValueError:  # the column is not needed
        return
    if stated.dtype.kind == "U":
        return
    own = matrix[np.arange(len(matrix)), stated.clip(0, matrix.shape[1] - 1)]
    share = float(((own < matrix.max(1)) & (stated != IGNORE)).mean())
    if share > 0.01:
        pairs = np.unique([matrix.argmax(1), stated], axis=1)
        if len(matrix) >= 10 and len(set(pairs[0])) == len(set(pairs[1])) == pairs.shape[1] > 1:
            raise ValueError(
                f"{prediction.name} follows the highest score, but numbers or names the classes in another order. Give "
                "--classes with the class of each column of scores."
            )
        warnings.warn(
            f"In {share:.1%} of the rows, {prediction.name} is not the class with the highest score. The metrics use "
            "the highest score.",
            stacklevel=2,
        )
