"""Opens a data set's splits, from a Hub id, Parquet files, image folders or the built-in digits."""

import glob
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fgr_accel._core.classes import fold_case
from fgr_accel._core.files import could_be_hub_id
from fgr_accel.data._catalogue import benchmark_on_hub, how_to_get, official_reader
from fgr_accel.data._columns import Reading, Table, require_column
from fgr_accel.data._folders import SPLIT_NAMES, read_image_folder, split_role
from fgr_accel.data._image_files import visible
from fgr_accel.data._images import Images, Parts, draw_share

DIGITS = "digits"


@dataclass
class Labelled:
    """A data set's labelled splits by role, with labels that index `names`.

    Attributes:
        parts: The splits.
        names: The classes of all splits, and the class folders that are empty.
        trained: Those of `names` that the training split has, or any split if there is none.
        ordered: Whether the data numbers its classes itself. Folders and other names have no order of their own.
    """

    parts: dict[str, Images]
    names: list[str]
    trained: list[str]
    ordered: bool


def read_labelled(source: str, reading: Reading, *, labelled: bool = True) -> Labelled:
    """The splits of `source` that have labels. With `labelled=False`, every image counts, with the class 0."""
    folder = Path(source).expanduser()
    if folder.is_dir() and (reader := official_reader(folder)) is not None:
        parts, names = read_official(reader, folder)
        return Labelled(parts, names, names, ordered=True)
    benchmark = benchmark_on_hub(source)
    if benchmark is not None and benchmark.hub_domain_column is not None:
        reading = replace(reading, domain_column=benchmark.hub_domain_column)
    tables, data = tables_by_role(source, reading), Labelled({}, [], [], ordered=True)
    for role, table in tables.items():
        names, values, ordered = table.labels(reading) if labelled else (["0"], np.zeros(len(table.images), int), True)
        rows = np.flatnonzero(values >= 0)
        if not len(rows):  # such as a test split with hidden labels
            continue
        if len(rows) < len(values):
            first = Images(table.images, np.flatnonzero(values < 0), values).name(0)
            warnings.warn(f"Left out {(values < 0).sum():,} image(s) with no label, such as {first}.", stacklevel=2)
        spelt = {fold_case(name): name for name in data.names} | {name: name for name in data.names}
        names = [spelt.get(name) or spelt.get(fold_case(name), name) for name in names]
        data.names, data.ordered = list(dict.fromkeys(data.names + names)), data.ordered and ordered
        data.trained = data.trained if "train" in data.parts else data.names
        index = {name: position for position, name in enumerate(data.names)}
        domains = table.domains(reading.domain_column, rows)
        data.parts[role] = Images(table.images, rows, np.array([index[name] for name in names])[values[rows]], domains)
    if not data.parts:
        raise ValueError(f"No images in {source} have a label. Arrange them as <class>/<image>, or add a metadata.csv.")
    data.names = list(dict.fromkeys(data.names + [name for t in tables.values() for name in t.empty_classes or ()]))
    if benchmark is not None and benchmark.correct_hub_splits is not None:
        data.parts = benchmark.correct_hub_splits(data.parts)
    return data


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
    """Whether the images of `source` are files of their own, and no benchmark's."""
    path = Path(source).expanduser()
    return path.is_dir() and not parquet_files(path) and official_reader(path) is None


def parquet_files(folder: Path) -> list[Path]:
    """The tables of images in a folder. One that is named metadata.parquet only describes image files."""
    files = [file for depth in ("", "*/", "*/*/") for file in sorted(folder.glob(f"{depth}*.parquet"))]
    return [file for file in files if file.stem != "metadata" and all(map(visible, file.relative_to(folder).parts))]


def tables_by_role(source: str, reading: Reading) -> dict[str, Table]:
    """The train, validation and test splits that `source` has, in that order."""
    tables, roles = open_tables(source, reading), {}
    for role, usual in SPLIT_NAMES.items():
        found = [name for name in tables if name.lower() in usual] or [n for n in tables if split_role(n) == role]
        if len(found) > 1:
            raise ValueError(f"{source} has several {role} splits: {found}. Keep one, or point --data at one.")
        if found:
            roles[role] = tables.pop(found[0])
    if not roles and len(tables) == 1:
        return {"train": tables.popitem()[1]}
    if not roles:
        raise ValueError(f"{source} has no split named train, validation or test, only {list(tables)}.")
    if tables:
        counts = ", ".join(f"{name} ({len(table.images):,} images)" for name, table in tables.items())
        warnings.warn(f"Only one train, validation and test split of {source} are used, not {counts}.", stacklevel=2)
    return roles


