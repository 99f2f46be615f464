"""Opens any data set for a trained model: one split, with its labels numbered as the model's outputs."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fgr_accel._core.arrays import IGNORE, NO_CLASS
from fgr_accel._core.classes import ClassMatch, Order, as_imagenet, find_classes, is_no_class, match_classes
from fgr_accel.data._catalogue import respelled
from fgr_accel.data._class_files import ClassMap, read_class_map
from fgr_accel.data._columns import Reading
from fgr_accel.data._folders import split_role
from fgr_accel.data._image_files import image_files
from fgr_accel.data._images import Images
from fgr_accel.data._tables import Labelled, data_name, is_image_folder, read_labelled, tables_by_role


class Opened(NamedTuple):
    """What `open_data` returns.

    Attributes:
        images: Their labels are the model's outputs [N], or for a multi-label model 0, 1 and -100 [N, K].
        match: Which class is which output. None without labels, and for a multi-label model.
        name: What a message or a card calls the data.
        split: The split that was taken, which is "train" for data without splits. None for loose, unlabelled files.
    """

    images: Images
    match: ClassMatch | None
    name: str
    split: str | None


def open_data(
    source: str | Path,
    *,
    known: Sequence[str] | None,
    outputs: int,
    multilabel: bool = False,
    labelled: bool = True,
    folder_order: Order = "unknown",
    split: str | None = None,
    preferred: Sequence[str] = ("test", "validation"),
    class_map: ClassMap | None = None,
    no_class: bool = False,
    **options: Any,
) -> Opened:
    """Open one split of a data set, and match its classes to a model's. No image is decoded.

    The other arguments are those of `open_images`. With a `class_map`, an image's label is its class's first output.

    Args:
        source: Class folders, a folder with a metadata file, Parquet, a benchmark's download, or a Hub id.
        known: The name of each of the model's outputs, or None if it has no names.
        outputs: The number of its classes.
        multilabel: Whether the model has a sigmoid on each output.
        labelled: Whether labels are needed. If not, all images below a folder are taken, unless `split` is given.
        folder_order: How class folders were numbered in training, for a model without names.
        preferred: The splits to take without `split`, where there are several. The first that is there wins.
    """
    source, name = str(source), data_name(str(source))
    if not labelled and split is None and is_image_folder(source):
        if not (files := image_files(Path(source).expanduser())):
            raise ValueError(f"There are no images in {source}.")
        return Opened(Images.of_files(files), None, name, None)
    reading = Reading(known=known, **options)
    if labelled and multilabel:
        if class_map is not None:
            raise ValueError("A multi-label model takes no class map. Name the columns as it names its labels.")
        reading = dataclasses.replace(reading, known=known or [str(index) for index in range(outputs)])
        tables = tables_by_role(source, reading)
        split = _choose_split(source, list(tables), split, preferred)
        table, rows = tables[split], np.arange(len(tables[split].images))
        images = Images(table.images, rows, table.label_sets(reading), table.domains(reading.domain_column, rows))
        return Opened(images, None, f"{name} ({split})" if len(tables) > 1 else name, split)

    data = read_labelled(source, reading, labelled=labelled)
    split = _choose_split(source, list(data.parts), split, preferred)
    images, name = data.parts[split], f"{name} ({split})" if len(data.parts) > 1 else name
    if not labelled:
        return Opened(images, None, name, split)
    mapped = {} if class_map is None else read_class_map(class_map, data.names, known, outputs, reading.encoding)
    for reserved in filter(is_no_class, data.names):
        may_be_a_class = find_classes([reserved], known)[0] is not None if known else len(data.names) == outputs
        if not may_be_a_class or (not known and reserved.startswith("_")):
            mapped.setdefault(reserved, [])
    match = match_data(data, known, outputs, folder_order, mapped)
    images.labels = match.outputs[images.labels]
    if not no_class and (count := int((images.labels == NO_CLASS).sum())):
        if count == len(images):
            raise ValueError(f"{name} has only images of no class. Add images of the model's classes.")
        warnings.warn(f"Left out {count:,} image(s) of no class, which only a decision rule can use.", stacklevel=2)
        images = images.subset(images.labels != NO_CLASS)
    return Opened(images, match, name, split)


def _choose_split(source: str, present: Sequence[str], split: str | None, preferred: Sequence[str]) -> str:
    if split is None:
        split = next((name for name in (present if len(present) == 1 else preferred) if name in present), preferred[0])
    if (role := split if split in present else split_role(split)) is None or role not in present:
        raise ValueError(
            f"{source} has no {split} split, only {list(present)}. Choose one with --split: one that the model was "
            "not trained on, and that you do not report results on."
        )
    return role


def match_data(
    data: Labelled, known: Sequence[str] | None, outputs: int, order: Order, mapped: Mapping[str, Sequence[int]]
) -> ClassMatch:
    """The match of all of `data.names` to a model's outputs. The arguments are those of `match_classes`."""
    names = data.names if mapped else respelled(data.names, known or [])
    present = {names[label] for part in data.parts.values() for label in np.unique(part.labels)}
    if known is None and order == "unknown":  # bare weights, which are most often a published model's
        known = as_imagenet([name for name in names if name in present and name not in mapped], outputs)
    counted = names
    if data.ordered and len(names) > outputs and all(name.isdecimal() for name in names):
        counted = [name for name in names if name in present]  # labels that count from 1 leave the class 0 unused
    order = "given" if data.ordered else order
    match = match_classes(counted, known, outputs, order=order, mapped=mapped, unused=set(names) - present, merge=True)
    output_of = dict(zip(counted, match.outputs.tolist(), strict=True))
    return dataclasses.replace(match, names=data.names, outputs=np.array([output_of.get(n, IGNORE) for n in names]))
