"""Opens a file as named columns, according to its suffix. NumPy, pyarrow and pandas parse; this finds the header."""

import csv
import io
import itertools
import json
import lzma
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import fsspec
import numpy as np
import pandas as pd

from fgr_accel._core.arrays import Array
from fgr_accel._core.files import StrPath, read_tensors
from fgr_accel.predictions._cells import Column
from fgr_accel.predictions._names import UNNAMED, meaning_of, names_samples

MOST_BYTES_OF_TEXT = 2 << 30
MOST_VALUES = 2_000_000_000  # in a compressed file; ImageNet's training set has 1.3 billion scores
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zip")
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50


class Layout(NamedTuple):
    """What the caller knows about a table.

    Attributes:
        headings: names that help to find the header.
        as_text: says by its name whether a column of a text file stays text, so that "007" is not 7.
        header: if False, the first row holds data, and the columns are numbered.
    """

    encoding: str = "utf-8"
    sheet: str | None = None
    headings: Sequence[str] = ()
    as_text: Callable[[str], bool] = names_samples
    header: bool = True


def read_table(
    path: StrPath, headings: Sequence[str] = (), *, encoding: str = "utf-8", header: bool = True
) -> pd.DataFrame:
    """A table as scripts and spreadsheets save it, in any of the formats of a predictions file.

    The cells of a CSV file stay text, and empty ones are NaN. The index says where each row is, such as "line 5".
    The arguments are those of `Layout`.
    """
    with reading_file(Path(path)):
        columns = read_columns(Path(path), Layout(encoding, None, headings, as_text=lambda _: True, header=header))
        table = pd.concat(
            [pd.Series(list(column.stored), dtype=object, name=column.name) for column in columns], axis=1
        )
    return table.set_axis([columns[0].place(row) for row in range(len(table))])


