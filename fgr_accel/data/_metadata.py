"""The metadata.csv or metadata.jsonl in a folder of images, joined to the files that its rows name."""

import os
import posixpath
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fgr_accel.data._columns import LABEL_COLUMNS, Reading, class_columns, find_column, require_column
from fgr_accel.predictions._formats import read_table

METADATA = {f"metadata.{suffix}" for suffix in ("csv", "tsv", "jsonl", "parquet", "xlsx")}
_FILE_COLUMNS = ["file_name", "image_file_name", "file", "file_path", "path"]
_FILE_COLUMNS += ["image", "image_path", "image_name", "image_id", "id"]
Row = dict[str, Any]


def read_metadata(tables: Sequence[Path], files: Sequence[Path], reading: Reading) -> dict[Path, Row]:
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
