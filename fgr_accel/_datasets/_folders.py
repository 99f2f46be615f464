"""Image folders: one subfolder for each class, with or without folders for the splits above them."""

import os
import re
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

import datasets
import numpy as np
from PIL import Image

from fgr_accel._core.image_files import image_files, visible
from fgr_accel._datasets._images import Images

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
    folders = subfolders(root)
    roots = {folder.name: folder for folder in folders if split_role(folder.name)}
    if not any(split_role(name) == "train" and subfolders(folder) for name, folder in roots.items()):  # or a vehicle
        if len(roots) == len(folders) > 0:
            raise ValueError(f"{root} has no train/<class>/ folders, only {sorted(roots)}.")
        roots = {"train": root}
    train = next(folder for name, folder in roots.items() if split_role(name) == "train")
    spelling: dict[str, str] = {}
    for folder in subfolders(train):
        if spelling.setdefault(_key(folder.name), folder.name) != folder.name:
            raise ValueError(
                f"{folder} and {spelling[_key(folder.name)]} differ only in spelling. Merge or rename them."
            )

    inside = [{_key(part.name) for part in subfolders(folder)} for folder in subfolders(train)]
    if len(inside) > 1 and len(set.intersection(*inside)) > 1:
        warnings.warn(
            f"The folders in {train} are taken as the classes, though they hold the same subfolders. If they are "
            "domains, give --test-domain or --domain-column domain.",
            stacklevel=2,
        )

    splits = {}
    for name, folder in roots.items():
        rows = [(file, part.name) for part in subfolders(folder) for file in image_files(part)]
        if not rows and folder == train:
            raise ValueError(f"No images in the subfolders of {folder}. Arrange them as <class>/<image>.")
        if rows:  # a test folder without classes has no labels to score
            labels = [spelling.get(_key(label), label) for _, label in rows]
            splits[name] = _table([file for file, _ in rows]).add_column("label", labels)
    return splits


def unlabelled_images(files: list[Path]) -> Images:
    return Images(_table(files), np.arange(len(files)), np.zeros(len(files), np.int64))


def read_domain_folders(root: Path) -> dict[str, datasets.Dataset]:
    """One table of `image`, `label` and `domain`, from <domain>/<class>/<image>."""
    wrappers = [folder for folder in subfolders(root) if _key(folder.name) in ("kfold", "images")]  # as PACS unpacks
    if wrappers:
        return read_domain_folders(wrappers[0])
    spelling: dict[str, str] = {}
    rows = [
        (file, spelling.setdefault(_key(part.name), part.name), domain.name)
        for domain in subfolders(root)
        for part in subfolders(domain)
        for file in image_files(part)
    ]
    if not rows:
        raise ValueError(f"{root} has no domains. Arrange its images as <domain>/<class>/<image>.")
    files, labels, domains = map(list, zip(*rows, strict=True))
    return {"train": _table(files).add_column("label", labels).add_column("domain", domains)}


def file_table(files: Sequence[Path | str], folder: Path = Path()) -> datasets.Dataset:
    """The images stay on disk, and are not touched until they are opened."""
    base = str(folder.absolute())
    table = datasets.Dataset.from_dict({"image": [os.path.join(base, file) for file in files]})
    return table.cast_column("image", datasets.Image())


def _table(files: list[Path]) -> datasets.Dataset:
    for file in files:
        _check_header(file)
    return file_table(files)


def _check_header(file: Path) -> None:
    try:
        Image.open(file).close()
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{file} is not a readable image ({error}). Remove or replace it.") from None


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def plain(name: str) -> str:
    """The same for "Real World", "real_world" and "RealWorld"."""
    return re.sub(r"[\W_]", "", _key(name))


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and visible(path.name))
