"""The record that passes between predicting, calibrating and measuring."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgr_accel._core.arrays import Array, Scores, Values, class_indices, fractions
from fgr_accel._core.files import StrPath, write_tensors
from fgr_accel.predictions._readers import read_fields


class Predictions:
    """Checked scores of a classifier, with labels and, optionally, a domain for each row.

    Give exactly one of `logits` [N, K], `probs` [N, K], or `confidences` [N] together with `predictions` [N].
    The last form serves the top-label metrics alone. A single column is the score of class 1, and is widened to
    two. Each field is then an attribute: a CPU tensor, or None if it was not given.

    Args:
        labels: class indices [N]; −100 marks a row to ignore.
        domains: a name or number for each row, kept as a NumPy array of strings or integers. A name such as
            "fog/3" is a shift and its severity.
        classes: the class names, in order.
    """

    def __init__(
        self,
        *,
        labels: Values,
        logits: Values | None = None,
        probs: Values | None = None,
        confidences: Values | None = None,
        predictions: Values | None = None,
        domains: Values | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        forms = sum(form is not None for form in (logits, probs, confidences))
        if forms != 1 or (confidences is None) != (predictions is None):
            raise ValueError("Give exactly one of: logits, probs, or confidences together with predictions.")
        self.logits: Tensor | None = None
        self.probs: Tensor | None = None
        self.confidences: Tensor | None = None
        self.predictions: Tensor | None = None
        self.classes = None if classes is None else [str(name) for name in classes]
        count = None if self.classes is None else len(self.classes)
        if confidences is not None and predictions is not None:
            self.confidences = torch.from_numpy(fractions(confidences, "confidences"))
            rows = len(self.confidences)
            self.predictions = torch.tensor(class_indices(predictions, "predictions", rows, count))
        else:
            given: Any = probs if logits is None else logits
            matrix = Scores(given, labels, logits is not None).check().matrix.cpu()
            self.logits, self.probs = (None, matrix) if logits is None else (matrix, None)
            if count not in (None, matrix.shape[1]):
                raise ValueError(f"There are {count} class names for {matrix.shape[1]} columns of scores.")
            rows, count = matrix.shape
        self.labels = torch.tensor(class_indices(labels, "labels", rows, count))
        self.domains = None if domains is None else domain_array(domains, rows)

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={list(tensor.shape)}" for name, tensor in self._tensors().items())
        return f"Predictions({shapes}{'' if self.domains is None else f', {len(np.unique(self.domains))} domains'})"

    def __getitem__(self, rows: Any) -> "Predictions":
        """The rows that a slice, a mask or a list of indices selects."""
        index = np.atleast_1d(np.arange(len(self))[rows if isinstance(rows, slice) else np.asarray(rows)])
        fields = {name: tensor[torch.from_numpy(index.copy())] for name, tensor in self._tensors().items()}
        domains = None if self.domains is None else self.domains[index]
        return Predictions(**fields, domains=domains, classes=self.classes)

    def save(self, path: StrPath) -> None:
        """Write a safetensors file, atomically."""
        if not str(path).lower().endswith(".safetensors"):
            raise ValueError(f"Predictions are written as safetensors. End the name {path} in .safetensors.")
        tensors, metadata = self._tensors(), {}
        if self.domains is not None:
            names, codes = np.unique(self.domains, return_inverse=True)
            tensors["domains"], metadata["domains"] = torch.from_numpy(codes), json.dumps(names.tolist())
        if self.classes is not None:
            metadata["classes"] = json.dumps(self.classes)
        write_tensors(path, "predictions", tensors, metadata)

    @classmethod
    def load(cls, path: StrPath) -> "Predictions":
        """Read a safetensors, .npz, Parquet or CSV file. Nothing is unpickled."""
        fields = read_fields(path)
        try:
            return cls(**fields)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def domain_array(domains: Values, rows: int) -> Array:
    array = np.asarray(domains.cpu() if isinstance(domains, Tensor) else domains)
    if array.shape != (rows,):
        raise ValueError(f"Unequal lengths: {rows} rows but domains of shape {list(array.shape)}. Give one for each.")
    return array.astype(np.int64 if array.dtype.kind in "iu" else str, copy=False)