@contextmanager
def reading_file(path: Path) -> Iterator[None]:
    """Check that the file exists, and put its name before any complaint about its content."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give a file.")
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty. Save it again.")
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {str(error).removeprefix(f'{path} ')}") from None
    except MemoryError:
        raise ValueError(f"{path} does not fit in this computer's memory. Use a part of it.") from None


def read_columns(path: Path, layout: Layout) -> list[Column]:
    """The columns or arrays of a file. Nothing is unpickled."""
    suffix = path.suffix.lower()
    if suffix in _COMPRESSIONS:
        reader = _TEXT_READERS.get(Path(path.stem).suffix.lower())
    else:
        reader = (_TEXT_READERS | _BINARY_READERS).get(suffix)
    if reader is None:
        formats = ", ".join([*_BINARY_READERS, *_TEXT_READERS])
        raise ValueError(f"Its format is unknown. Save it as one of {formats}; text may be compressed (.csv.gz).")
    with _complaints(f"It is cut off or not a {suffix} file"):
        return reader(path, layout)


@contextmanager
def _complaints(cause: str, *others: type[Exception]) -> Iterator[None]:
    """Turn what the decompressors and parsers raise for a damaged file into a ValueError."""
    errors: tuple[type[Exception], ...] = (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, *others)
    try:
        yield
    except errors as error:
        if isinstance(error, OSError) and error.errno is not None:  # from the system, and not about the content
            raise
        raise ValueError(f"{cause} ({error}). Copy or save it again.") from None


def _check_size(size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise ValueError(f"It holds more than {limit:,} {unit}, the limit for its format. Use a part of it.")


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """A file's text, decompressed according to its suffix."""
    if path.suffix.lower() == ".zip" and sum(entry.is_file() for entry in zipfile.Path(path).iterdir()) > 1:
        raise ValueError("The archive holds several files. Unpack the one to read.")
    with fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), compression="infer") as file:
        file.seek(MOST_BYTES_OF_TEXT)  # keeps nothing in memory
        _check_size(MOST_BYTES_OF_TEXT + len(file.read(1)), MOST_BYTES_OF_TEXT, "bytes")
        file.seek(0)
        try:
            text = io.TextIOWrapper(file, "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding)
        except LookupError:
            raise ValueError(f"There is no encoding {encoding!r}. Try utf-8, cp1252 or utf-16.") from None
        try:
            yield text
        except UnicodeError:
            raise ValueError(
                f"It is not {encoding.upper()} text. Save it as UTF-8, or give its --encoding, such "
                "as cp1252 or utf-16."
            ) from None


def _safetensors(path: Path, _: Layout) -> list[Column]:
    return [Column(name, tensor.detach) for name, tensor in read_tensors(path)[0].items()]


def _numpy(path: Path, _: Layout) -> list[Column]:
    def load(name: str | None = None) -> Any:
        with (
            _complaints(f"{name or 'It'} is cut off, pickled or not a NumPy array", ValueError),
            path.open("rb") as file,
        ):
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return content
            _check_size(sum(member.file_size for member in content.zip.infolist()), 8 * MOST_VALUES, "bytes")
            return content.files if name is None else content[name]

    if isinstance(array := load(), list):
        return [Column(name, partial(load, name)) for name in array]
    if array.dtype.names:
        return [Column(name, partial(np.copy, array[name])) for name in array.dtype.names]
    meaning = meaning_of(path.stem)  # logits.npy and test_probs.npy say what they hold
    named = meaning.role in ("logits", "probs") and meaning.member is None
    return [Column(path.stem if named else "scores", lambda: array)]


def _parquet(path: Path, _: Layout) -> list[Column]:
    import pyarrow as pa
    from pyarrow import compute, parquet

    damaged = partial(_complaints, "It is cut off or not a Parquet file", pa.ArrowException)

    def read(name: str, field: str | None = None) -> Array:
        with damaged():
            column = file.read([name])[name].combine_chunks()
        column = flat = column if field is None else compute.struct_field(column, [field])
        # Lists of one length, which may hold lists, become a matrix.
        while hasattr(flat, "value_lengths") and not flat.null_count and len(flat.value_lengths().unique()) == 1:
            flat = flat.flatten()
        values = flat.to_numpy(zero_copy_only=False)
        return values if flat is column else values.reshape(len(column), -1)

    with damaged():
        file = parquet.ParquetFile(path)  # once for all columns, since opening reads the schema of each
    metadata = file.metadata
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    _check_size(sum(g.column(at).num_values for g in groups for at in range(g.num_columns)), MOST_VALUES, "values")
    columns = []
    for field in metadata.schema.to_arrow_schema():
        if pa.types.is_struct(field.type):
            columns += [Column(f"{field.name}.{p.name}", partial(read, field.name, p.name)) for p in field.type]
        else:
            name = UNNAMED if field.name == "__index_level_0__" else field.name
            columns.append(Column(name, partial(read, field.name)))
    return columns


def _csv(path: Path, layout: Layout) -> list[Column]:
    """The columns of a text file whose cells are separated by commas, semicolons, tabs, bars or spaces."""
    with open_text(path, layout.encoding) as file:
        start = list(itertools.islice(file, _MOST_TITLE_LINES + 1))
        header_index, separator = _find_header(start, layout)
        header = _split(start[header_index], separator)
        if not layout.header:
            header_index, header = -1, list(map(str, range(len(header))))
        first_row = start[header_index + 1] if header_index + 1 < len(start) else ""
        quoted = first_row.startswith('"') and start[header_index].startswith('"')
        if quoted and len(_split(first_row, separator)) == len(header) + 1:
            header.insert(0, "")  # R's write.table gives its row names no heading
        # The spare column takes a trailing separator, or shows that a row has too many cells.
        width = max(len(header), len(_split(first_row, separator))) + 1
        as_text = [at for at, name in enumerate(header) if layout.as_text(name)]
        file.seek(0)
        for _ in range(header_index + 1):
            file.readline()
        try:
            frame = pd.read_csv(
                file,
                sep=separator,
                header=None,
                names=range(width),
                dtype=dict.fromkeys(as_text, object),
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
            )
        except pd.errors.ParserError as error:
            raise ValueError(
                f"Its rows are misaligned or a quote is never closed. Counting from the line below the header, pandas "
                f"says: {str(error).strip()}"
            ) from None
    lines = _line_numbers(frame, separator, len(header), first=header_index + 2)
    return _columns_under(header, frame, lines, "line")


def _excel(path: Path, layout: Layout) -> list[Column]:
    """The columns of the one sheet that holds predictions, or of the sheet that the layout names."""
    with zipfile.ZipFile(path) as archive:
        _check_size(sum(info.file_size for info in archive.infolist()), MOST_BYTES_OF_TEXT // 2, "bytes")
    damaged = _complaints("It is not an Excel workbook", KeyError, SyntaxError)
    with damaged, warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles that are not read
        sheets = pd.read_excel(
            path, layout.sheet, header=None, dtype=object, engine="openpyxl", keep_default_na=False, na_values=[""]
        )
    found = []
    for name, sheet in ({layout.sheet: sheets} if layout.sheet is not None else sheets).items():
        start = [[_heading(cell) for cell in row] for row in sheet[:_MOST_TITLE_LINES].to_numpy()]
        if start:
            merits = [_merit(cells, layout) for cells in start]
            index = merits.index(max(merits))
            header, below = (start[index], index + 1) if layout.header else (list(map(str, sheet)), 0)
            found.append((merits[index], name, header, sheet[below:]))
    if not found:
        raise ValueError("It is empty. Save it again.")
    labelled = [name for (has_labels, *_), name, *_ in found if has_labels]
    if len(labelled) > 1:
        raise ValueError(f"The sheets {labelled} all hold labels. Choose one with --sheet.")
    _, _, header, frame = max(found, key=lambda entry: entry[0])
    return _columns_under(header, frame, frame.index.to_numpy() + 1, "row")


def _json(path: Path, layout: Layout) -> list[Column]:
    """The columns of JSON lines, a list of records, an object of arrays, or what `DataFrame.to_json` writes."""
    with open_text(path, layout.encoding) as file:
        text = re.sub(r"(?<=\})(?=\s*\n\s*\{)", ",", file.read())  # JSON lines become the items of a list
    with _complaints("It is cut off or not JSON", json.JSONDecodeError, RecursionError):
        documents = json.loads(f"[{text}]")
    content = documents[0] if len(documents) == 1 else documents
    if isinstance(content, dict):
        values = content.values()
        if isinstance(content.get("data"), list) and ("columns" in content or "schema" in content):
            content = pd.DataFrame(content["data"], columns=content.get("columns")).to_dict("records")
        elif values and all(isinstance(value, dict) for value in values):
            by_column = _merit(list(content), layout) >= _merit(list(next(iter(values))), layout)
            rows = pd.DataFrame(content).to_dict("index") if by_column else content
            content = [{"filename": key, **row} for key, row in rows.items()]  # timm's keys are file names
        elif sum(isinstance(value, list) for value in values) > 1:
            arrays = {name: value for name, value in content.items() if isinstance(value, list)}
            return [Column(name, partial(pd.Series, value, dtype=object)) for name, value in arrays.items()]
        else:
            content = [content]
    if not isinstance(content, list) or not content or not all(isinstance(record, dict) for record in content):
        raise ValueError('It holds no records. Write one object for each row, such as {"probs": [...], "label": 1}.')
    frame = pd.json_normalize(content)
    return [Column(str(name), frame[name].to_numpy) for name in frame]


def _heading(cell: Any) -> str:
    return "" if pd.isna(cell) else str(cell).strip()


def _split(line: str, separator: str) -> list[str]:
    line = line.rstrip("\n").lstrip("\ufeff").removeprefix("# ")  # numpy.savetxt starts its header so
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:  # a cell too long for a header
        return []


def _merit(cells: Sequence[str], layout: Layout) -> tuple[bool, int, int]:
    """How much a row looks like the header: whether it names labels, how many known names it has, and its width."""
    has_index = len(cells) > 1 and not cells[0] and all(cells[1:])
    cells = [cell for cell in cells if cell]
    given = {name.casefold() for name in layout.headings}
    words = [cell for cell in cells if cell[0] not in "-0123456789" and cell.lower() != "true"]
    meanings = [meaning_of(word) for word in words]
    named = sum(cell.casefold() in given for cell in cells)
    has_labels = named > 0 or any(meaning.role == "label" and meaning.member is None for meaning in meanings)
    known = named + sum(map(names_samples, words)) + sum(meaning.role is not None for meaning in meanings)
    if len(cells) + has_index < 2:  # a title, or a header that is split at the wrong separator
        return False, int(has_labels), len(cells)
    return has_labels, known, len(cells) + has_index


def _find_header(lines: list[str], layout: Layout) -> tuple[int, str]:
    """The index of the header among the first lines, and the separator."""
    indices = range(min(len(lines), _MOST_TITLE_LINES))
    if not any(line.strip() for line in lines):
        raise ValueError("It is empty. Save it again.")
    separators = [separator for separator in _SEPARATORS if separator in lines[-1] + lines[len(lines) // 2] + lines[0]]
    spaced = all(" " in line.strip() for line in lines if line.strip())  # or else it is one column, of names
    choices = itertools.product(indices, separators or (" ," if spaced else ","))
    return max(choices, key=lambda choice: _merit(_split(lines[choice[0]], choice[1]), layout))


def _line_numbers(frame: pd.DataFrame, separator: str, width: int, first: int) -> Any:
    """The line on which each row starts. A quoted cell that has swallowed whole rows is refused."""
    edge = f"[{re.escape(separator)}\n]"
    number_in_a_cell = re.compile(rf"{edge} *-?[0-9][0-9.,e%+-]* *{edge}", re.IGNORECASE)
    breaks, swallowed = np.zeros(len(frame), np.int64), []
    for _, cells in frame.select_dtypes(exclude="number").items():
        for row, cell in enumerate(cells.tolist()):
            if isinstance(cell, str) and "\n" in cell:
                breaks[row] += cell.count("\n")
                filled_lines = len(re.findall(r"\n+", cell))
                if cell.count(separator) >= (width - 1) * filled_lines and number_in_a_cell.search(cell):
                    swallowed.append(row)
    lines = first + np.arange(len(frame)) + breaks.cumsum() - breaks
    if swallowed:
        raise ValueError(f"line {lines[min(swallowed)]}: a stray quote joins several rows into one cell. Remove it.")
    return lines


def _columns_under(header: list[str], frame: pd.DataFrame, lines: Any, unit: str) -> list[Column]:
    """The named columns, without empty rows and without the header's repeats in files that were joined."""
    empty, repeated = np.ones(len(frame), bool), np.ones(len(frame), bool)
    for (_, cells), name in zip(frame.items(), itertools.chain(header, itertools.repeat("")), strict=False):
        if pd.api.types.is_numeric_dtype(cells):
            empty &= cells.isna().to_numpy()
            repeated &= not name or name.isdecimal()
        elif (undecided := empty | repeated).any():
            text = np.array([_heading(cell).lstrip("\ufeff") for cell in cells[undecided]], object)
            empty[undecided] &= text == ""
            repeated[undecided] &= text == name
    if not any(name and not name.isdecimal() for name in header):
        repeated[:] = False
    frame, lines = frame[~(empty | repeated)], lines[~(empty | repeated)]
    if not len(frame):
        raise ValueError("It has a header but no rows.")
    surplus = frame.iloc[:, len(header) :].notna().any(axis=1).to_numpy()
    if surplus.any():
        raise ValueError(f"{unit} {lines[surplus.argmax()]} has more cells than the header. Is the file misaligned?")

    def place(row: int) -> str:
        return f"{unit} {lines[row]}"

    names = [header[0] or UNNAMED, *header[1:]] if frame.iloc[:, 0].notna().all() else header
    return [Column(name, cells.to_numpy, place) for name, (_, cells) in zip(names, frame.items(), strict=False) if name]


_Readers = dict[str, Callable[[Path, Layout], list[Column]]]
_BINARY_READERS: _Readers = {
    ".safetensors": _safetensors,
    ".npz": _numpy,
    ".npy": _numpy,
    ".parquet": _parquet,
    ".xlsx": _excel,
}
_TEXT_READERS: _Readers = {".csv": _csv, ".tsv": _csv, ".txt": _csv, ".json": _json, ".jsonl": _json, ".ndjson": _json}
