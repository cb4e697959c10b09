"""A labelled sample gains `text`."""

from pathlib import Path

from stages.lib.declare.errors import UserError
from stages.lib.labels.common import Labels, Sample
from stages.lib.labels.table import Table, cell
from stages.lib.samples.ignored import Ignored
from stages.tasks.text.settings import TextTask

KEY = "text"
FORMATS = ("csv",)
HEADERS = ("text", "transcription", "words", "word", "label", "plate", "string")


def read(format: str, path: Path, task: TextTask, root: Path, samples: list[Sample], ignored: Ignored) -> Labels:
    table, labels = Table(path, root, samples, HEADERS, free_text=True), Labels({})
    if task.label_column is not None:
        column = table.stated(task.label_column)
    elif len(columns := table.named(HEADERS) or table.other_columns()) > 1:
        raise table.in_doubt(columns)
    else:
        [column] = columns or [table.file_column + 1]
    table.announce(table.title(column))
    for number, rows in table.by_sample.items():
        if table.header and any(rows[0][1][len(table.header) :]):
            raise UserError(
                f"{path}:{rows[0][0]}: this row is longer than the header. Put its text in quotation marks."
            )
        if len(texts := {cell(row, column): row for row in rows}) > 1:
            raise table.conflict(number, texts.values(), "texts")
        [labels.by_sample[number]] = texts
    if not any(labels.by_sample.values()):
        raise UserError(f"{path} has no text in {table.title(column)} for any of the holdout's images.")
    return labels
