"""Class labels in a CSV file: a file name and a class index, under a header or not. Other columns are ignored."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from stages.lib.core.errors import UserError
from stages.lib.core.task import Task
from stages.lib.core.text import read_text
from stages.lib.scoring.label_files import Labels, Sample, class_index, whole_number
from stages.lib.scoring.label_matching import base_names, match_names, parts

MAX_BYTES = 256 << 20
SNIFFED_ROWS = 200
CLASS_HEADERS = ("classindex", "classidx", "classid", "labelindex", "labelid", "label", "class", "target")
NAME_HEADERS = ("classname", "labelname", "name")

Row = tuple[int, list[str]]


def read_table(path: Path, task: Task, root: Path, samples: list[Sample]) -> Labels:
    text = read_text(path, MAX_BYTES)
    if text.lstrip()[:1] in ("{", "["):
        raise UserError(f"{path} looks like JSON. Class labels are a CSV file: a file name and a class index a row.")
    try:
        wanted = base_names(samples)
        delimiter, file_column = _find_names(text, wanted)
        rows = [row for row in _rows(text, delimiter) if _base(_cell(row, file_column)) in wanted]
        opening = list(islice(_rows(text, delimiter), SNIFFED_ROWS))
    except csv.Error as error:
        raise UserError(
            f"{path} cannot be read as CSV: {error}. Look for a quotation mark that is not closed."
        ) from None
    # With no row for any image, the first rows are what the error should quote.
    rows = rows or opening
    matches = match_names([_cell(row, file_column) for row in rows], path, root, samples)

    header = _header(opening, file_column)
    class_column = _class_column(header, file_column, rows)
    name_column = next((header[name] for name in NAME_HEADERS if header.get(name, file_column) != file_column), None)
    labels = Labels({})
    for number, indices in matches.items():
        classes = {_class(path, rows[index], class_column, task): rows[index] for index in indices}
        if len(classes) > 1:
            lines = " and ".join(str(line) for line, _ in islice(classes.values(), 2))
            raise UserError(f"{path}: lines {lines} give {samples[number]['path']} different classes. Keep one.")
        [labels.by_sample[number]] = classes
    if name_column is not None:
        for row in _rows(text, delimiter):
            if (index := whole_number(_cell(row, class_column))) is not None and _cell(row, name_column):
                labels.names.setdefault(index + task.label_offset, _cell(row, name_column))
    return labels


def _find_names(text: str, wanted: set[str]) -> tuple[str, int]:
    """The likeliest delimiter with which a column names any of the images, and the column that names most."""
    fitness = {delimiter: _fitness(text, delimiter) for delimiter in ",;\t| "}
    likeliest, *others = sorted(fitness, key=fitness.__getitem__, reverse=True)
    for delimiter in (likeliest, *(other for other in others if fitness[other][0])):
        hits = Counter(
            column for _, cells in _rows(text, delimiter) for column, cell in enumerate(cells) if _base(cell) in wanted
        )
        if hits:
            return delimiter, min(hits, key=lambda column: (-hits[column], column))
    return likeliest, 0


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    if delimiter == " ":
        # ImageNet's lists: the name, which may hold spaces, and then the class.
        rows = enumerate((line.rsplit(None, 1) for line in _lines(text)), 1)
        yield from ((line, [cell.strip().strip('"') for cell in cells]) for line, cells in rows if cells)
        return
    reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True, strict=False)
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield reader.line_num, cells


def _lines(text: str) -> Iterator[str]:
    """Not StringIO, which would copy the text at four bytes a letter."""
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def _fitness(text: str, delimiter: str) -> tuple[int, int]:
    """How many of the first rows split into a name and a whole number, and how many split at all."""
    try:
        rows = [cells for _, cells in islice(_rows(text[: 1 << 18], delimiter), SNIFFED_ROWS) if len(cells) > 1]
    except csv.Error:
        return 0, 0
    # 'a.jpg;3,0' splits at its comma too.
    clean = [cells for cells in rows if delimiter != "," or not re.search(r"[;\t|]\s*[0-9]+$", cells[0])]
    return sum(any(whole_number(cell) is not None for cell in cells) for cells in clean), len(rows)


def _base(cell: str) -> str:
    return "".join(parts(cell)[-1:]).casefold()


def _cell(row: Row, column: int) -> str:
    return row[1][column] if column < len(row[1]) else ""


def _header(opening: list[Row], file_column: int) -> dict[str, int]:
    """The columns by name: the last row above the first that holds a class."""
    header: dict[str, int] = {}
    for row in opening:
        if _cell(row, file_column) and sum(map(bool, row[1])) > 1:
            if header and any(whole_number(cell) is not None for cell in row[1]):
                break
            names = {re.sub(r"[\W_]", "", cell.casefold()): column for column, cell in enumerate(row[1])}
            if names.keys() & {*CLASS_HEADERS, *NAME_HEADERS}:
                header = names
    return header


def _class_column(header: dict[str, int], file_column: int, rows: list[Row]) -> int:
    named = [header[name] for name in CLASS_HEADERS if header.get(name, file_column) != file_column]
    beside = [file_column + 1, *([0] if file_column == 1 and not _cell(rows[0], 2) else [])]
    choices = named or beside
    return next((column for column in choices if whole_number(_cell(rows[0], column)) is not None), choices[0])


def _class(path: Path, row: Row, column: int, task: Task) -> int:
    number = whole_number(_cell(row, column))
    if number is None:
        raise UserError(
            f"{path}:{row[0]}: expected a class index in column {column + 1}, not {_cell(row, column)[:40]!r}. "
            "Write the class's place among the model's outputs, in plain digits, counting from 0."
        )
    return class_index(number, task, f"{path}:{row[0]}")
