"""The official corrupted test sets, one corruption and severity at a time: arrays, image folders, or a table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fgr_accel.data._catalogue import respelled
from fgr_accel.data._columns import Reading
from fgr_accel.data._image_files import image_files, subfolders
from fgr_accel.data._images import Images
from fgr_accel.data._tables import open_tables, parquet_files

CORRUPTED_SOURCES = "Zenodo records 2535967 (CIFAR-10-C), 3555552 (CIFAR-100-C) and 2536630 (Tiny-ImageNet-C)"


class Corrupted:
    """`classes` are the clean data's. Nothing is decoded until a test set's images are opened."""

    def __init__(self, source: str, classes: Sequence[str]) -> None:
        self.folder, self.classes = Path(source).expanduser(), list(classes)
        self.table: Any = None
        if self.folder.is_dir() and not parquet_files(self.folder):
            return
        try:
            self.table = next(iter(open_tables(source, Reading()).values()))
            columns = ["corruption_name", "corruption_level", "label"]
            if not set(columns) <= self.table.columns.keys():
                raise ValueError(f"{source} lacks one of the columns {columns}.")
        except ValueError as error:
            raise ValueError(f"Cannot open the corrupted set: {error} It is at {CORRUPTED_SOURCES}.") from None
        self.names, self.levels, self.labels = (np.asarray(self.table.columns[name]) for name in columns)
        named = self.table.numbered.get(columns[2], [])
        if set(named) & set(self.classes):  # otherwise the table's numbers are all that there is to go by
            self.labels = np.array(self._indices_of(named, self.folder))[self.labels]

    def _indices_of(self, names: Sequence[str], where: Path) -> list[int]:
        """The clean data's index of each class name."""
        names = respelled(names, self.classes)
        if stranger := next((name for name in names if name not in self.classes), None):
            raise ValueError(
                f"{stranger!r} of {where} is no class of the clean data, whose first are {self.classes[:3]}."
            )
        return [self.classes.index(name) for name in names]

    def cell(self, name: str, severity: int) -> Images:
        if self.table is not None:
            rows = np.flatnonzero((self.names == name) & (self.levels == severity))
            images = Images(self.table.images, rows, self.labels[rows].astype(np.int64))
        elif (self.folder / f"{name}.npy").is_file():
            images = self._from_array(name, severity)
        else:
            images = self._from_folders(self.folder / name / str(severity))
        if not len(images):
            raise ValueError(
                f"{self.folder} has no {name} at severity {severity}. Get the whole set ({CORRUPTED_SOURCES}), or "
                "leave that out of --shifts."
            )
        if images.labels.max() >= len(self.classes):
            raise ValueError(
                f"{self.folder} has more than the data's {len(self.classes)} classes. Is it another set's?"
            )
        return images

    def _from_array(self, name: str, severity: int) -> Images:
        pixels, labels = (_mapped(self.folder / f"{stem}.npy") for stem in (name, "labels"))
        rows = len(pixels) // 5
        if pixels.dtype != np.uint8 or pixels.shape[3:] != (3,) or labels.shape != (5 * rows,):
            raise ValueError(
                f"{self.folder / name}.npy must be uint8 [N, H, W, 3], five severities in turn, and labels.npy [N]; "
                f"got {pixels.dtype} {list(pixels.shape)} and {list(labels.shape)}."
            )
        index = np.arange(rows * (severity - 1), rows * severity)
        return Images(pixels, index, labels[index].astype(np.int64))

    def _from_folders(self, folder: Path) -> Images:
        parts = subfolders(folder) if folder.is_dir() else []
        indices = self._indices_of([part.name for part in parts], folder)
        rows = [(file, index) for part, index in zip(parts, indices, strict=True) for file in image_files(part)]
        return Images.of_files([file.absolute() for file, _ in rows], [label for _, label in rows])


def _mapped(path: Path) -> Any:
    try:
        return np.load(path, mmap_mode="r")
    except (EOFError, OSError, ValueError) as error:
        raise ValueError(f"{path} is missing, cut off or no plain array ({error}). Unpack it again.") from None
