"""The record that passes between predicting, calibrating and measuring."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgr_accel._core.arrays import IGNORE, Array, Scores, Values, as_tensor, class_indices, fractions
from fgr_accel._core.files import StrPath, write_tensors
from fgr_accel._core.tasks import Task, check_task, label_matrix, label_scores, require_two_classes
from fgr_accel.predictions._names import column_order
from fgr_accel.predictions._options import FileOptions, Kind
from fgr_accel.predictions._writing import write_csv


class Predictions:
    """Checked scores of a classifier with, optionally, a label and a domain for each sample.

    Give exactly one of `logits` [N, K], `probs` [N, K], or `confidences` [N] together with `predictions` [N].
    The last form serves the top-label metrics alone. A single column is the score of class 1, and is widened to
    two. Each field is then an attribute: a CPU tensor, or None if it was not given. After `load`, the attribute
    `reading` says how the file was read.

    Args:
        labels: class indices [N]; −100 marks a sample without a label, which metrics and fits ignore. By
            default, no sample has a label.
        logits: logits [N, K].
        probs: probabilities [N, K].
        confidences: the predicted class's probability [N].
        predictions: the predicted class indices [N].
        domains: a name or number for each sample, kept as a NumPy array of strings or integers. A name such as "fog/3"
            is a shift and its severity.
        classes: the class names, in order.
        task: "binary" adds the metrics of the risk of class 1. With "multilabel", each column is a sigmoid of its
            own, and `labels` is [N, K] of 0, 1 or −100.
        row_names: a file name or an id for each sample. Comparisons of two models pair their samples by it.

    Examples:
        >>> from fgr_accel.predictions import Predictions
        >>> predictions = Predictions(logits=torch.zeros(4, 3), labels=[0, 1, 2, 0], domains=["a", "a", "b", "b"])
        >>> predictions[predictions.labels == 0]
        Predictions(logits=[2, 3], labels=[2], 2 domains)
    """

    def __init__(
        self,
        *,
        labels: Values | None = None,
        logits: Values | None = None,
        probs: Values | None = None,
        confidences: Values | None = None,
        predictions: Values | None = None,
        domains: Values | None = None,
        classes: Sequence[str] | None = None,
        task: Task = "multiclass",
        row_names: Sequence[str] | None = None,
    ) -> None:
        self.task = check_task(task)
        forms = sum(form is not None for form in (logits, probs, confidences))
        if forms != 1 or (confidences is None) != (predictions is None):
            raise ValueError("Give exactly one of: logits, probs, or confidences together with predictions.")
        self.logits: Tensor | None = None
        self.probs: Tensor | None = None
        self.confidences: Tensor | None = None
        self.predictions: Tensor | None = None
        self.reading: str | None = None
        self.classes = None if classes is None else [str(name) for name in classes]
        count = None if self.classes is None else len(self.classes)
        if confidences is not None and predictions is not None:
            if task != "multiclass":
                raise ValueError(f"The task {task!r} needs logits or probs, and not the top class's confidence alone.")
            self.confidences = torch.from_numpy(fractions(confidences, "confidences"))
            rows = len(self.confidences)
            self.predictions = torch.tensor(class_indices(predictions, "predictions", rows, count))
        else:
            given: Any = probs if logits is None else logits
            matrix = _checked_scores(given, labels, logits is not None, task).cpu()
            self.logits, self.probs = (None, matrix) if logits is None else (matrix, None)
            if count not in (None, matrix.shape[1]):
                raise ValueError(f"There are {count} class names for {matrix.shape[1]} columns of scores.")
            rows, count = matrix.shape
        if task == "multilabel":
            self.labels = torch.tensor(label_matrix(labels, (rows, count or 0)))
        else:
            labels = np.full(rows, IGNORE) if labels is None else labels
            self.labels = torch.tensor(class_indices(labels, "labels", rows, count))
        self.domains = None if domains is None else domain_array(domains, rows)
        self.row_names = None if row_names is None else list(map(str, row_names))
        if self.row_names is not None and len(self.row_names) != rows:
            raise ValueError(f"Unequal lengths: {rows} samples but {len(self.row_names)} row_names. Give one for each.")

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def labelled(self) -> Tensor:
        """A mask [N] of the samples that have a label."""
        return (self.labels != IGNORE).reshape(len(self), -1).any(1)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={list(tensor.shape)}" for name, tensor in self._tensors().items())
        if self.domains is not None:
            shapes += f", {len(np.unique(self.domains))} domains"
        if self.task != "multiclass":
            shapes += f", task={self.task!r}"
        return f"Predictions({shapes})"

    def __getitem__(self, rows: Any) -> "Predictions":
        """The samples that a slice, a mask or a list of indices selects."""
        if isinstance(rows, Tensor):
            rows = rows.cpu()
        index = np.atleast_1d(np.arange(len(self))[rows if isinstance(rows, slice) else np.asarray(rows)])
        fields = {name: tensor[torch.from_numpy(index.copy())] for name, tensor in self._tensors().items()}
        domains = None if self.domains is None else self.domains[index]
        names = None if self.row_names is None else [self.row_names[row] for row in index]
        return Predictions(**fields, domains=domains, classes=self.classes, task=self.task, row_names=names)

    def save(self, path: StrPath) -> None:
        """Write a safetensors or CSV file, atomically.

        Args:
            path: the file, which must end in .safetensors or .csv. An existing one is replaced, except a CSV file with
                columns that would be lost. Only CSV keeps the `row_names`; its scores have nine digits.
        """
        if str(path).lower().endswith(".csv"):
            write_csv(path, [(self, {})], labelled=bool(self.labelled.any()), logits=True)
            return
        if not str(path).lower().endswith(".safetensors"):
            raise ValueError(
                f"Predictions are written as safetensors or CSV. End the name {path} in .safetensors or .csv."
            )
        tensors, metadata = self._tensors(), {}
        if self.domains is not None:
            names, codes = np.unique(self.domains, return_inverse=True)
            tensors["domains"], metadata["domains"] = torch.from_numpy(codes), json.dumps(names.tolist())
        if self.classes is not None:
            metadata["classes"] = json.dumps(self.classes)
        if self.task != "multiclass":
            metadata["task"] = self.task
        write_tensors(path, "predictions", tensors, metadata)

    @classmethod
    def load(
        cls,
        path: StrPath,
        *,
        scores: Kind | None = None,
        score_columns: Sequence[str] | None = None,
        label_column: str | None = None,
        prediction_column: str | None = None,
        domain_column: str | None = None,
        classes: Sequence[str] | None = None,
        true_labels: StrPath | None = None,
        encoding: str = "utf-8",
        sheet: str | None = None,
        require_labels: bool = True,
        task: Task | None = None,
    ) -> "Predictions":
        """Read a file of predictions, as this library or another tool wrote it. Nothing is unpickled.

        The names of the columns or arrays usually say what they hold; the keyword arguments are for files in which
        they do not. Error messages spell them as the commands' flags, so `--label-column` is `label_column=`.

        How names are read:

        - `prob_cat`, `cat_prob`, `P(cat)`, `.pred_cat` or just `cat` are matched to named labels by name. Numbered
          labels need `classes`, unless the file shows which number is which class. `prob_1` to `prob_K` are the
          classes 1 to K, or 0 to K − 1 if a label is 0. An empty label marks a sample without one.
        - `0`, `p0`, `score_0`, `V1`, or a matrix `y_pred` or `predictions` are probabilities if every row lies in [0,
          1] and sums to 1. `predictions` beside `label_ids` are a Trainer's logits.
        - Rows that sum to 100, or that miss 1 by what rounding to two or three decimals explains, are scaled to 1. Of
          logits and probabilities that agree, the logits are taken.
        - `y_true`, `ground_truth`, `target`, `truth`, `actual`, `obs` and one-hot columns are labels. An array
          `classes` or `class_names` has the class names.
        - One probability beside a prediction is the confidence in it, or the probability of one of two classes,
          whichever fits. `label` or `index` with `prob` or `score`, as timm's inference.py and transformers' pipelines
          write them, is the prediction with its confidence.
        - `true_labels` may be a .npy, a table, or a .txt with one label a line. Rows are matched by the ids or
          file names that both files hold, under any heading. They are taken in order only if no ids disagree.

        A CSV file has commas, semicolons, tabs, bars or spaces. It may have a BOM, up to 49 lines above the header,
        empty rows, decimal commas and percent signs, and a cell may hold a row's scores as a list. Its encoding is
        never guessed. A message that says "row" counts data rows from 0, except in a workbook. The limits are 2 GiB of
        text and 1 GiB of .xlsx once decompressed, and 2 billion values in Parquet or .npz. The keyword arguments do
        not apply to a safetensors file that this library wrote.

        Args:
            path: a CSV, TSV, JSON, JSON lines, .xlsx, Parquet, .npz, .npy or safetensors file. Text may be compressed.
            scores: "logits", "probs", or "confidence" for the probability of the predicted class.
            score_columns: the columns of scores, or patterns such as "out_*". Numbered ones are sorted by number.
            label_column: the column of true classes, as indices or names.
            prediction_column: the column of predicted classes, beside one score a row.
            domain_column: the column of domains.
            classes: the class names in the order of the scores. For a single column, the scored class comes last.
            true_labels: a file that holds the labels, if `path` does not.
            encoding: the encoding of a text file.
            sheet: the sheet of an Excel workbook.
            require_labels: False also reads a file without labels, if it has a score for every class.
            task: "binary" or "multilabel". By default that of a file which `save` wrote, and else "multiclass".

        Returns:
            The predictions. Their `reading` is a sentence that says which columns were taken for what, and their
            `row_names` are the file's column of file names or ids, or None.

        Examples:
            >>> import pathlib, tempfile
            >>> from fgr_accel.predictions import Predictions
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     path = pathlib.Path(folder, "p.csv")
            ...     _ = path.write_text("prob_dog,prob_cat,y_true\\n0.25,0.75,cat\\n")
            ...     predictions = Predictions.load(path)
            >>> predictions.classes, predictions.labels
            (['dog', 'cat'], tensor([1]))
        """
        from fgr_accel.predictions._formats import reading_file  # these import pandas
        from fgr_accel.predictions._reading import read_fields

        options = FileOptions(
            scores=scores,
            score_columns=[score_columns] if isinstance(score_columns, str) else score_columns,
            label_column=label_column,
            prediction_column=prediction_column,
            domain_column=domain_column,
            classes=classes,
            true_labels=true_labels,
            encoding=encoding,
            sheet=sheet,
            require_labels=require_labels,
            task=task,
        )
        with reading_file(Path(path)):
            fields, reading = read_fields(Path(path), options)
            predictions = cls(**(fields | {"task": task} if task is not None else fields))
        predictions.reading = reading
        return predictions

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def scores_of(predictions: Predictions) -> tuple[Any, bool]:
    """The matrix of scores, or None if there are only confidences, and whether it holds logits."""
    return (predictions.probs, False) if predictions.logits is None else (predictions.logits, True)


def in_class_order(predictions: Predictions, classes: Sequence[str] | None) -> Predictions:
    """The predictions with their columns in the order of `classes`. They are unchanged if either side has no names."""
    ours = predictions.classes
    if classes is None or ours is None or predictions.confidences is not None or ours == list(classes):
        return predictions
    if ours == [str(number + 1) for number in range(len(classes))] and not any(map(str.isdecimal, classes)):
        return predictions  # columns that only count from 1
    order, labels = torch.tensor(column_order(ours, classes)), predictions.labels
    ordered = copy.copy(predictions)
    ordered.classes = list(classes)
    matrix, from_logits = scores_of(predictions)
    ordered.logits, ordered.probs = (matrix[:, order], None) if from_logits else (None, matrix[:, order])
    if labels.ndim == 2:
        ordered.labels = labels[:, order]
    else:
        ordered.labels = labels.where(labels < 0, order.argsort()[labels.clamp_min(0)])
    return ordered


def in_sample_order(predictions: Predictions, other: Predictions) -> Predictions:
    """The predictions in the order of the other's `row_names`, if both have the same names, each once."""
    ours, theirs = predictions.row_names or [], other.row_names or []
    rows = {name: row for row, name in enumerate(ours)}
    if ours == theirs or not len(rows) == len(ours) == len(theirs) or rows.keys() != set(theirs):
        return predictions
    return predictions[[rows[name] for name in theirs]]


