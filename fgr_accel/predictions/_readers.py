"""Reads the fields of a predictions file, by its suffix."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from fgr_accel._core.files import StrPath, check_stamp, read_tensors
from fgr_accel.predictions._columns import choose_columns
from fgr_accel.predictions._csv import read_csv


def read_fields(file: StrPath) -> dict[str, Any]:
    """The keyword arguments of `Predictions`. Errors name the file."""
    path = Path(file)
    readers = {".safetensors": _safetensors, ".npz": _npz, ".parquet": _parquet, ".csv": read_csv, ".tsv": read_csv}
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if path.suffix.lower() not in readers:
        raise ValueError(f"{path} is not a predictions file. Save it as one of {', '.join(readers)}.")
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty. Save it again.")
    return readers[path.suffix.lower()](path)


def _assemble(path: Path, names: list[str], read: Any) -> dict[str, Any]:
    """Read only the arrays that are needed; `read` gives one by its name."""
    fields = {}
    for field, positions in choose_columns(names, path).items():
        columns = [read(names[position]) for position in positions]
        if len({np.shape(column) for column in columns}) > 1:
            raise ValueError(f"{path}: the columns of {field} have unequal lengths.")
        fields[field] = columns[0] if len(columns) == 1 else np.stack(columns, axis=1)
    return fields


def _safetensors(path: Path) -> dict[str, Any]:
    tensors, metadata = read_tensors(path)
    if not metadata.get("format", "").startswith("fgr-accel/"):
        return _assemble(path, list(tensors), tensors.get)
    check_stamp(metadata, "predictions", path)
    fields = _assemble(path, list(tensors), tensors.get)
    try:
        if "domains" in metadata:
            fields["domains"] = np.array(json.loads(metadata["domains"]))[fields["domains"].numpy()]
        return fields | {"classes": json.loads(metadata.get("classes", "null"))}
    except (ValueError, LookupError) as error:
        raise ValueError(f"{path} has a damaged list of domains or classes ({error}). Save it again.") from None


def _npz(path: Path) -> dict[str, Any]:
    def read(name: str) -> Any:
        try:
            return archive[name]
        except ValueError as error:
            raise ValueError(
                f"{path}: {name} is a pickled or damaged array, which is never loaded ({error}). "
                "Save numbers with .astype(float), and names with .astype(str)."
            ) from None

    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return _assemble(path, archive.files, read)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is cut off or not an .npz archive ({error}). Save it with numpy.savez.") from None


def _parquet(path: Path) -> dict[str, Any]:
    import pyarrow as pa
    from pyarrow import compute, parquet

    def read(name: str) -> Any:
        column = file.read([name])[name].combine_chunks()
        if column.null_count:
            row = compute.index(column.is_null(), True).as_py()
            raise ValueError(f"{path}: column {name!r} is empty or NaN in row {row}. Fill it in, or drop the row.")
        if not pa.types.is_nested(column.type) or not len(column):
            return column.to_numpy(zero_copy_only=False)
        if len(compute.list_value_length(column).unique()) > 1:
            raise ValueError(f"{path}: the rows of {name!r} differ in length. Give one score for each class.")
        return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), -1)

    try:
        with parquet.ParquetFile(path) as file:
            return _assemble(path, file.schema_arrow.names, read)
    except pa.ArrowException as error:
        raise ValueError(f"{path} is cut off or not a Parquet file ({error}). Save it again.") from None