def open_tables(source: str, reading: Reading) -> dict[str, Table]:
    """Every split of `source`, by its own name."""
    if source == DIGITS:
        return _digits()
    path = Path(source).expanduser()
    if path.is_file() and path.suffix.lower() != ".parquet":
        raise ValueError(f"{source} is a file. Give a folder of images or Parquet files, or a Hub id.")
    if path.is_dir() and not parquet_files(path):
        return read_image_folder(path, reading)
    if not path.exists() and not could_be_hub_id(source):
        raise ValueError(f'There is no folder {source}. Give a folder, a Hub id (owner/name) or "{DIGITS}".')
    splits = _read_parquet(path.resolve()) if path.exists() else _read_from_hub(source)
    return {name: _table_of(split, reading, source) for name, split in splits.items()}


def _read_parquet(path: Path) -> Mapping[str, Any]:
    """A file belongs to the split that its folder or its own name stands for. `datasets` takes paths for patterns."""
    import datasets

    if (path / "README.md").is_file() and not glob.has_magic(str(path)):  # a clone from the Hub, whose card lists them
        return datasets.load_dataset(str(path))
    splits = defaultdict(list)
    for file in parquet_files(path):
        parts = [*file.relative_to(path).parent.parts, re.sub(r"[-_. ]*\d+(-of-\d+.*)?$", "", file.stem)]
        depth = next((depth for depth, part in enumerate(parts) if split_role(part)), None)
        splits["others" if depth is None else "/".join(parts[: depth + 1])].append(glob.escape(str(file)))
    if len({name.rpartition("/")[0] for name in splits if name != "others"}) == 1:
        splits = defaultdict(list, {name.rpartition("/")[2]: files for name, files in splits.items()})
    found = splits or {"train": [glob.escape(str(path))]}
    return {name: datasets.load_dataset("parquet", data_files=files, split="train") for name, files in found.items()}


def _read_from_hub(source: str) -> Mapping[str, Any]:
    import datasets

    try:
        return datasets.load_dataset(source)
    except (OSError, RuntimeError) as error:  # the latter for a loading script, which is never run
        benchmark = benchmark_on_hub(source)
        cure = "" if benchmark is None else f" {how_to_get(benchmark)}"
        raise ValueError(f"{source} is not a folder, and could not be loaded from the Hub ({error}).{cure}") from None


def _table_of(split: Any, reading: Reading, source: str) -> Table:
    """A `datasets.Dataset` as a table. The images stay where they are."""
    import datasets

    features = split.features
    pictures = [name for name, feature in features.items() if isinstance(feature, datasets.Image)]
    image = require_column(features, reading.image_column, [*pictures, "image", "img"], "--image-column", source)
    if pictures and image not in pictures:
        raise ValueError(f"Column {image!r} holds no images. Choose one of {pictures} with --image-column.")
    images = split.select_columns(image)
    images = images if image == "image" else images.rename_column(image, "image")
    images = images if images.features["image"] == datasets.Image() else images.cast_column("image", datasets.Image())
    items = {name: getattr(feature, "feature", feature) for name, feature in features.items()}
    numbered = {name: item.names for name, item in items.items() if isinstance(item, datasets.ClassLabel)}
    return Table(source, images, {name: split.data.column(name) for name in features if name != image}, numbered)


def _digits() -> dict[str, Table]:
    """scikit-learn's 1,797 digits, enlarged to 16×16. The set is small, so a large part is held out."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.round(digits.images * 255 / 16).astype(np.uint8)
    images = np.array([Image.fromarray(i).resize((16, 16), Image.Resampling.BICUBIC).convert("RGB") for i in pixels])
    test = draw_share(digits.target, 0.35)
    rest = np.flatnonzero(~test)
    validation = draw_share(digits.target[rest], 0.35)
    splits = {"train": rest[~validation], "validation": rest[validation], "test": np.flatnonzero(test)}
    return {name: Table(DIGITS, images[rows], {"label": digits.target[rows].tolist()}) for name, rows in splits.items()}
