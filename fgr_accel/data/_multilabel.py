"""Images with several labels each: a table with a column of lists, or a folder with a metadata file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from fgr_accel._core.arrays import Array
from fgr_accel._core.classes import fold_case, label_sets
from fgr_accel.data._folders import split_role
from fgr_accel.data._images import Images
from fgr_accel.data._tables import LABEL_COLUMNS, domains_of, find_column, is_image_folder, open_tables


def load_multilabel(
    source: str, image_column: str | None, label_column: str | None, domain_column: str | None, names: Sequence[str]
) -> dict[str, Images]:
    """The splits of `source` by role, with labels [N, K] in the order of `names`, the model's outputs."""
    parts = {}
    for split, table in _tables(source).items():
        if (role := split_role(split)) is None:
            continue
        pictures = [name for name, feature in table.features.items() if isinstance(feature, datasets.Image)]
        image = find_column(table, image_column, [*pictures, "image", "img"], "--image-column", source)
        images = table.select_columns(image)
        images = images if image == "image" else images.rename_column(image, "image")
        labels = _labels(table, label_column, names, source)
        parts[role] = Images(images.cast_column("image", datasets.Image()), np.arange(len(table)), labels)
        if domain_column is not None:
            parts[role].domains = domains_of(table, find_column(table, domain_column, (), "--domain-column", source))
    return parts


def _tables(source: str) -> dict[str, Any]:
    if not is_image_folder(source):
        return open_tables(source)
    folder = Path(source).expanduser().resolve()
    if not any(next(folder.glob(f"{depth}metadata.*"), None) for depth in ("", "*/")):
        raise ValueError(
            f"The model is multi-label, so class folders cannot label its images. Put a metadata.csv into {source}, "
            "with a column file_name and a column of 0 and 1 for each label."
        )
    return dict(datasets.load_dataset("imagefolder", data_dir=str(folder)))


def _labels(table: Any, label_column: str | None, names: Sequence[str], source: str) -> Array:
    def values(column: str) -> list[Any]:
        return table.with_format("arrow")[:][column].to_pylist()

    by_name = {fold_case(column): column for column in table.column_names}
    if label_column is None and all(fold_case(name) in by_name for name in names):
        rows = list(zip(*(values(by_name[fold_case(name)]) for name in names), strict=True))
        if wrong := [number for number, row in enumerate(rows) if not set(row) <= {0, 1, -100}]:
            raise ValueError(f"Row {wrong[0]} of {source} has a label other than 0, 1, or -100 for an unknown one.")
        return np.array(rows, np.int64)
    column = find_column(table, label_column, LABEL_COLUMNS, "--label-column", source)
    rows = values(column)
    if not all(isinstance(row, list) for row in rows):
        raise ValueError(
            f"The model is multi-label, but column {column!r} does not hold a list in every row. Give lists, or a "
            f"column of 0 and 1 for each of {list(names[:8])}."
        )
    item = getattr(table.features[column], "feature", None)
    if isinstance(item, datasets.ClassLabel) and not all(name.isdecimal() for name in names):
        rows = [item.int2str(row) for row in rows]
    return label_sets(rows, names)
