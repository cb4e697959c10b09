"""A CSV file with a row for each image: its delimiter, its header, and the column that names the images."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from stages.lib.declare.errors import UserError, listing
from stages.lib.labels.common import Source, whole_number
from stages.lib.labels.matching import base_names, match_names, parts
from stages.lib.step.console import say
from stages.lib.step.files import read_text

MAX_BYTES = 256 << 20
OPENING_ROWS = 200
FILE_HEADERS = ("file", "filename", "filepath", "path", "image", "imageid", "imagename", "imagepath", "img", "id")

# A quoted cell holds tabs or line breaks, but not both, which would be the next row.
_TAB_CELL = re.compile(r"""(?: *"((?:[^"\t]|"")*+(?=" *[\t\n])|(?:[^"\n]|"")*+)" *|([^\t\n]*))([\t\n])""")

L = TypeVar("L")
Row = tuple[int, list[str]]
"""The line's number, and its cells."""


class Table:
    """`headers` are names that the label's column may have. With `free_text`, a label may hold spaces."""

    def __init__(self, source: Source, headers: Iterable[str], free_text: bool = False) -> None:
        path, samples = source.path, source.samples
        self.path, self._samples, self._free_text = path, samples, free_text
        self._text, self._wanted = read_text(path, MAX_BYTES), base_names(samples)
        self._known = {*FILE_HEADERS, *headers}
        if self._text.lstrip()[:1] in ("{", "["):
            raise UserError(f"{path} looks like JSON. These labels are a CSV file, with a row for each image.")
        try:
            self._delimiter, self.file_column = self._find_images()
            self._refuse_open_quotes()
            self._header_line, self.header = self._find_header()
            named = [row for row in self.all_rows() if _base(cell(row, self.file_column)) in self._wanted]
        except csv.Error as error:
            raise UserError(
                f"{path} cannot be read as CSV: {error}. Look for a quotation mark that is not closed."
            ) from None
        # With no row for any image, the first rows are what the error should quote.
        named = named or list(islice(self.all_rows(), OPENING_ROWS))
        matches = match_names([cell(row, self.file_column) for row in named], path, source.root, samples)
        self.by_sample = {number: [named[index] for index in indices] for number, indices in matches.items()}
        self.rows = [row for rows in self.by_sample.values() for row in rows]

    def all_rows(self) -> Iterator[Row]:
        """Those under the header, whichever image they are for."""
        return (row for row in self._split(self._delimiter) if row[0] > self._header_line)

    def other_columns(self) -> list[int]:
        """Those that hold something, but for the images' names and the unnamed index that pandas writes."""
        filled = {column for _, cells in self.rows for column, text in enumerate(cells) if text}
        index = {0} if self.header and _key(self.header[0]) in ("", "unnamed0") else set()
        return sorted(filled - index - {self.file_column})

    def named(self, headers: Iterable[str]) -> list[int]:
        places = {_key(text): column for column, text in enumerate(self.header) if column != self.file_column}
        return [places[name] for name in headers if name in places]

    def stated(self, setting: str | int) -> int:
        """The column that `task.label_column` names."""
        if isinstance(setting, int):
            return setting - 1
        for column in [self.header.index(setting)] if setting in self.header else self.named([_key(setting)]):
            return column
        has = f"Its columns are {listing(map(repr, self.header))}" if self.header else "It has no header; give a number"
        raise UserError(f"task.label_column: {self.path} has no column {setting!r}. {has}.")

    def title(self, column: int) -> str:
        name = self.header[column] if column < len(self.header) else ""
        return f"column {column + 1}" + (f" ({name[:40]!r})" if name else "")

    def names_of(self, columns: list[int]) -> dict[int, str]:
        """Of columns that each stand for a class, by their order."""
        return {place: cell((0, self.header), column) or str(place) for place, column in enumerate(columns)}

    def in_doubt(self, columns: list[int]) -> UserError:
        return UserError(
            f"{self.path}: the labels could be in {listing(map(self.title, columns))}. "
            "Set `task.label_column` to the name or the number of the right one."
        )

    def announce(self, where: str) -> None:
        say(f"{self.path}: the images are named in {self.title(self.file_column)}, and the labels are in {where}")

    def labels(self, read: Callable[[Row], L], what: str) -> dict[int, L]:
        """By sample. `read` gives a row's label, and `what` is the word for several of them."""
        found = {}
        for number, rows in self.by_sample.items():
            if len(lines := {read(row): row[0] for row in rows}) > 1:
                first, second, *_ = lines.values()
                image = self._samples[number]["path"]
                raise UserError(f"{self.path}: lines {first} and {second} give {image} different {what}. Keep one.")
            [found[number]] = lines
        return found

    def _find_images(self) -> tuple[str, int]:
        """The likeliest delimiter with which a column names any of the images, and the column that does so best."""
        fitness = {delimiter: self._fitness(delimiter) for delimiter in ",;\t| "}
        likeliest, *others = sorted(fitness, key=fitness.__getitem__, reverse=True)
        for delimiter in (likeliest, *(other for other in others if fitness[other][1])):
            if (column := self._file_column(delimiter)) is not None:
                return delimiter, column
        return likeliest, 0

    def _file_column(self, delimiter: str) -> int | None:
        """Beside images called 0.png and 1.png, a column of classes names some too, but it names them many times."""
        hits: dict[int, list[str]] = defaultdict(list)
        for _, cells in self._split(delimiter):
            for column, text in enumerate(cells):
                if (base := _base(text)) in self._wanted:
                    hits[column].append(base)
        first_rows = (cells for _, cells in islice(self._split(delimiter), 5))
        headed = {column for cells in first_rows for column, text in enumerate(cells) if _key(text) in FILE_HEADERS}

        def rank(column: int) -> tuple[int, bool, int, int, int]:
            names = set(hits[column])
            return sum("." in name for name in names), column in headed, len(names), -len(hits[column]), -column

        return max(hits, key=rank, default=None)

    def _find_header(self) -> Row:
        """Among the rows above the first image: one with a usual name, or else a last one that is only words."""
        above = []
        for row in islice(self._split(self._delimiter), OPENING_ROWS):
            name = cell(row, self.file_column)
            if _base(name) in self._wanted or re.search(r"\w\.\w{3,4}$", name):
                break
            above += [row] if name and sum(map(bool, row[1])) > 1 else []
        usual = (row for row in above[:5] if self._known & set(map(_key, row[1])))
        worded = [row for row in above[:5] if all(whole_number(text) is None for text in row[1])]
        return next(usual, worded[-1] if worded and not self._free_text else (0, []))

    def _split(self, delimiter: str, text: str | None = None) -> Iterator[Row]:
        # Not StringIO, which would copy the text at four bytes a letter.
        lines = (line[0] for line in re.finditer(r".*\n|.+", self._text if text is None else text))
        rows: Iterable[Row]
        if delimiter == " ":
            rows = enumerate(map(self._at_spaces, lines), 1)
            yield from ((line, [each.strip().strip('"') for each in cells]) for line, cells in rows if cells)
            return
        if delimiter == "\t":
            rows = _at_tabs(self._text if text is None else text)
        else:
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=False)
            rows = ((reader.line_num, cells) for cells in reader)
        for line, cells in rows:
            if any(cells := [each.strip() for each in cells]):
                yield line, cells

    def _refuse_open_quotes(self) -> None:
        """A quotation mark that is not closed takes the following rows into its cell."""
        for line, cells in self._split(self._delimiter):
            inner = (each for text in cells for each in text.split("\n")[1:])
            if any(_base(part.strip('" ')) in self._wanted for each in inner for part in each.split(self._delimiter)):
                start = line - sum(text.count("\n") for text in cells)
                raise csv.Error(f"a cell from about line {start} on takes in the rows of other images")

    def _at_spaces(self, line: str) -> list[str]:
        """As in ImageNet's lists, where it is the name that may hold spaces. Beside a tab, any cell may."""
        if "\t" in line.strip():
            return re.split(r"\t+", line.strip())
        return line.split(None, 1) if self._free_text else line.rsplit(None, 1)

    def _fitness(self, delimiter: str) -> tuple[int, int]:
        """How many of the first rows split into a name and a whole number, and how many split at all."""
        try:
            opening = islice(self._split(delimiter, self._text[: 1 << 18]), OPENING_ROWS)
            rows = [cells for _, cells in opening if len(cells) > 1]
        except csv.Error:
            return 0, 0
        # 'a.jpg;3,0' splits at its comma too.
        clean = [cells for cells in rows if delimiter != "," or not re.search(r"[;\t|]\s*[0-9]+$", cells[0])]
        numbered = sum(any(whole_number(each) is not None for each in cells) for cells in clean)
        return 0 if self._free_text else numbered, len(rows)


def _at_tabs(text: str) -> Iterator[Row]:
    """Few programs quote in such a file, so a quotation mark is text unless a pair of them encloses a whole cell."""
    line, cells = 1, []
    for found in _TAB_CELL.finditer(text + "\n"):
        quoted, plain, end = found.groups()
        cells.append(plain if quoted is None else quoted.replace('""', '"'))
        line += (quoted or "").count("\n")
        if end == "\n":
            yield line, cells
            line, cells = line + 1, []


def cell(row: Row, column: int) -> str:
    return row[1][column] if column < len(row[1]) else ""


def _base(text: str) -> str:
    return "".join(parts(text)[-1:]).casefold()


def _key(header: str) -> str:
    return re.sub(r"[\W_]", "", header.casefold())
