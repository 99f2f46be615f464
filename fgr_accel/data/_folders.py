"""Image folders: one for each class, with or without folders for splits or domains above them, or a metadata file."""

import os
import posixpath
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fgr_accel._core.classes import find_classes, fold_case
from fgr_accel.data._columns import (
    LABEL_COLUMNS,
    PLAIN_LABEL_COLUMNS,
    Reading,
    Table,
    class_columns,
    find_column,
    require_column,
)
from fgr_accel.data._image_files import files_below, images_among, subfolders
from fgr_accel.predictions._formats import read_table

SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing"),
}
_METADATA = {f"metadata.{suffix}" for suffix in ("csv", "tsv", "jsonl", "parquet", "xlsx")}
_FILE_COLUMNS = ["file_name", "image_file_name", "file", "file_path", "path"]
_FILE_COLUMNS += ["image", "image_path", "image_name", "image_id", "id"]
Row = dict[str, Any]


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
    rows = _read_metadata([file for file in found if file.name.lower() in _METADATA], files, reading)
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
            if by_domain and len(above) > 2 and fold_case(above[1]) == "images":  # as in Office-31
                above = (above[0], *above[2:])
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
    upper = {part.name: {fold_case(inner.name) for inner in _inner_folders(part)} for part in subfolders(folder)}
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


def _inner_folders(folder: Path) -> list[Path]:
    """The subfolders, or those of the only one if it is called "images", as in Office-31."""
    inner = subfolders(folder)
    return subfolders(inner[0]) if [fold_case(part.name) for part in inner] == ["images"] else inner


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


def _read_metadata(tables: Sequence[Path], files: Sequence[Path], reading: Reading) -> dict[Path, Row]:
    """The row of each of the image `files` that is kept: those that the `tables` list, and those that none covers.

    A table covers the images below its folder. One without labels, such as a list of captions, leaves none out.
    """
    rows: dict[Path, Row] = {}
    unlisted: set[Path] = set()
    for path in tables:
        named = [name for name in (reading.image_column, reading.label_column, reading.domain_column) if name]
        frame = read_table(path, (*named, *_FILE_COLUMNS, *LABEL_COLUMNS), encoding=reading.encoding)
        if frame.columns.has_duplicates:
            raise ValueError(f"{path} has two columns {frame.columns[frame.columns.duplicated()][0]!r}. Keep one.")
        has_labels = find_column(frame, [*named, *LABEL_COLUMNS]) or class_columns(list(frame), reading)
        if not has_labels and not find_column(frame, _FILE_COLUMNS):
            continue  # it is about something else
        column = require_column(frame, reading.image_column, _FILE_COLUMNS, "--image-column", str(path))
        below = [file for file in files if file.is_relative_to(path.parent)]
        find, names = _finder(path.parent, below), frame.pop(column).fillna("")
        columns, cells = list(frame), frame.where(frame.notna(), None).to_numpy()
        for place, name, values in zip(frame.index, names, cells, strict=True):
            row = dict(zip(columns, map(_tidy, values), strict=True))
            if len(found := find(str(name))) != 1:
                trouble = f"may be {found[0]} or {found[1]}" if found else f"is no image below {path.parent}"
                raise ValueError(f"{path}, {place}: {str(name)!r} {trouble}. Correct or remove the row.")
            earlier = rows.setdefault(found[0], row)
            differing = [key for key in row if earlier.setdefault(key, row[key]) != row[key]]
            if differing and (key := find_column(differing, [*named, *LABEL_COLUMNS, "split", *(reading.known or ())])):
                raise ValueError(f"{path}, {place}: {name} is listed again with another {key!r}. Keep one row for it.")
        unlisted.update(below if has_labels else ())
    if unlisted := unlisted - rows.keys():
        warnings.warn(
            f"Left out {len(unlisted):,} image(s) that {tables[0].name} does not list, such as {min(unlisted)}.",
            stacklevel=2,
        )
    return {file: rows.get(file, {}) for file in files if file not in unlisted}


def _tidy(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip() or None
    return value.tolist() if hasattr(value, "tolist") else value


def _loose(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _finder(folder: Path, files: Sequence[Path]) -> Callable[[str], list[Path]]:
    """Looks up a file as people name it: with either slash, in any letter case, or without its folder or suffix."""
    exact = {file.relative_to(folder).as_posix(): file for file in files}
    loose = defaultdict(list)
    for name, file in exact.items():
        whole, stem = _loose(name), _loose(os.path.splitext(name)[0])
        for key in {whole, stem, posixpath.basename(whole), posixpath.basename(stem)}:
            loose[key].append(file)

    own_name = _loose(folder.resolve().name) + "/"

    def find(name: str) -> list[Path]:
        name = posixpath.normpath(name.strip().replace("\\", "/"))
        if name in exact:
            return [exact[name]]
        within = _loose(name).rpartition(own_name)[2]  # a path from above the folder
        return loose[_loose(name)] or loose[within]

    return find
