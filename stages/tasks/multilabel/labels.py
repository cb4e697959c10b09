"""A labelled sample gains `tags`, the indices of its classes.

A CSV file has a column of 0 and 1 for each tag, or one column that lists an image's tags, in one row or in several.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from stages.lib.declare.errors import UserError, listing
from stages.lib.labels.classes import ClassNumbers, folded
from stages.lib.labels.common import Labels, Sample, Source, whole_number
from stages.lib.labels.table import Row, Table, cell
from stages.lib.samples.ignored import Ignored
from stages.tasks.classification.labels import CLASS_HEADERS, SPLITS
from stages.tasks.multilabel.settings import MultilabelTask

KEY = "tags"
FORMATS = ("csv",)
HEADERS = ("tags", "tag", "classes", "categories", *CLASS_HEADERS)
# Spreadsheets write a tick box as a word, in their own language, and CelebA writes -1 for a tag that is absent.
WORDS = dict.fromkeys(("true", "yes", "x", "wahr", "vrai"), True) | dict.fromkeys(
    ("false", "no", "falsch", "faux"), False
)
NUMBERS: dict[int | None, bool] = {1: True, 0: False, -1: False}


def read(format: str, path: Path, task: MultilabelTask, root: Path, samples: list[Sample], ignored: Ignored) -> Labels:
    table = Table(Source(format, path, task, root, samples, ignored), HEADERS)
    others = [c for c in table.other_columns() if not {cell(row, c).casefold() for row in table.rows} <= SPLITS]
    listed = [table.stated(task.label_column)] if task.label_column is not None else table.named(HEADERS)[:1]
    named = {*map(folded, task.names)}
    flags = [
        column
        for column in others
        if folded(cell((0, table.header), column)) in named or _are_flags(cell(row, column) for row in table.rows)
    ]
    if flags and not listed:
        # A tag that no image of the holdout has may be blank all the way down.
        last = max(flags[-1], len(table.header) - 1)
        blank = [c for c in range(table.file_column + 1, last + 1) if not any(cell(row, c) for row in table.rows)]
        labels = _from_flags(table, sorted({*flags, *(c for c in blank if cell((0, table.header), c))}), task)
    elif len(listed or others) > 1:
        raise table.in_doubt(others)
    else:
        labels = _from_lists(table, (listed or others or [table.file_column + 1])[0], task)
    if not any(labels.by_sample.values()):
        raise UserError(f"{path} has no tag on any of the holdout's images.")
    return labels


def _flag(text: str) -> bool | None:
    return WORDS.get(text.casefold(), NUMBERS.get(whole_number(text or "0")))


def _are_flags(texts: Iterable[str]) -> bool:
    """In most rows, that is. The reader names those in which they are not."""
    flags = [_flag(text) is not None for text in texts]
    return sum(flags) > len(flags) / 2


def _from_flags(table: Table, columns: list[int], task: MultilabelTask) -> Labels:
    table.announce(f"{len(columns)} column(s) of 0 and 1, from {table.title(columns[0])}")
    numbers = ClassNumbers(task, table.names_of(columns))

    def tags(row: Row) -> tuple[int, ...]:
        where, flags = f"{table.path}:{row[0]}", [_flag(cell(row, column)) for column in columns]
        if None in flags:
            column = columns[flags.index(None)]
            raise UserError(f"{where}: expected 0 or 1 in {table.title(column)}, not {cell(row, column)[:40]!r}.")
        return tuple(sorted(numbers.of_number(place, where) for place, flag in enumerate(flags) if flag))

    present = {numbers.of_number(place, str(table.path)) for place in range(len(columns))}
    if numbers.by_name and (absent := [name for index, name in numbers.names.items() if index not in present]):
        raise UserError(
            f"{table.path} has no column for the model's tags {listing(map(repr, absent))}, so they cannot be scored. "
            "If no image has them, add columns of zeros."
        )
    ranked = None if numbers.by_name else len(columns) + task.label_offset
    return Labels({index: list(each) for index, each in table.labels(tags, "tags").items()}, numbers.names, ranked)


def _from_lists(table: Table, column: int, task: MultilabelTask) -> Labels:
    """A name may hold spaces if some cell parts its names in another way, or if the model has that name."""
    table.announce(table.title(column))
    at_spaces = not any(re.search(r"[,;|]", cell(row, column)) for row in table.all_rows())

    def names(row: Row) -> list[str]:
        if table.header and any(row[1][len(table.header) :]):
            raise UserError(f"{table.path}:{row[0]}: this row is longer than the header. Put its tags in quotes.")
        text = cell(row, column).strip("[]")
        parts = text.split() if at_spaces and text not in task.names else re.split(r"[,;|]", text)
        return [name for part in parts if (name := part.strip(" '\""))]

    numbers = ClassNumbers(task, used=(name for row in table.all_rows() for name in names(row)))
    found = {
        index: sorted({numbers.of_name(name, f"{table.path}:{row[0]}") for row in rows for name in names(row)})
        for index, rows in table.by_sample.items()
    }
    return Labels(found, numbers.names, numbers.ranked)
