"""The small files in which users name a model's classes, and map their own classes to its outputs."""

import csv
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fgr_accel._core.classes import cell_text, find_classes, is_no_class, spelling_key
from fgr_accel._core.files import StrPath
from fgr_accel.predictions._formats import open_text, read_table, reading_file

ClassMap = Mapping[str, str | int | Sequence[str | int]] | StrPath
Rows = dict[str, list[str]]  # each row's cells, under its place in the file
_NAME_HEADING = re.compile(r"((class|label|category|display)(es|s)?)?(names?)?")
_OUTPUT_HEADING = re.compile(r"output|label|class|target|synset|net|index|id$|name|^to$|^$", re.IGNORECASE)


def read_class_names(path: StrPath, encoding: str = "utf-8") -> list[str]:
    """The names of a model's outputs, in their order.

    The file has one name on each line, or all on one line with commas, or a table of numbers and names. JSON is a list,
    `id2label`, `label2id` or a config that holds one.
    """
    path = Path(path).expanduser()
    rows = _name_rows(path, encoding)
    if len(rows) == 1 and not any(map(str.isdecimal, rows[0])):
        return [name.strip("' ") for name in rows[0]]
    if rows and all(len(row) == 1 for row in rows):
        return [name for (name,) in rows]
    columns = list(zip(*rows, strict=True)) if len({len(row) for row in rows}) == 1 else []
    names = [column for column in columns if not all(map(str.isdecimal, column))] or columns[1:]
    numbers = [list(map(int, own)) for own in columns if all(map(str.isdecimal, own))]
    numbers = [own for own in numbers if sorted(own) in (list(range(len(own))), list(range(1, len(own) + 1)))]
    if not numbers or not names or not all(names[0]):
        raise ValueError(f"{path} is no list of classes. Give one name on each line, or each output's number and name.")
    order = numbers[0 if len(columns) == 2 else -1]  # pandas puts its own row numbers first
    return [name for _, name in sorted(zip(order, names[0], strict=True))]


def _name_rows(path: Path, encoding: str) -> list[list[str]]:
    """A row for each name, with its number if the file has one. A file of one line is one row of names."""
    if path.suffix.lower() == ".json":
        content = _read_json(path, encoding)
        if not isinstance(content, dict):
            return [[cell_text(name)] for name in np.ravel(content)]
        content = next((content[key] for key in ("id2label", "label2id", "label_names") if key in content), content)
        pairs = content.items() if isinstance(content, dict) else enumerate(content)
        return [["" if cell is None else cell_text(np.ravel(cell)[-1]) for cell in pair] for pair in pairs]
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        rows = [[cell for cell in row if cell] for row in _read_rows(path, encoding).values()]
        for at, row in enumerate(rows[:10]):
            if any(_NAME_HEADING.fullmatch(spelling_key(cell)) for cell in row) and not any(map(str.isdecimal, row)):
                return rows[at + 1 :] or rows
        return rows
    lines = [line.strip() for line in _read_lines(path, encoding) if line.strip() and not line.startswith("# ")]
    if len(lines) == 1:
        return list(csv.reader([lines[0].strip("[]")], skipinitialspace=True))
    matches = [re.fullmatch(r"(\d+)[\s:.,;]+(\D.*)|(.*\D)[\t:,;] *(\d+)", line) for line in lines]
    numbered = [[match[1] or match[4], (match[2] or match[3]).strip()] for match in matches if match]
    is_numbered = sorted(int(number) for number, _ in numbered) == list(range(len(lines)))  # unlike "1 star", "2 stars"
    return numbered if is_numbered else [[line] for line in lines]


