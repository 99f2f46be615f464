"""Image folders: one subfolder for each class, with or without folders for the splits above them."""

import re
import unicodedata
from pathlib import Path

import datasets
import numpy as np
from PIL import Image

from fgr_accel.data._files import image_files, visible
from fgr_accel.data._images import Images

SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing"),
}


def split_role(name: str) -> str | None:
    """The split that a name such as "val", "seg_train" or "Test Set" stands for."""
    words = set(re.findall("[a-z]+", name.lower()))
    roles = [role for role, names in SPLIT_NAMES.items() if words & set(names)]
    return roles[0] if len(roles) == 1 else None


def read_image_folder(root: Path) -> dict[str, datasets.Dataset]:
    """Each split as a table of `image` and `label`, the label being the class's name as the training split has it."""
    subfolders = _subfolders(root)
    roots = {folder.name: folder for folder in subfolders if split_role(folder.name)}
    if not any(split_role(name) == "train" and _subfolders(folder) for name, folder in roots.items()):  # or a vehicle
        if len(roots) == len(subfolders) > 0:
            raise ValueError(f"{root} has no train/<class>/ folders, only {sorted(roots)}.")
        roots = {"train": root}
    train = next(folder for name, folder in roots.items() if split_role(name) == "train")
    spelling: dict[str, str] = {}
    for folder in _subfolders(train):
        if spelling.setdefault(_key(folder.name), folder.name) != folder.name:
            raise ValueError(
                f"{folder} and {spelling[_key(folder.name)]} differ only in spelling. Merge or rename them."
            )

    splits = {}
    for name, folder in roots.items():
        rows = [(file, part.name) for part in _subfolders(folder) for file in image_files(part)]
        if not rows and folder == train:
            raise ValueError(f"No images in the subfolders of {folder}. Arrange them as <class>/<image>.")
        if rows:  # a test folder without classes has no labels to score
            labels = [spelling.get(_key(label), label) for _, label in rows]
            splits[name] = _table([file for file, _ in rows]).add_column("label", labels)
    return splits


def unlabelled_images(files: list[Path]) -> Images:
    return Images(_table(files), np.arange(len(files)), np.zeros(len(files), np.int64))


def _table(files: list[Path]) -> datasets.Dataset:
    for file in files:
        _check_header(file)
    table = datasets.Dataset.from_dict({"image": [str(file.absolute()) for file in files]})
    return table.cast_column("image", datasets.Image())


def _check_header(file: Path) -> None:
    try:
        Image.open(file).close()
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{file} is not a readable image ({error}). Remove or replace it.") from None


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and visible(path.name))
