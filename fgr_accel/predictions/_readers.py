"""Opens a file as a list of named columns, according to its suffix."""

import math
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from safetensors import SafetensorError, safe_open

from fgr_accel._core.arrays import Array
from fgr_accel.predictions._cells import Column
from fgr_accel.predictions._names import meaning_of
from fgr_accel.predictions._options import FileOptions, check_values
from fgr_accel.predictions._tables import COMPRESSIONS, read_csv, read_excel, read_json

Reader = Callable[[Path, FileOptions], list[Column]]


def read_columns(path: Path, options: FileOptions) -> list[Column]:
    """The columns or arrays of a file. Nothing is unpickled."""
    suffix = path.suffix.lower()
    if suffix in COMPRESSIONS:
        reader = _TEXT_READERS.get(Path(path.stem).suffix.lower())
    else:
        reader = (_TEXT_READERS | _BINARY_READERS).get(suffix)
    if reader is None:
        formats = ", ".join([*_BINARY_READERS, *_TEXT_READERS])
        raise ValueError(
            f"It is not a predictions file. Save it as one of {formats}; text may be compressed (.csv.gz)."
        )
    return reader(path, options)


def _safetensors(path: Path, _: FileOptions) -> list[Column]:
    def read(name: str) -> Any:
        with safe_open(path, "pt") as file:
            check_values(name, math.prod(file.get_slice(name).get_shape()))
            return file.get_tensor(name)

    try:
        with safe_open(path, "pt") as file:
            return [Column(name, partial(read, name)) for name in file.keys()]  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"It is cut off or not a safetensors file ({error}). Copy or save it again.") from None


def _numpy_array(file: IO[bytes], name: str, size: int) -> Array:
    """The array in an open .npy file of `size` bytes. Its header is checked before any memory is taken."""
    npy = np.lib.format
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    except ValueError as error:
        raise ValueError(f"{name} is cut off or not a NumPy array ({error}). Save it again.") from None
    if dtype.hasobject:
        raise ValueError(
            f"{name} is a pickled array, which is never loaded. Save numbers with .astype(float), and names with "
            ".astype(str)."
        )
    check_values(name, math.prod(shape))
    if math.prod(shape) * dtype.itemsize > size - file.tell():
        raise ValueError(f"{name} is cut off: it is too short for its shape {list(shape)}. Copy or save it again.")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _npy(path: Path, _: FileOptions) -> list[Column]:
    with path.open("rb") as file:
        array = _numpy_array(file, "The array", path.stat().st_size)
    if array.dtype.names:
        return [Column(name, partial(np.copy, array[name])) for name in array.dtype.names]
    meaning = meaning_of(path.stem)  # logits.npy and test_probs.npy say what they hold
    named = meaning.role in ("logits", "probs") and meaning.member is None
    return [Column(path.stem if named else "scores", lambda: array)]


def _npz(path: Path, _: FileOptions) -> list[Column]:
    def in_archive(action: Callable[[zipfile.ZipFile], Any]) -> Any:
        try:
            with zipfile.ZipFile(path) as archive:
                return action(archive)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise ValueError(f"It is cut off or not an .npz archive ({error}). Save it with numpy.savez.") from None

    def read(member: zipfile.ZipInfo, archive: zipfile.ZipFile) -> Array:
        with archive.open(member) as file:
            return _numpy_array(file, member.filename.removesuffix(".npy"), member.file_size)

    members = in_archive(zipfile.ZipFile.infolist)
    return [Column(m.filename.removesuffix(".npy"), partial(in_archive, partial(read, m))) for m in members]


def _parquet(path: Path, options: FileOptions) -> list[Column]:
    import pyarrow as pa
    from pyarrow import compute, parquet

    def damaged(error: Exception) -> ValueError:
        return ValueError(f"It is cut off or not a Parquet file ({error}). Save it again.")

    def read(name: str, field: str | None) -> Array:
        check_values(name, counts[name])
        try:
            with parquet.ParquetFile(path, metadata=metadata) as file:
                column = file.read([name])[name].combine_chunks()
        except pa.ArrowException as error:
            raise damaged(error) from None
        if field is not None:
            column = compute.struct_field(column, [field])
        rows = len(column)
        if not rows or not hasattr(column, "value_lengths") or column.null_count:
            return column.to_numpy(zero_copy_only=False)
        while hasattr(column, "value_lengths"):  # a list, which may hold lists
            if len(compute.list_value_length(column).unique()) > 1:
                if options.task == "multilabel" and len(column) == rows:  # the labels that each row has
                    return column.to_numpy(zero_copy_only=False)
                raise ValueError(f"The rows of {name!r} differ in length. Give one score for each class.")
            column = column.flatten()
        return column.to_numpy(zero_copy_only=False).reshape(rows, -1)

    try:
        metadata = parquet.read_metadata(path)
    except pa.ArrowException as error:
        raise damaged(error) from None
    counts: Counter[str] = Counter()
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            for name in {chunk.path_in_schema, chunk.path_in_schema.split(".")[0]}:
                counts[name] += chunk.num_values
    columns = []
    for field in metadata.schema.to_arrow_schema():
        if pa.types.is_struct(field.type):
            columns += [
                Column(f"{field.name}.{part.name}", partial(read, field.name, part.name)) for part in field.type
            ]
        else:
            columns.append(Column(field.name, partial(read, field.name, None)))
    return columns


_BINARY_READERS: dict[str, Reader] = {
    ".safetensors": _safetensors,
    ".npz": _npz,
    ".npy": _npy,
    ".parquet": _parquet,
    ".xlsx": read_excel,
}
_TEXT_READERS: dict[str, Reader] = {
    ".csv": read_csv,
    ".tsv": read_csv,
    ".txt": read_csv,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
}
