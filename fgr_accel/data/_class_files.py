"""The small files in which users name a model's classes, and map their own classes to its outputs."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fgr_accel._core.classes import find_classes, is_no_class, spelling_key
from fgr_accel._core.files import StrPath
from fgr_accel.predictions._formats import open_text, read_table, reading_file

ClassMap = Mapping[str, str | int | Sequence[str | int]] | StrPath
_HEADING = re.compile(r"((class|label|category|display)(es|s)?)?(names?)?")


def read_class_names(path: StrPath, encoding: str = "utf-8") -> list[str]:
    """The names of a model's outputs, in their order.

    The file has one name on each line, or all on one line with commas, or a table of numbers and names. JSON is a list,
    `id2label`, `label2id` or a config that holds one.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() == ".json":
        content = _read_json(path, encoding)
        if isinstance(content, dict):
            content = next((content[key] for key in ("id2label", "label2id", "label_names") if key in content), content)
        rows = list(content.items()) if isinstance(content, dict) else [(name,) for name in content]
        rows = [[str(cell[-1] if isinstance(cell, list) else cell) for cell in row] for row in rows]
    elif path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        rows = list(_read_rows(path, encoding).values())
        headings = [at for at, row in enumerate(rows) if any(_HEADING.fullmatch(spelling_key(cell)) for cell in row)]
        rows = rows[headings[0] + 1 :] if headings and not any(map(str.isdecimal, rows[headings[0]])) else rows
    else:
        lines = [line.strip() for line in _read_lines(path, encoding)]
        rows = [[line] for line in lines if line and not line.startswith("# ")]
        numbered = [re.fullmatch(r"(\d+)[\s:.,;]+(\D.*)|(.*\D)[\t:,;] *(\d+)", line) for (line,) in rows]
        if len(rows) == 1:
            rows = list(csv.reader([rows[0][0].strip("[]")], skipinitialspace=True))
        elif all(numbered) and {int(m[1] or m[4]) for m in numbered if m} == set(range(len(rows))):
            rows = [[m[1] or m[4], (m[2] or m[3]).strip()] for m in numbered if m]
    if len(rows) == 1 and not any(map(str.isdecimal, rows[0])):
        return [name.strip("' ") for name in rows[0]]
    if rows and all(len(row) == 1 for row in rows):
        return [name for (name,) in rows]
    columns = list(zip(*rows, strict=False)) if len({len(row) for row in rows}) == 1 else []
    numbers = [list(map(int, column)) for column in columns if all(map(str.isdecimal, column))]
    numbers = [c for c in numbers if sorted(c) in (list(range(len(c))), list(range(1, len(c) + 1)))]
    names = [column for column in columns if not all(map(str.isdecimal, column))]
    if not numbers or not names:
        raise ValueError(f"{path} is no list of classes. Give one name on each line, or each output's number and name.")
    return [name for _, name in sorted(zip(numbers[-1], names[0], strict=True))]


def read_class_map(
    class_map: ClassMap, names: Sequence[str], known: Sequence[str] | None, outputs: int, encoding: str = "utf-8"
) -> dict[str, list[int]]:
    """The outputs of each class of a map, under the data's own spelling if it is among the data's `names`.

    A row of a table has a class and then its outputs, in one cell or several, and a class may have several rows. An
    output is a name, a WordNet id, a number from 0, or a range such as 151-268. `_none` marks images of no class.
    """
    source, content = "The class map", class_map
    if not isinstance(class_map, Mapping):
        source, path = str(class_map), Path(class_map).expanduser()
        content = _read_json(path, encoding) if path.suffix.lower() == ".json" else None
    if isinstance(content, Mapping):
        listed = {
            key: value if isinstance(value, list | tuple | range | set) else [value] for key, value in content.items()
        }
        rows = {repr(key): [str(key), *map(str, values)] for key, values in listed.items()}
    else:
        rows = _classes_first(_read_rows(path, encoding), names)
    cells = sorted({cell for row in rows.values() for cell in row[1:]})
    pieces = sorted({*cells, *(piece for cell in cells for piece in _pieces(cell))})
    by_name = dict(zip(pieces, find_classes(pieces, known or []), strict=True))

    def outputs_of(cell: str) -> list[int] | None:
        if (output := by_name.get(cell)) is not None:
            return [output]
        if span := re.fullmatch(r"(\d+)(?:\.0|\s*[-–]\s*(\d+))?", cell):
            first, last = int(span[1]), int(span[2] or span[1])
            return list(range(first, last + 1)) if first <= last < outputs else None
        if _pieces(cell) == [cell]:
            return [] if is_no_class(cell) else None
        found = [outputs_of(piece) for piece in _pieces(cell)]
        return None if None in found or not found else [output for some in found for output in some or ()]

    mapped: dict[str, list[int]] = defaultdict(list)
    for (place, (key, *own)), index in zip(
        rows.items(), find_classes([r[0] for r in rows.values()], names), strict=True
    ):
        found = [outputs_of(cell) for cell in own]
        if index is None and not any(found) and (not mapped or len(own) < 1):
            continue  # a title or a header
        if None in found or not found:
            raise ValueError(
                f"{source}, {place}: {own[found.index(None)] if own else ''!r} is not exactly one of the model's "
                f"outputs. Give a class name, a WordNet id, or a number from 0 to {outputs - 1}."
            )
        mapped[key if index is None else names[index]] += [output for some in found for output in some or ()]
    if not mapped.keys() & set(names):
        raise ValueError(f"{source} maps none of the data's classes, {list(names[:5])}. Give rows of class and output.")
    return dict(mapped)


def _pieces(cell: str) -> list[str]:
    """The outputs that one cell lists."""
    if re.search("[;|]", cell):
        pieces = re.split("[;|]", cell)
    else:
        pieces = cell.split() if re.fullmatch(r"(n?\d+(-\d+)?\s*)+", cell) else cell.split(",")
    return [piece for piece in (piece.strip("[]'\" ") for piece in pieces) if piece]


def _classes_first(rows: dict[str, list[str]], names: Sequence[str]) -> dict[str, list[str]]:
    """The rows with the column that holds the data's classes first, and without any row numbers before it."""
    columns = [[row[at] for row in rows.values() if len(row) > at] for at in (0, 1)]
    first, second = (len(set(find_classes(column, names)) - {None}) for column in columns)
    if second <= first:
        return rows
    return {place: row[1:] if len(row) > 2 else row[::-1] for place, row in rows.items()}


def _read_rows(path: Path, encoding: str) -> dict[str, list[str]]:
    """The cells that are filled in, under each row's place."""
    if path.suffix.lower() in (".json", ".jsonl", ".xlsx"):
        table = read_table(path, encoding=encoding, header=False)
        rows = {str(place): [str(cell).strip() for cell in row.dropna()] for place, row in table.iterrows()}
    else:  # these rows differ in length, as those of a table of predictions never do
        lines = _read_lines(path, encoding)
        ends = [re.search(r"[\t;,|:=]", re.sub(r'"[^"]*"', "", line)) for line in lines]  # each line's first mark
        separator = max(",\t;|:=", key=[end[0] for end in ends if end].count)
        cells = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows = {f"line {cells.line_num}": [cell.strip() for cell in row] for row in cells}
    return {place: [cell for cell in row if cell] for place, row in rows.items() if any(row)}


def _read_lines(path: Path, encoding: str) -> list[str]:
    with reading_file(path), open_text(path, encoding) as file:
        return file.read().splitlines()


def _read_json(path: Path, encoding: str) -> Any:
    with reading_file(path), open_text(path, encoding) as file:
        return json.load(file)
