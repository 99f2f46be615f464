"""Image folders: one subfolder for each class, with or without folders for the splits above them."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import datasets
import numpy as np
from PIL import Image

from fgr_accel._core.classes import fold_case
from fgr_accel.data._image_files import ImageSearch, subfolders
from fgr_accel.data._images import Images

SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing"),
}


def split_role(name: str) -> str | None:
    """The split that a name such as "val", "seg_train" or "Test Set" stands for."""
    if name.lower() in ("eval", "evaluation"):
        return "validation"
    words = set(re.findall("[a-z]+", name.lower()))
    roles = [role for role, names in SPLIT_NAMES.items() if words & set(names)]
    return roles[0] if len(roles) == 1 else None


def read_image_folder(root: Path) -> dict[str, datasets.Dataset]:
    """Each split as a table of `image` and `label`, the label being the class's name as the training split has it."""
    search = ImageSearch()
    roots = _split_folders(root, search.subfolders(root))
    first = next((folder for name, folder in roots.items() if split_role(name) == "train"), next(iter(roots.values())))
    spelling: dict[str, str] = {}
    for folder in subfolders(first):
        if spelling.setdefault(fold_case(folder.name), folder.name) != folder.name:
            raise ValueError(
                f"{folder} and {spelling[fold_case(folder.name)]} differ only in spelling. Merge or rename them."
            )

    inside = [{fold_case(part.name) for part in subfolders(folder)} for folder in subfolders(first)]
    if len(inside) > 1 and len(set.intersection(*inside)) > 1:
        warnings.warn(
            f"The folders in {first} are taken as the classes, though they hold the same subfolders. If they are "
            "domains, give --test-domain or --domain-column domain.",
            stacklevel=2,
        )

    rows = {name: _class_images(folder, search) for name, folder in roots.items()}
    if not any(rows[name] for name, folder in roots.items() if folder == first):
        raise ValueError(f"No images in the subfolders of {first}. Arrange them as <class>/<image>.")
    _warn_of_skipped(search, {root, *roots.values()}, rows.values())
    splits = {}
    for name, found in rows.items():
        if found:  # a test folder without classes has no labels to score
            labels = [spelling.get(fold_case(label), label) for _, label in found]
            splits[name] = _table([file for file, _ in found]).add_column("label", labels)
    return splits


def _split_folders(root: Path, folders: list[Path]) -> dict[str, Path]:
    """The folder of each split by its name, or `root` alone if its `folders` are classes. A train is also a vehicle."""
    named = [folder for folder in folders if split_role(folder.name)]
    nested = [folder for folder in named if subfolders(folder)]
    if not nested:
        if named and named == folders:
            raise ValueError(f"{root} has no <split>/<class>/ folders, only {[folder.name for folder in named]}.")
        return {"train": root}
    counts = {folder.name: len(ImageSearch().below(folder)) for folder in folders if folder not in named}
    others = {name: count for name, count in counts.items() if count}
    if others and len({split_role(folder.name) for folder in nested}) == 1:
        only = nested[0].name
        is_bare = any(only.lower() in names for names in SPLIT_NAMES.values())
        if not is_bare and (len(others) > 1 or split_role(only) != "train"):
            return {"train": root}
        if not is_bare or len(others) > 1:
            raise ValueError(
                f"{nested[0]} may be a split, or a class beside {list(others)[:5]}. If it is a split, move those "
                "away or point --data at it. If it is a class, move its images out of its subfolders."
            )
    if others:
        warnings.warn(
            f"Left out {sum(others.values()):,} image(s) in {list(others)[:5]} of {root}, as those folders are not "
            "named train, val or test.",
            stacklevel=3,
        )
    return {folder.name: folder for folder in named}


def _class_images(folder: Path, search: ImageSearch) -> list[tuple[Path, str]]:
    """Each image of <class>/<image> with its class. A file that links bring into one class twice is taken once."""
    rows, empty, repeats = [], [], 0
    for part in search.subfolders(folder):
        unreadable = len(search.unreadable)
        files = search.below(part)
        if not files and len(search.unreadable) > unreadable:
            raise ValueError(
                f"The class folder {part} has no readable image, only {len(search.unreadable) - unreadable:,} file(s) "
                f"such as {search.unreadable[-1].name}. Convert them to PNG or JPEG, or remove the folder."
            )
        if not files:
            empty.append(part.name)
        distinct: dict[str, Path] = {}
        for file in files:
            distinct.setdefault(os.path.realpath(file), file)
        repeats += len(files) - len(distinct)
        rows += [(file, part.name) for file in distinct.values()]
    if empty and rows:
        warnings.warn(f"{len(empty):,} class folder(s) in {folder} hold no images: {empty[:5]}.", stacklevel=3)
    if repeats:
        warnings.warn(f"Left out {repeats:,} image(s) in {folder} that links repeat within a class.", stacklevel=3)
    return rows


def _warn_of_skipped(search: ImageSearch, above: set[Path], parts: Iterable[list[tuple[Path, str]]]) -> None:
    """`above` are the folders above the class folders, and `parts` the images of each split or domain."""
    search.warn()
    if loose := sorted(file for folder in above for file in ImageSearch().directly_in(folder)):
        warnings.warn(f"Left out {len(loose):,} image(s) outside any class folder, such as {loose[0]}.", stacklevel=3)
    counts = Counter(os.path.realpath(file) for rows in parts for file, _ in rows)
    if shared := [file for file, count in counts.items() if count > 1]:
        warnings.warn(
            f"Links put {len(shared):,} image(s) in more than one class, split or domain, such as {shared[0]}.",
            stacklevel=3,
        )


def unlabelled_images(files: list[Path]) -> Images:
    return Images(_table(files), np.arange(len(files)), np.zeros(len(files), np.int64))


def read_domain_folders(root: Path) -> dict[str, datasets.Dataset]:
    """One table of `image`, `label` and `domain`, from <domain>/<class>/<image>."""
    wrappers = [folder for folder in subfolders(root) if fold_case(folder.name) in ("kfold", "images")]  # as in PACS
    if wrappers:
        return read_domain_folders(wrappers[0])
    search = ImageSearch()
    found = {domain: _class_images(domain, search) for domain in search.subfolders(root)}
    spelling: dict[str, str] = {}
    rows = [
        (file, spelling.setdefault(fold_case(label), label), domain.name)
        for domain, images in found.items()
        for file, label in images
    ]
    if not rows:
        raise ValueError(f"{root} has no domains. Arrange its images as <domain>/<class>/<image>.")
    _warn_of_skipped(search, {root, *found}, found.values())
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
        str(file).encode()
        Image.open(file).close()
    except UnicodeEncodeError:
        raise ValueError(f"The name of {str(file)!a} is not UTF-8. Rename the file.") from None
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{file} is not a readable image ({error}). Remove or replace it.") from None


def plain(name: str) -> str:
    """The same for "Real World", "real_world" and "RealWorld"."""
    return re.sub(r"[\W_]", "", fold_case(name))
