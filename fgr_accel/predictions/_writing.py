"""Writes predictions as a CSV file that spreadsheets show as text, and that `Predictions.load` reads back."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fgr_accel._core.arrays import IGNORE, as_array
from fgr_accel._core.classes import fold_case
from fgr_accel._core.files import StrPath, atomic
from fgr_accel.predictions._names import number_of, reads_back

_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")

Record = Any  # a `Predictions`, whose module imports this one
Extras = Mapping[str, Sequence[Any]]


def write_csv(
    path: StrPath, batches: Iterable[tuple[Record, Extras]], *, labelled: bool = True, logits: bool = False
) -> int:
    """Write one row for each sample, a batch at a time and atomically.

    Args:
        path: the file. An existing one is replaced, unless it has columns that the new one would lack.
        batches: predictions of one model, each with further columns: a value or a list of values for each sample.
        labelled: whether to write the labels. An unknown class is an empty cell.
        logits: write logits where the predictions have them, and not probabilities.

    Returns:
        The number of rows.
    """
    count, names = 0, None
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        for predictions, extras in batches:
            names = names or _names_for_a_file(predictions)
            columns = _columns(predictions, names, extras, labelled, logits)
            if not count:
                _refuse_to_lose_columns(Path(path), list(columns))
                writer.writerow(columns)
            writer.writerows(zip(*columns.values(), strict=True))
            count += len(predictions)
        if not count:
            raise ValueError(f"There are no predictions, so {path} was not written.")
    return count


def _names_for_a_file(predictions: Record) -> list[str]:
    """A name that occurs twice, starts like a formula or would not read back gets its number: 134: "crane"."""
    names, matrix = predictions.classes, predictions.probs if predictions.logits is None else predictions.logits
    if names is None:
        return [] if matrix is None else list(map(str, range(matrix.shape[1])))
    if all(re.fullmatch("(?i:(label|class)[_ ]?)?(0|[1-9][0-9]{0,8})", name) for name in names):
        numbers = [number_of(name) or 0 for name in names]
        if numbers == sorted(set(numbers)):
            return names
    counts = Counter(map(fold_case, names))
    return [
        name
        if counts[fold_case(name)] == 1 and reads_back(name)
        else f"{number}: {json.dumps(name, ensure_ascii=False)}"
        for number, name in enumerate(names)
    ]


def _columns(
    predictions: Record, names: list[str], extras: Extras, labelled: bool, logits: bool
) -> dict[str, Iterable[Any]]:
    def named(classes: Any) -> list[Any]:
        return ["" if index == IGNORE else names[index] if names else index for index in classes.tolist()]

    several, probs = predictions.task == "multilabel", predictions.probs
    if predictions.logits is not None:
        probs = predictions.logits.double().sigmoid() if several else predictions.logits.double().softmax(1)
    columns: dict[str, Iterable[Any]] = {}
    if predictions.row_names is not None:
        columns["filename"] = [_text(name, "./") for name in predictions.row_names]
    if labelled and several:
        columns |= {f"label_{name}": row for name, row in zip(names, predictions.labels.T.tolist(), strict=True)}
    elif labelled:
        columns["label"] = named(predictions.labels)
    if predictions.domains is not None:
        columns["domain"] = map(_text, predictions.domains.tolist())
    if predictions.task != "multiclass":
        columns["task"] = [predictions.task] * len(predictions)
    if not several:
        top: Any = (predictions.confidences, predictions.predictions) if probs is None else probs.max(1)
        columns |= {"prediction": named(top[1]), "confidence": _digits(top[0])}
    columns |= {name: map(_text, values) for name, values in extras.items()}
    word, matrix = ("logit", predictions.logits) if logits and predictions.logits is not None else ("prob", probs)
    if matrix is not None:
        columns |= {f"{word}_{name}": _digits(column) for name, column in zip(names, matrix.T, strict=True)}
    return columns


def _digits(numbers: torch.Tensor) -> Iterable[str]:
    """Nine digits keep a float32 exactly."""
    return map("{:.9g}".format, map(float, as_array(numbers)))


def _text(value: Any, guard: str = "'") -> Any:
    if isinstance(value, list):
        value = "; ".join(map(str, value))
    return guard + value if isinstance(value, str) and value.startswith(_STARTS_A_FORMULA) else value


def _refuse_to_lose_columns(path: Path, header: Sequence[str]) -> None:
    """Only an earlier file of this writer is replaced, and not one to which a column such as `label` was added."""
    if path.is_file():
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            old = next(csv.reader(file), [])
        if lost := [name for name in old if name not in header] if {"confidence", "task"} & set(old) else old:
            raise ValueError(f"{path} exists, and has columns that would be lost: {lost[:3]}. Give another name.")