def read_class_map(
    class_map: ClassMap, names: Sequence[str], known: Sequence[str] | None, outputs: int, encoding: str = "utf-8"
) -> dict[str, list[int]]:
    """The outputs of each class of a map, under the data's own spelling if it is among the data's `names`.

    A row of a table has a class and then its outputs, in one cell or several, and a class may have several rows. An
    output is a name, a WordNet id, a number from 0, or a range such as 151-268. `_none` marks images of no class.
    """
    source = "The class map"
    content: Any = class_map
    if not isinstance(class_map, Mapping):
        source, path = str(class_map), Path(class_map).expanduser()
        content = _read_json(path, encoding) if path.suffix.lower() == ".json" else None
    if isinstance(content, Mapping):
        rows = {repr(key): [str(key), *map(cell_text, np.ravel(np.array(own, object)))] for key, own in content.items()}
    else:
        rows = _classes_first(_read_rows(path, encoding), names)
    cells = {cell for row in rows.values() for cell in row[1:]}
    pieces = sorted(cells.union(*map(_pieces, cells)))
    by_name = dict(zip(pieces, find_classes(pieces, known or []), strict=True))

    def outputs_of(cell: str) -> list[int] | None:
        if (output := by_name.get(cell)) is not None:
            return [output]
        if span := re.fullmatch(r"(\d+)(?:\s*-\s*(\d+))?", cell):
            first, last = int(span[1]), int(span[2] or span[1])
            return list(range(first, last + 1)) if first <= last < outputs else None
        if _pieces(cell) == [cell]:
            return [] if is_no_class(cell) else None
        found = [outputs_of(piece) for piece in _pieces(cell)]
        return None if None in found or not found else [output for some in found for output in some or ()]

    mapped: dict[str, list[int]] = defaultdict(list)
    header: list[str] = []
    indices = find_classes([row[0] for row in rows.values()], names)
    for (place, (key, *own)), index in zip(rows.items(), indices, strict=True):
        if index is None and not mapped and not any(map(outputs_of, own)):  # a title, or the header
            header = own if any(map(_OUTPUT_HEADING.search, filter(None, own))) else []
            continue
        if index is None and spelling_key(key) == "total":
            continue
        own = [cell for at, cell in enumerate(own) if cell and _OUTPUT_HEADING.search("".join(header[at : at + 1]))]
        if wrong := [cell for cell in own or [""] if outputs_of(cell) is None]:
            raise ValueError(
                f"{source}, {place}: {wrong[0]!r} is not exactly one of the model's outputs. Give a class name, a "
                f"WordNet id, or a number from 0 to {outputs - 1}."
            )
        mapped[key if index is None else names[index]] += [at for cell in own for at in outputs_of(cell) or ()]
    if len(absent := [key for key in mapped if key not in names]) == len(mapped):
        raise ValueError(f"{source} maps none of the data's classes, {list(names[:5])}. Give rows of class and output.")
    if absent := [key for key in absent if mapped[key]]:
        warnings.warn(f"{source} has classes that the data lacks. The model keeps them: {absent[:10]}.", stacklevel=2)
    return dict(mapped)


def _pieces(cell: str) -> list[str]:
    """The outputs that one cell lists."""
    if re.search("[;|]", cell):
        pieces = re.split("[;|]", cell)
    else:
        pieces = cell.split() if re.fullmatch(r"(n?\d+(-\d+)?\s*)+", cell) else cell.split(",")
    return [piece for piece in (piece.strip("[]'\" ") for piece in pieces) if piece]


def _classes_first(rows: Rows, names: Sequence[str]) -> Rows:
    """The rows with the column that holds the data's classes first, and without any row numbers before it."""
    columns = [[row[at] for row in rows.values() if len(row) > at] for at in (0, 1)]
    first, second = (len(set(find_classes(column, names)) - {None}) for column in columns)
    if second <= first:
        return rows
    return {place: row[1:] if any(row[2:]) else row[:2][::-1] for place, row in rows.items()}


def _read_rows(path: Path, encoding: str) -> Rows:
    """The rows that are not empty."""
    if path.suffix.lower() in (".json", ".jsonl", ".xlsx"):
        table = read_table(path, encoding=encoding, header=False)
        rows = {str(place): [cell_text(cell) for cell in row.fillna("")] for place, row in table.iterrows()}
    else:  # these rows differ in length, as those of a table of predictions never do
        lines = _read_lines(path, encoding)
        ends = [re.search(r"[\t;,|:=]", re.sub(r'"[^"]*"', "", line)) for line in lines]  # each line's first mark
        separator = max(",\t;|:=", key=[end[0] for end in ends if end].count)
        cells = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows = {f"line {cells.line_num}": [cell_text(cell) for cell in row] for row in cells}
    return {place: row for place, row in rows.items() if any(row)}


def _read_lines(path: Path, encoding: str) -> list[str]:
    with reading_file(path), open_text(path, encoding) as file:
        return list(file)


def _read_json(path: Path, encoding: str) -> Any:
    with reading_file(path), open_text(path, encoding) as file:
        return json.load(file)
