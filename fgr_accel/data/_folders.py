"""Image folders: one for each class, with or without folders for splits or domains above them, or a metadata file."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from fgr_accel._core.classes import find_classes, fold_case
from fgr_accel.data._columns import LABEL_COLUMNS, PLAIN_LABEL_COLUMNS, Reading, Table, class_columns, find_column
from fgr_accel.data._image_files import files_below, images_among, subfolders
from fgr_accel.data._metadata import METADATA, Row, read_metadata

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


def read_image_folder(root: Path, reading: Reading) -> dict[str, Table]:
    """Each split by its name. A metadata file's columns win over the `label` and `domain` that the folders give."""
    found = files_below(root)
    files, unreadable = images_among(found)
    rows = read_metadata([file for file in found if file.name.lower() in METADATA], files, reading)
    tables: dict[str, Table] = {}
    for name, folder in _split_folders(root, files, described=any(rows.values())).items():
        inside = {file: row for file, row in rows.items() if file.parts[: len(folder.parts)] == folder.parts}
        column = find_column(next(iter(inside.values()), {}), ["split"]) or ""
        if folder != root or not any(split_role(str(value)) for value in {row.get(column) for row in inside.values()}):
            column = ""
        splits: dict[str, dict[Path, Row]] = defaultdict(dict)
        for file, row in inside.items():
            splits[fold_case(str(row.get(column) or "unnamed")) if column else name][file] = row
        tables |= {split: _table(folder, own, reading, unreadable) for split, own in splits.items()}
    if not tables:
        raise ValueError(f"No images in the subfolders of {root}. Arrange them as <class>/<image>.")
    return tables


def _split_folders(root: Path, files: Sequence[Path], described: bool) -> dict[str, Path]:
    """The folder of each split by its name, or `root` alone if its folders are classes. A train is also a vehicle."""
    folders = subfolders(root)
    named = [folder for folder in folders if split_role(folder.name)]
    outside = [file for file in files if not any(file.parts[: len(f.parts)] == f.parts for f in named)]
    others = sorted({file.parts[len(root.parts)] for file in outside if file.parent != root})
    nested = named if described and (len(named) > 1 or not outside) else [f for f in named if subfolders(f)]
    if not nested and (not named or outside):
        return {"train": root}
    if others and len({split_role(folder.name) for folder in nested}) == 1:
        only = nested[0].name
        is_bare = any(only.lower() in names for names in SPLIT_NAMES.values())
        if not is_bare and (len(others) > 1 or split_role(only) != "train"):
            return {"train": root}
        if not is_bare or len(others) > 1:
            raise ValueError(
                f"{nested[0]} may be a split, or a class beside {others[:5]}. If it is a split, move those "
                "away or point --data at it. If it is a class, move its images out of its subfolders."
            )
    if outside:
        warnings.warn(
            f"Left out {len(outside):,} image(s) of {root} outside its train, val and test folders, such as "
            f"{outside[0]}.",
            stacklevel=3,
        )
    return {folder.name: folder for folder in named}


def _table(folder: Path, rows: dict[Path, Row], reading: Reading, unreadable: list[Path]) -> Table:
    """The images of one split, which lie below `folder`. A file that links repeat with the same labels counts once."""
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    column = find_column(names, LABEL_COLUMNS if reading.label_column is None else [reading.label_column])
    empty = None
    if column and reading.label_column is None and not find_column(names, PLAIN_LABEL_COLUMNS):
        _refuse_two_labellings(folder, column, {str(row.get(column)) for row in rows.values()}, reading)
    elif column is None and not class_columns(names, reading):
        by_domain = not find_column(names, [reading.domain_column or ""]) and _holds_domains(folder, reading)
        wrappers = [part for part in subfolders(folder) if fold_case(part.name) in ("kfold", "images")]  # as in PACS
        folder, levels = (next(iter(wrappers), folder), ["domain", "label"]) if by_domain else (folder, ["label"])
        for file, row in rows.items():
            above = file.parent.relative_to(folder).parts if file.is_relative_to(folder) else ()
            row |= dict(zip(levels, above, strict=False)) if len(above) >= len(levels) else dict.fromkeys(levels)
        names, empty = names + levels, [] if by_domain else _empty_classes(folder, rows, unreadable)
    distinct = {(os.path.realpath(file), str(row)): file for file, row in reversed(rows.items())}
    files = sorted(distinct.values())
    columns = {name: [rows[file].get(name) for file in files] for name in names}
    return Table(str(folder), [str(file.absolute()) for file in files], columns, empty_classes=empty)


def _refuse_two_labellings(folder: Path, column: str, values: set[str], reading: Reading) -> None:
    """A column such as `category` may hold the labels, or say something else about images in class folders."""
    folders = [part.name for part in subfolders(folder)]
    may_be_classes = len(folders) > 1 and (not reading.known or None not in find_classes(folders, reading.known))
    if may_be_classes and set(find_classes(folders, sorted(values))) == {None}:
        raise ValueError(
            f"The labels in {folder} may be its folders or its metadata's column {column!r}. Give --label-column label "
            f"for the folders, or --label-column {column}."
        )


def _holds_domains(folder: Path, reading: Reading) -> bool:
    """Whether the folders in `folder` are domains, with the classes one level down."""
    upper = {part.name: {fold_case(inner.name) for inner in subfolders(part)} for part in subfolders(folder)}
    if reading.domain_column is not None:
        if not any(upper.values()):
            raise ValueError(f"{folder} has no domains. Arrange its images as <domain>/<class>/<image>.")
        return True
    shared = sorted(set.intersection(*upper.values())) if len(upper) > 1 else []
    if len(shared) < 2 or reading.label_column is not None:
        return False
    if all(map(split_role, shared)):
        raise ValueError(f"Each folder in {folder} holds the splits {shared}. Arrange them as <split>/<class>/<image>.")
    outer, inner = (None not in find_classes(names, reading.known or []) for names in (list(upper), shared))
    if outer == inner:
        raise ValueError(
            f"The folders in {folder} all hold {shared[:5]}, so they may be classes or domains. Give --label-column "
            "label if they are the classes, and --domain-column domain or --test-domain if they are domains."
        )
    return inner


def _empty_classes(folder: Path, rows: dict[Path, Row], unreadable: list[Path]) -> list[str]:
    filled = {row["label"] for row in rows.values()}
    empty = [part for part in subfolders(folder) if part.name not in filled]
    for part in empty:
        if own := [file for file in unreadable if file.is_relative_to(part)]:
            raise ValueError(
                f"The class folder {part} has no readable image, only {len(own):,} file(s) such as "
                f"{own[-1].name}. Convert them to PNG or JPEG, or remove the folder."
            )
    return [part.name for part in empty]
