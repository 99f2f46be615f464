"""Renumbers a data set's labels as a trained model numbers its outputs."""

import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fgr_accel._core.arrays import IGNORE
from fgr_accel._core.classes import ClassMatch, Order, match_classes, natural_key
from fgr_accel.data._catalogue import respelled
from fgr_accel.data._images import Images
from fgr_accel.data._tables import is_image_folder


def renumber_labels(
    source: str,
    parts: Sequence[Images],
    names: Sequence[str],
    *,
    known: Sequence[str] | None,
    outputs: int,
    folder_order: Order,
) -> ClassMatch:
    """Change the labels of `parts`, in place, from indices into `names` to the model's outputs.

    Args:
        source: Where the data came from. Folders have no order of their own, and tables do.
        parts: The splits that will be used, each once.
        names: The data's class names.
        known: The model's class names, if it has any.
        outputs: The number of its outputs.
        folder_order: How the model's library numbers class folders.

    Returns:
        The match, with an output for each of `names`.
    """
    order: Order = folder_order if is_image_folder(source) else "given"
    spelled = respelled(names, known or [])
    used = list(spelled)
    if all(name.isdecimal() for name in names):
        if order != "given":
            used += _empty_numbered_folders(Path(source).expanduser(), names)
        elif len(names) != outputs:  # a table's integer labels name every number up to the largest
            used = [names[label] for label in np.unique(np.concatenate([part.labels for part in parts]))]
    match = match_classes(used, known, outputs, order=order)
    if match.by_position and order != "given" and sorted(names) != sorted(names, key=natural_key):
        warnings.warn(
            "The model has no class names, and timm and torchvision put these folders in different orders. "
            f"{match.describe()} If it was trained in another order, give its class names.",
            stacklevel=2,
        )
    output_of = dict(zip(match.names, match.outputs.tolist(), strict=True))
    renumbered = np.array([output_of.get(name, IGNORE) for name in spelled], np.int64)
    for part in parts:
        part.labels = renumbered[part.labels]
    return dataclasses.replace(match, names=list(names), outputs=renumbered)


def _empty_numbered_folders(root: Path, names: Sequence[str]) -> list[str]:
    """An empty folder named 0 says that the others count from 0."""
    folders = [path for pattern in ("*/", "*/*/") for path in root.glob(pattern) if path.name.isdecimal()]
    return sorted({path.name for path in folders if path.is_dir() and not any(path.iterdir())} - set(names))
