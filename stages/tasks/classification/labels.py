"""A labelled sample gains `label`, the index of its class.

That is the subfolder that it lies in, or what a CSV file gives: a column of indices or of names, or one-hot columns.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path

from stages.lib.declare.errors import UserError, listing
from stages.lib.labels.classes import ClassNumbers, folded
from stages.lib.labels.common import Labels, Sample, Source, whole_number
from stages.lib.labels.table import Row, Table, cell
from stages.lib.samples.ignored import Ignored, subfolders_of
from stages.lib.step.console import warn
from stages.tasks.classification.settings import ClassificationTask

KEY = "label"
FORMATS = ("csv", "folders")
INDEX_HEADERS = ("classindex", "classidx", "classid", "labelindex", "labelidx", "labelid", "categoryid")
CLASS_HEADERS = (*INDEX_HEADERS, "label", "labels", "class", "category", "target")
NAME_HEADERS = ("classname", "labelname", "categoryname", "name")
SPLITS = {"train", "training", "val", "valid", "validation", "test", ""}

Reader = Callable[[Row], int]


def read(
    format: str, path: Path, task: ClassificationTask, root: Path, samples: list[Sample], ignored: Ignored
) -> Labels:
    source = Source(format, path, task, root, samples, ignored)
    return _read_table(source) if format == "csv" else _read_folders(source)


def _read_folders(source: Source) -> Labels:
    """If the model has no names, folders that are named by numbers are those classes, and others count in order."""
    task, root, files = source.task, source.root, [Path(sample["path"]) for sample in source.samples]
    if not root.is_dir():
        root = Path(os.path.commonpath([file.parent.parent for file in files]))
    folders = [name for name in subfolders_of(root) if root / name not in source.ignored]
    homes = {number: file.relative_to(root).parts[0] for number, file in enumerate(files)}
    known = set(folders)
    homes = {number: home for number, home in homes.items() if home in known}
    if not homes:
        raise UserError(f"`labels: folders` needs one subfolder for each class, and the images lie directly in {root}.")
    numbers = ClassNumbers(task, dict(enumerate(folders)))
    if all(name.isascii() and name.isdigit() for name in folders):
        numbers = ClassNumbers(task)
    elif len(folders) == 1 and not (numbers.by_name and folded(folders[0]) in map(folded, task.names)):
        raise UserError(
            f"`labels: folders` needs one subfolder for each class, and {root} has only {folders[0]!r}. "
            "If the classes lie inside it, name that as the holdout."
        )
    ranked = len(folders) + task.label_offset if numbers.names and not numbers.by_name else None
    if ranked and (empty := [name for name in folders if not any((root / name).iterdir())]):
        warn(
            f"{root} has empty class folders: {listing(empty)}. DVC does not keep them, so a clone would number the "
            "classes differently. Put a file such as .keep in each."
        )
    indices = {number: numbers.of_name(home, str(root / home)) for number, home in homes.items()}
    return Labels(indices, numbers.names, ranked)


def _read_table(source: Source[ClassificationTask]) -> Labels:
    table, task, labels = Table(source, (*CLASS_HEADERS, *NAME_HEADERS)), source.task, Labels({})
    columns = _class_columns(table, task)
    if len(columns) > 1:
        table.announce(f"{len(columns)} one-hot columns, from {table.title(columns[0])}")
        read = _one_hot_reader(table, columns, task, labels)
    else:
        table.announce(table.title(columns[0]))
        read = (_index_reader if _is_numeric(table, columns[0]) else _name_reader)(table, columns[0], task, labels)
    labels.by_sample = table.labels(read, "classes")
    return labels


def _class_columns(table: Table, task: ClassificationTask) -> list[int]:
    """Several only if they are one-hot."""
    if task.label_column is not None:
        return [table.stated(task.label_column)]
    others = table.other_columns()
    named = [column for column in table.named(CLASS_HEADERS) if column in others]
    flags = [column for column in others if all(whole_number(cell(row, column)) in (0, 1) for row in table.rows)]
    if not named and _are_one_hot(table, flags) and (table.header or flags == others):
        if rivals := [column for column in others if column not in flags and _is_numeric(table, column)]:
            raise table.in_doubt([*rivals, *flags])
        return flags
    candidates = named or [c for c in others if not {cell(row, c).casefold() for row in table.rows} <= SPLITS]
    numeric = [column for column in candidates if _is_numeric(table, column)]
    if len(numeric) > 1 and len({tuple(cell(row, column) for row in table.rows) for column in numeric}) > 1:
        raise table.in_doubt(numeric)
    # Under an unknown header, a number is the class only if it stands alone, or goes with a name.
    words = [column for column in candidates if column not in numeric]
    if numeric and (named or not (table.header and words) or any(_go_together(table, numeric[0], c) for c in words)):
        return numeric[:1]
    if not named and not numeric:
        candidates = table.named(NAME_HEADERS)[:1] or candidates
    if len(candidates) > 1:
        raise table.in_doubt(candidates)
    return candidates or others[:1] or [table.file_column + 1]


def _go_together(table: Table, column: int, other: int) -> bool:
    pairs = {(cell(row, column), cell(row, other)) for row in table.rows}
    return all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True))


def _is_numeric(table: Table, column: int) -> bool:
    """A column with a typing error in it is still one of numbers, and the error is reported."""
    texts = [cell(row, column) for row in table.rows]
    return 2 * sum(bool(re.fullmatch(r"[-+\d.,]*(\d[eE][-+]?\d+)?", text)) for text in texts) >= len(texts)


def _are_one_hot(table: Table, columns: list[int]) -> bool:
    """In most rows, that is. The reader names those in which they are not."""
    return len(columns) > 1 and sum(len(_set_in(row, columns)) == 1 for row in table.rows) > 0.9 * len(table.rows)


def _set_in(row: Row, columns: list[int]) -> list[int]:
    return [column for column in columns if whole_number(cell(row, column))]


def _index_reader(table: Table, column: int, task: ClassificationTask, labels: Labels) -> Reader:
    worded = (other for other in table.named((*NAME_HEADERS, *CLASS_HEADERS)) if not _is_numeric(table, other))
    listed: dict[int, str] = {}
    if (names := next(worded, None)) is not None:
        for row in table.all_rows():
            if (index := whole_number(cell(row, column))) is not None and cell(row, names):
                listed.setdefault(index, cell(row, names))
    numbers = ClassNumbers(task, listed)
    labels.names = numbers.names
    # A model's classes may be called 0, 1, 10 and so on. Only a header then shows that a number is no name.
    are_names = not listed and column not in table.named(INDEX_HEADERS) and all(map(str.isdigit, task.names))

    def read(row: Row) -> int:
        where, number = f"{table.path}:{row[0]}", whole_number(cell(row, column))
        if number is None:
            raise UserError(
                f"{where}: expected a class index in {table.title(column)}, not {cell(row, column)[:40]!r}. "
                "Write the class's place among the model's outputs, in plain digits, counting from 0."
            )
        return numbers.of_name(str(number), where) if are_names else numbers.of_number(number, where)

    return read


def _name_reader(table: Table, column: int, task: ClassificationTask, labels: Labels) -> Reader:
    numbers = ClassNumbers(task, used=(cell(row, column) for row in table.all_rows()))
    labels.names, labels.ranked, labels.in_sorted_order = numbers.names, numbers.ranked, numbers.ranked is not None
    return lambda row: numbers.of_name(cell(row, column), f"{table.path}:{row[0]}")


def _one_hot_reader(table: Table, columns: list[int], task: ClassificationTask, labels: Labels) -> Reader:
    """The columns are in the model's order, unless `task.classes` gives another."""
    numbers = ClassNumbers(task, table.names_of(columns))
    labels.names, labels.ranked = numbers.names, None if numbers.by_name else len(columns) + task.label_offset

    def read(row: Row) -> int:
        where, ones = f"{table.path}:{row[0]}", _set_in(row, columns)
        if len(ones) != 1:
            hint = " For several tags on an image, set `task.type: multilabel`." * (len(ones) > 1)
            raise UserError(
                f"{where}: {len(ones)} of the one-hot columns are set, and an image needs exactly one.{hint}"
            )
        return numbers.of_number(columns.index(ones[0]), where)

    return read
