"""Labelled images from tables: a Hub id, Parquet files, image folders or the built-in digits."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from PIL import Image

from fgr_accel._core.arrays import Array
from fgr_accel._core.files import could_be_hub_id
from fgr_accel.data._catalogue import benchmark_on_hub, how_to_get, official_reader
from fgr_accel.data._folders import SPLIT_NAMES, read_domain_folders, read_image_folder, split_role
from fgr_accel.data._images import Images, Parts, draw_share

DIGITS = "digits"
LABEL_COLUMNS = ("label", "labels", "fine_label")


def load_labelled(
    source: str,
    image_column: str | None,
    label_column: str | None,
    domain_column: str | None = None,
    *,
    labelled: bool = True,
) -> Parts:
    """The labelled splits that `source` has, by role, and the class names. Splits agree on classes by name.

    With `labelled=False`, no labels are needed and every row gets the class 0.
    """
    folder = Path(source).expanduser()
    if folder.is_dir() and (reader := official_reader(folder)) is not None:
        return read_official(reader, folder)
    benchmark = benchmark_on_hub(source)
    if benchmark is not None:
        domain_column = benchmark.hub_domain_column or domain_column
    tables = open_tables(source, by_domain=domain_column is not None)
    roles: dict[str, Any] = {}
    unused = set(tables)
    for role, usual in SPLIT_NAMES.items():
        found = [name for name in tables if name.lower() in usual] or [n for n in tables if split_role(n) == role]
        if len(found) > 1:
            raise ValueError(f"{source} has several {role} splits: {found}. Keep one.")
        if found:
            roles[role] = tables[found[0]]
            unused.remove(found[0])
    if not roles:
        raise ValueError(f"{source} has no split named train, validation or test, only {list(tables)}.")
    if unused:
        counts = ", ".join(f"{name} ({len(tables[name]):,} rows)" for name in sorted(unused))
        warnings.warn(f"Only one train, validation and test split of {source} are used, not {counts}.", stacklevel=2)
    parts: dict[str, Images] = {}
    classes: list[str] = []
    for role, table in roles.items():  # the training split comes first, and names the classes
        pictures = [name for name, feature in table.features.items() if isinstance(feature, datasets.Image)]
        image = find_column(table, image_column, [*pictures, "image", "img"], "--image-column", source)
        if pictures and image not in pictures:
            raise ValueError(f"Column {image!r} holds no images. Choose one of {pictures} with --image-column.")
        names, values = ["0"], np.zeros(len(table), np.int64)
        if labelled:
            names, values = _labels(table, find_column(table, label_column, LABEL_COLUMNS, "--label-column", source))
        rows = np.flatnonzero(values >= 0)
        if not len(rows):  # such as a benchmark's test split with hidden labels
            continue
        if len(rows) < len(values):
            warnings.warn(
                f"Left out {len(values) - len(rows):,} row(s) of the {role} split with no label.", stacklevel=2
            )
        if role != "train" and "train" not in roles and classes:  # no training split names the classes
            classes = classes + [name for name in names if name not in classes]
        classes = classes or names
        index = {name: position for position, name in enumerate(classes)}
        unknown = [names[value] for value in np.unique(values[rows]) if names[value] not in index]
        if unknown:
            raise ValueError(
                f"The {role} split has the label {unknown[0]!r}, which is not among the {len(classes)} classes of "
                "the training split. Add training images for it, or remove it."
            )
        labels = np.array([index.get(name, -1) for name in names])[values[rows]]
        images = table.select_columns(image)
        images = images if image == "image" else images.rename_column(image, "image")
        parts[role] = Images(
            images if image in pictures else images.cast_column("image", datasets.Image()), rows, labels
        )
        if domain_column is not None:
            column = find_column(table, domain_column, (), "--domain-column", source)
            parts[role].domains = domains_of(table, column)[rows]
    if benchmark is not None and benchmark.correct_hub_splits is not None:
        parts = benchmark.correct_hub_splits(parts)
    return parts, classes


def read_official(reader: Callable[[Path], Parts], folder: Path) -> Parts:
    try:
        return reader(folder)
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0].split(" You might")[0].rstrip(".")
        raise ValueError(f"{folder} is not as the official download unpacks ({cause}). Unpack that again.") from None


def data_name(source: str) -> str:
    """A Hub id, or a folder's own name: its path is nobody else's business."""
    path = Path(source).expanduser()
    return path.resolve().name if path.exists() else source


def is_image_folder(source: str) -> bool:
    """Whether the classes of `source` are the names of its folders, which have no order of their own."""
    path = Path(source).expanduser()
    return path.is_dir() and not has_parquet(path) and official_reader(path) is None


def has_parquet(folder: Path) -> bool:
    return any(next(folder.glob(f"{depth}*.parquet"), None) for depth in ("", "*/", "*/*/"))


def open_tables(source: str, by_domain: bool = False) -> dict[str, Any]:
    if source == DIGITS:
        return _digits()
    path = Path(source).expanduser()
    if path.is_file():
        if path.suffix.lower() != ".parquet":
            raise ValueError(f"{source} is a file. Give a folder of images or Parquet files, or a Hub id.")
        return dict(datasets.load_dataset("parquet", data_files=str(path)))
    if path.is_dir():
        if not has_parquet(path):
            nested = by_domain and not any(split_role(folder.name) for folder in path.iterdir() if folder.is_dir())
            return read_domain_folders(path) if nested else read_image_folder(path)
        return dict(datasets.load_dataset(str(path.resolve())))
    if not could_be_hub_id(source):
        raise ValueError(f'There is no folder {source}. Give a folder, a Hub id (owner/name) or "{DIGITS}".')
    try:
        return dict(datasets.load_dataset(source))
    except (OSError, RuntimeError) as error:  # the latter for a loading script, which is never run
        benchmark = benchmark_on_hub(source)
        cure = "" if benchmark is None else f" {how_to_get(benchmark)}"
        raise ValueError(f"{source} is not a folder, and could not be loaded from the Hub ({error}).{cure}") from None


def _digits() -> dict[str, Any]:
    """scikit-learn's 1,797 digits, enlarged to 16×16. The set is small, so a large part is held out."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.round(digits.images * 255 / 16).astype(np.uint8)
    images = [Image.fromarray(image).resize((16, 16), Image.Resampling.BICUBIC) for image in pixels]
    table = datasets.Dataset.from_dict({"image": images, "label": digits.target})
    test = draw_share(digits.target, 0.35)
    rest = np.flatnonzero(~test)
    validation = draw_share(digits.target[rest], 0.35)
    rows = {"train": rest[~validation], "validation": rest[validation], "test": np.flatnonzero(test)}
    return {name: table.select(index) for name, index in rows.items()}


