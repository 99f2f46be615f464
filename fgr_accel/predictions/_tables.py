"""Tables as scripts and spreadsheets save them: CSV, JSON and Excel. pandas parses; this finds the header."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from fgr_accel.predictions._cells import Column
from fgr_accel.predictions._names import meaning_of
from fgr_accel.predictions._options import MOST_BYTES_OF_CSV, MOST_BYTES_OF_JSON_OR_XLSX, FileOptions, check_bytes

_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
COMPRESSIONS = (*_DECOMPRESSORS, ".zip")
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50


@contextmanager
def open_text(path: Path, encoding: str, limit: int) -> Iterator[IO[str]]:
    """A file's text, decompressed according to its suffix. One of more than `limit` bytes is refused."""
    suffix = path.suffix.lower()
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            if suffix == ".zip":
                archive = stack.enter_context(zipfile.ZipFile(file))
                members = [info for info in archive.infolist() if not info.filename.startswith("__MACOSX/")]
                if len(members) != 1:
                    raise ValueError(f"The archive holds {len(members)} files. Unpack the one to read.")
                check_bytes(members[0].file_size, limit)
                file = stack.enter_context(archive.open(members[0]))  # type: ignore[arg-type]
            elif suffix in _DECOMPRESSORS:
                file = stack.enter_context(_DECOMPRESSORS[suffix](file))
                check_bytes(file.seek(limit + 1), limit)  # stops at the end, and keeps nothing in memory
                file.seek(0)
            else:
                check_bytes(path.stat().st_size, limit)
            try:
                text = io.TextIOWrapper(file, "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding)
            except LookupError:
                raise ValueError(f"There is no encoding {encoding!r}. Try utf-8, cp1252 or utf-16.") from None
            yield stack.enter_context(text)
    except UnicodeError:
        raise ValueError(
            f"It is not {encoding.upper()} text. Give its --encoding, such as cp1252 or utf-16, or save it as UTF-8."
        ) from None
    except (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        if isinstance(error, OSError) and error.errno is not None:  # from the system, and not from a decompressor
            raise
        raise ValueError(f"It is cut off or not a {suffix} file ({error}). Copy or save it again.") from None


def read_csv(path: Path, options: FileOptions) -> list[Column]:
    """The columns of a text file whose cells are separated by commas, semicolons, tabs, bars or spaces."""
    with open_text(path, options.encoding, MOST_BYTES_OF_CSV) as file:
        start = list(itertools.islice(file, _MOST_TITLE_LINES + 1))
        header_index, separator = _find_header(start, options)
        header = _split(start[header_index], separator)
        first_row = start[header_index + 1] if header_index + 1 < len(start) else ""
        quoted = first_row.startswith('"') and start[header_index].startswith('"')
        if quoted and len(_split(first_row, separator)) == len(header) + 1:
            header.insert(0, "")  # R's write.table gives its row names no heading
        # The spare column takes a trailing separator, or shows that a row has too many cells.
        width = max(len(header), len(_split(first_row, separator))) + 1
        names_of_domains = [at for at, name in enumerate(header) if _names_domains(name, options)]
        file.seek(0)
        for _ in range(header_index + 1):
            file.readline()
        try:
            frame = pd.read_csv(
                file,
                sep=separator,
                header=None,
                names=range(width),
                dtype=dict.fromkeys(names_of_domains, object),  # "007" is a name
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


def read_excel(path: Path, options: FileOptions) -> list[Column]:
    """The columns of the one sheet that holds predictions, or of the sheet that the options name."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_bytes(sum(info.file_size for info in archive.infolist()), MOST_BYTES_OF_JSON_OR_XLSX)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles that are not read
            sheets = pd.read_excel(
                path, options.sheet, header=None, dtype=object, engine="openpyxl", keep_default_na=False, na_values=[""]
            )
    except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError) as error:
        raise ValueError(f"It is cut off or not an Excel workbook ({error}). Save it again as .xlsx.") from None
    found = []
    for name, sheet in ({options.sheet: sheets} if options.sheet is not None else sheets).items():
        start = [[_heading(cell) for cell in row] for row in sheet[:_MOST_TITLE_LINES].to_numpy()]
        if start:
            merits = [_merit(cells, options) for cells in start]
            index = merits.index(max(merits))
            found.append((merits[index], name, start[index], sheet[index + 1 :]))
    if not found:
        raise ValueError("It is empty. Save it again.")
    labelled = [name for (has_labels, *_), name, *_ in found if has_labels]
    if len(labelled) > 1:
        raise ValueError(f"The sheets {labelled} all hold labels. Choose one with --sheet.")
    _, _, header, frame = max(found, key=lambda entry: entry[0])
    return _columns_under(header, frame, frame.index.to_numpy() + 1, "row")


def read_json(path: Path, options: FileOptions) -> list[Column]:
    """The columns of JSON lines, a list of records, an object of arrays, or what `DataFrame.to_json` writes."""
    with open_text(path, options.encoding, MOST_BYTES_OF_JSON_OR_XLSX) as file:
        text = file.read()
    documents, decoder, position, filled = [], json.JSONDecoder(), 0, re.compile(r"\S")
    try:
        while start := filled.search(text, position):
            document, position = decoder.raw_decode(text, start.start())
            documents.append(document)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"It is cut off or not JSON ({error}).") from None
    content = documents[0] if len(documents) == 1 else documents
    if isinstance(content, dict):
        values = content.values()
        if isinstance(content.get("data"), list) and ("columns" in content or "schema" in content):
            content = pd.DataFrame(content["data"], columns=content.get("columns")).to_dict("records")
        elif values and all(isinstance(value, dict) for value in values):
            by_column = _merit(list(content), options) >= _merit(list(next(iter(values))), options)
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


def _merit(cells: Sequence[str], options: FileOptions) -> tuple[bool, int, int]:
    """How much a row looks like the header: whether it names labels, how many known names it has, and its width."""
    cells = [cell for cell in cells if cell]
    given = {name.casefold() for name in options.named_columns()}
    meanings = [meaning_of(cell) for cell in cells if cell[0] not in "-0123456789" and cell.lower() != "true"]
    named = sum(cell.casefold() in given for cell in cells)
    has_labels = named > 0 or any(meaning.role == "label" and meaning.member is None for meaning in meanings)
    known = named + sum(meaning.role is not None for meaning in meanings)
    if len(cells) < 2:  # a title, or a header that is split at the wrong separator
        return False, int(has_labels), len(cells)
    return has_labels, known, len(cells)


def _find_header(lines: list[str], options: FileOptions) -> tuple[int, str]:
    """The index of the header among the first lines, and the separator."""
    indices = range(min(len(lines), _MOST_TITLE_LINES))
    if not any(line.strip() for line in lines):
        raise ValueError("It is empty. Save it again.")
    separators = [separator for separator in _SEPARATORS if separator in lines[-1] + lines[len(lines) // 2] + lines[0]]
    choices = itertools.product(indices, separators or " ,")
    return max(choices, key=lambda choice: _merit(_split(lines[choice[0]], choice[1]), options))


def _names_domains(name: str, options: FileOptions) -> bool:
    return meaning_of(name).role == "domain" or name.casefold() == (options.domain_column or "\n").casefold()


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

    return [
        Column(name, cells.to_numpy, place) for name, (_, cells) in zip(header, frame.items(), strict=False) if name
    ]
