"""Predictions in a CSV file, as spreadsheets and scripts save it."""

import csv
import itertools
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fgr_accel.predictions._columns import choose_columns, field_of

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50


def read_csv(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            start = list(itertools.islice(file, _MOST_TITLE_LINES))
            skipped, separator = _find_header(start)
            lines = itertools.chain(start[skipped:], file)
            return _read_rows(csv.reader(lines, delimiter=separator, skipinitialspace=True), skipped, path)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except csv.Error as error:
        raise ValueError(f"{path} is not a readable CSV file ({error}). Check its quotes.") from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The first line and separator that give the most names of ours; failing that, the most cells."""

    def merit(choice: tuple[int, str]) -> tuple[int, int]:
        cells = [cell.strip(' "\r\n') for cell in lines[choice[0]].split(choice[1])]
        return sum(field_of(cell) is not None for cell in cells), sum(map(bool, cells))

    return max(itertools.product(range(len(lines)), _SEPARATORS), key=merit, default=(0, ","))


def _read_rows(reader: Any, skipped: int, path: Path) -> dict[str, Any]:
    header = [name.strip() for name in next(reader, [])]
    columns = choose_columns(header, path)
    domain = columns.pop("domains", None)
    numeric = [position for positions in columns.values() for position in positions]
    width = max(position for position, name in enumerate(header) if name) + 1
    needed = max(numeric + (domain or [])) + 1
    values, domains = array("d"), []
    marks: set[str] = set()
    for row in _filled(reader, header):
        where = f"{path}, line {skipped + reader.line_num}"
        if len(row) < needed or any(cell.strip() for cell in row[len(header) :]):
            raise ValueError(
                f"{where} has {len(row)} cells under a header of {width}. Is the file cut off or misaligned?"
            )
        cells = [row[position] for position in numeric]
        joined = "".join(cells)
        if "[" in joined:
            raise ValueError(f"{where} holds a list in one cell. Give each class a column, or save it as Parquet.")
        marks.update(mark for mark in ".," if mark in joined)
        if len(marks) > 1:
            raise ValueError(f"{where}: the numbers use both '.' and ','. Use one decimal mark and no thousands mark.")
        try:
            values.fromlist(list(map(float, cells)))
        except ValueError:
            values.fromlist([_number(row[position], header[position], where) for position in numeric])
        if domain is not None:
            domains.append(row[domain[0]].strip())
            if not domains[-1]:
                raise ValueError(f"{where} has no domain. Fill it in.")
    if not values:
        raise ValueError(f"{path} has a header but no rows.")
    table = np.frombuffer(values).reshape(-1, len(numeric))
    parts = np.split(table, np.cumsum([len(positions) for positions in columns.values()]), axis=1)
    return dict(zip(columns, parts, strict=False)) | {"domains": domains or None}


def _filled(reader: Iterator[list[str]], header: list[str]) -> Iterator[list[str]]:
    """The rows that are neither empty nor the header again, as in files that were joined."""
    return (row for row in reader if "".join(row).strip() and row != header)


def _number(cell: str, column: str, where: str) -> float:
    """A number as a spreadsheet may show it: with a decimal comma, a typographic minus or a percent sign.

    True and false are the classes 1 and 0.
    """
    text = cell.strip().replace(",", ".").replace("−", "-")
    if text.lower() in ("true", "false"):
        return float(text.lower() == "true")
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        if not text:
            cure = "Fill it in, or drop the row."
        elif field_of(column) in (("labels", None), ("predictions", None)):
            cure = "Labels and predictions are class indices from 0."
        else:
            cure = "Correct it."
        raise ValueError(f"{where}: {column} is {cell[:40]!r}, not a number. {cure}") from None