def find_column(table: Any, chosen: str | None, usual: Any, flag: str, source: str) -> str:
    by_lower = {name.lower(): name for name in table.column_names}
    wanted = usual if chosen is None else [chosen]
    for name in wanted:
        if name in table.column_names or name.lower() in by_lower:
            return name if name in table.column_names else by_lower[name.lower()]
    raise ValueError(f"{source} has no column {wanted[0]!r}, only {table.column_names}. Choose one with {flag}.")


def domains_of(table: Any, column: str) -> Array:
    feature, values = table.features[column], table.with_format("arrow")[:][column].to_pylist()
    if None in values:
        raise ValueError(f"Row {values.index(None)} has no value in the domain column {column!r}. Fill it in.")
    return np.array(feature.int2str(values) if isinstance(feature, datasets.ClassLabel) else values, str)


def _labels(table: Any, column: str) -> tuple[list[str], Array]:
    """Class names, and each row's index among them; negative for a row with no label."""
    feature, values = table.features[column], table.with_format("arrow")[:][column].to_pylist()
    kinds = {type(value) for value in values} - {type(None)}
    if list in kinds:
        raise ValueError(
            f"Column {column!r} holds lists. Only a multi-label checkpoint takes those; give one label a row."
        )
    if kinds == {str}:
        names = sorted(set(values) - {None})
        index = {name: position for position, name in enumerate(names)}
        return names, np.array([index.get(value, -1) for value in values])
    if not kinds <= {int, bool}:
        raise ValueError(f"Column {column!r} holds {feature}, not class indices or names. Check --label-column.")
    indices = np.array([-1 if value is None else value for value in values], np.int64)
    largest = int(indices.max(initial=0))
    if isinstance(feature, datasets.ClassLabel):
        if largest >= feature.num_classes:
            raise ValueError(f"Label {largest} in column {column!r} is past its {feature.num_classes} class names.")
        return list(feature.names), indices
    if largest >= 100_000:
        raise ValueError(f"Label {largest} in column {column!r} is no class index: the limit is 100,000 classes.")
    return [str(number) for number in range(largest + 1)], indices
