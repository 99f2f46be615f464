"""Reads a predictions file into the fields of `Predictions`, and says which reading it took."""

import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fgr_accel._core.arrays import IGNORE, Array, are_probabilities
from fgr_accel._core.classes import fold_case, match_classes
from fgr_accel._core.files import check_stamp
from fgr_accel.predictions._cells import Column, stack
from fgr_accel.predictions._columns import (
    ROW_NAMES,
    NoLabelsError,
    ScoreColumns,
    find_labels,
    find_prediction,
    find_scores,
    named,
    preferred,
    with_role,
)
from fgr_accel.predictions._formats import Layout, read_columns, reading_file
from fgr_accel.predictions._labels import (
    class_numbers,
    has_names,
    indices_among,
    match_to_columns,
    names_from_predictions,
    read_true_labels,
)
from fgr_accel.predictions._multilabel import multilabel_fields, stated_task
from fgr_accel.predictions._names import meaning_of, names_samples
from fgr_accel.predictions._one_score import OneScore
from fgr_accel.predictions._options import FileOptions, Kind

_CLASS_LISTS = ("classes", "classes_", "class_names", "label_names")


def read_fields(path: Path, options: FileOptions) -> tuple[dict[str, Any], str]:
    """The keyword arguments of `Predictions`, and a sentence that says how the file was read."""

    def holds_names(name: str) -> bool:
        is_domain = meaning_of(name).role == "domain" or fold_case(name) == fold_case(options.domain_column or "")
        return is_domain or names_samples(name)

    columns = read_columns(path, Layout(options.encoding, options.sheet, options.named_columns(), holds_names))
    options = replace(options, task=options.task or stated_task(columns))
    if (metadata := _own_metadata(path)) is not None:
        return _own_fields(columns, metadata, options)
    if options.task == "multilabel":
        fields, parts = multilabel_fields(columns, options)
        if not options.require_labels:
            fields["row_names"] = _row_names(columns, len(fields.get("logits", fields.get("probs", ()))))
        return _with_domains(fields, parts, _domain_column(columns, options))
    if options.true_labels is None:
        try:
            labels = find_labels(columns, options)
        except NoLabelsError:
            if options.require_labels:
                raise
            return _unlabelled_fields(columns, options)
    else:
        with reading_file(Path(options.true_labels)):
            labels = read_true_labels(Path(options.true_labels), columns, options)
    domains = _domain_column(columns, options)
    columns = [column for column in columns if column is not labels and column is not domains]
    scores = find_scores(columns, labels, options)
    if len(scores.columns[0].values) != len(labels.values):
        raise ValueError(
            f"Unequal lengths: {len(scores.columns[0].values)} rows of scores but {len(labels.values)} labels."
        )
    taken = set(scores.columns)
    prediction = find_prediction([column for column in columns if column not in taken], labels, options)
    kind, reason = _kind_of(scores, labels, prediction, options)
    classes = _class_list(columns, labels, options)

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

    parts = [f"{scores.title} as {taken_for}{reason}", f"{labels.name} as the true class"]
    if not options.require_labels:
        fields["row_names"] = _row_names(columns, len(labels.values))
    return _with_domains(fields, parts, domains)


def _domain_column(columns: list[Column], options: FileOptions) -> Column | None:
    if options.domain_column is None:
        return preferred(with_role(columns, "domain"), "--domain-column")
    return named(columns, options.domain_column)


def _with_domains(fields: dict[str, Any], parts: list[str], domains: Column | None) -> tuple[dict[str, Any], str]:
    if domains is not None:
        fields["domains"] = domains.values if domains.values.dtype.kind in "iu" else domains.text
        parts.append(f"{domains.name} as the domain")
    return fields, _sentence(parts, fields["classes"])