def binary_if_two_classes(predictions: Predictions) -> Predictions:
    """The predictions as reports take them: scores of two classes are the risk of class 1."""
    matrix, _ = scores_of(predictions)
    if predictions.task != "multiclass" or matrix is None or matrix.shape[1] != 2:
        return predictions
    binary = copy.copy(predictions)
    binary.task = "binary"
    return binary


def _checked_scores(values: Values, labels: Values | None, from_logits: bool, task: Task) -> Tensor:
    matrix = as_tensor(values, "logits" if from_logits else "probs")
    if matrix.ndim > 2:
        raise ValueError(
            f"Predictions holds scores [rows, classes], got shape {list(matrix.shape)}. Measure score maps with "
            "fgr_accel.metrics.Accumulator."
        )
    if task == "multilabel":
        return label_scores(matrix, from_logits)
    scores = Scores(matrix, labels, from_logits).check()
    if task == "binary":
        require_two_classes(scores.classes)
    return scores.matrix


def domain_array(domains: Values, rows: int) -> Array:
    """One domain for each of `rows` rows, as int64 or strings."""
    array = np.asarray(domains.cpu() if isinstance(domains, Tensor) else domains)
    if array.shape != (rows,):
        raise ValueError(f"Unequal lengths: {rows} rows but domains of shape {list(array.shape)}. Give one for each.")
    return array.astype(np.int64 if array.dtype.kind in "iu" else str, copy=False)
