"""Labels that are kept in a file of their own."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fgr_accel._core.classes import fold_case
from fgr_accel.predictions._cells import Column
from fgr_accel.predictions._columns import ROW_NAMES, find_labels
from fgr_accel.predictions._options import MOST_BYTES_OF_CSV, FileOptions
from fgr_accel.predictions._readers import read_columns
from fgr_accel.predictions._tables import open_text


def read_true_labels(path: Path, scores_file: Sequence[Column], options: FileOptions) -> Column:
    """The labels for the rows of `scores_file`: matched by a file name or id if both files have one, else in order."""
    if path.suffix.lower() == ".txt" and options.label_column is None:
        with open_text(path, options.encoding, MOST_BYTES_OF_CSV) as file:
            lines = np.array([line.strip() for line in file if line.strip()], object)
        return Column(path.name, lines.copy)
    columns = read_columns(path, replace(options, sheet=None))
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