def _unlabelled_fields(columns: list[Column], options: FileOptions) -> tuple[dict[str, Any], str]:
    """The same for a file without labels. Its classes are those that its columns name, or that the user gave."""
    no_labels = Column("no labels", lambda: np.full(1, IGNORE))
    scores = find_scores(columns, no_labels, options)
    kind, reason = _kind_of(scores, no_labels, None, options)
    if kind == "confidence" or not scores.is_matrix:
        raise ValueError(f"It has no labels, and only one score a row in {scores.title}. Give one for every class.")
    matrix = stack(scores.columns)
    names = None if scores.members is None or class_numbers(scores.members) else scores.members
    classes = names or _class_list(columns, no_labels, options)
    fields = {kind: matrix, "classes": classes, "row_names": _row_names(columns, len(matrix))}
    return fields, _sentence([f"{scores.title} as {_rescale(fields)}{reason}", "no labels"], classes)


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
    by_name = {fold_case(column.name): column for column in columns}
    column = next((by_name[name] for name in ROW_NAMES if name in by_name), None)
    column = column or next(
        (other for name, other in by_name.items() if re.search(r"[\W_]id$", name) and other.meaning.role is None), None
    )
    if column is not None:
        with suppress(ValueError):  # they are not needed, so a column that cannot be read is no fault
            return column.text.tolist() if column.values.shape == (rows,) else None
    return None


def _sentence(parts: list[str], classes: Sequence[str] | None) -> str:
    sentence = f"Read {'; '.join(parts)}."
    if classes is None:
        return sentence
    shown = classes if len(classes) <= 6 else [*classes[:4], "...", classes[-1]]
    return f"{sentence} The classes, in order: {', '.join(shown)}."


def _own_metadata(path: Path) -> dict[str, str] | None:
    """The header of a file that this library wrote, or None for any other file."""
    if path.suffix.lower() != ".safetensors":
        return None
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except SafetensorError:
        return None
    if not metadata.get("format", "").startswith("fgr-accel/"):
        return None
    check_stamp(metadata, "predictions", "It")
    return metadata


def _own_fields(columns: list[Column], metadata: dict[str, str], options: FileOptions) -> tuple[dict[str, Any], str]:
    """Our own format says all that there is to say, so no option applies to it."""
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
        if fold_case(column.name) in _CLASS_LISTS:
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
    count, columns_have_names = matrix.shape[1], members is not None and class_numbers(members) is None
    if prediction is not None and (
        prediction.meaning.role != "prediction" or prediction.values.shape != matrix.shape[:1]
    ):
        prediction = None
    if classes is None and prediction is not None and has_names(labels) and not columns_have_names:
        classes = names_from_predictions(prediction, matrix.argmax(1), count)
    if classes is None:
        indices, classes = match_to_columns(labels, members, count)
    else:
        if len(classes) != count:
            raise ValueError(f"There are {len(classes)} class names for {count} columns of scores.")
        if columns_have_names and {*map(fold_case, classes)} & {*map(fold_case, members or ())}:
            matrix = matrix[:, match_classes(classes, members, count).outputs]
        indices = indices_among(labels, classes)
    if prediction is not None:
        _compare_predictions(prediction, matrix, classes)
    stored = scores.columns[0].stored
    if isinstance(stored, Tensor) and stored.shape == matrix.shape:
        return {kind: stored, "labels": indices, "classes": classes}  # in its own precision
    return {kind: matrix, "labels": indices, "classes": classes}


def _compare_predictions(prediction: Column, matrix: Array, classes: list[str] | None) -> None:
    """Warn if the file's own predictions are often not the class with the highest score."""
    try:
        stated = prediction.classes if classes is None else indices_among(prediction, classes)
    except ValueError:  # the column is not needed
        return
    if stated.dtype.kind == "U":
        return
    own = matrix[np.arange(len(matrix)), stated.clip(0, matrix.shape[1] - 1)]
    share = float(((own < matrix.max(1)) & (stated != IGNORE)).mean())
    if share > 0.01:
        warnings.warn(
            f"In {share:.1%} of the rows, {prediction.name} is not the class with the highest score. The metrics use "
            "the highest score. Check the order of the classes.",
            stacklevel=2,
        )
