"""A labelled sample gains `text`."""

from pathlib import Path

from stages.lib.declare.errors import UserError
from stages.lib.labels.common import Labels, Sample, Source
from stages.lib.labels.table import Row, Table, cell
from stages.lib.samples.ignored import Ignored
from stages.tasks.text.settings import TextTask

KEY = "text"
FORMATS = ("csv",)
HEADERS = ("text", "transcription", "words", "word", "label", "plate", "string")


def read(format: str, path: Path, task: TextTask, root: Path, samples: list[Sample], ignored: Ignored) -> Labels:
    source = Source(format, path, task, root, samples, ignored)
    table = Table(source, HEADERS, free_text=True)
    if task.label_column is not None:
        column = table.stated(task.label_column)
    elif len(columns := table.named(HEADERS) or table.other_columns()) > 1:
        raise table.in_doubt(columns)
    else:
        [column] = columns or [table.file_column + 1]
    table.announce(table.title(column))

    def text(row: Row) -> str:
        if table.header and any(row[1][len(table.header) :]):
            raise UserError(f"{path}:{row[0]}: this row is longer than the header. Put its text in quotes.")
        return cell(row, column)

    texts = table.labels(text, "texts")
    if not any(texts.values()):
        raise UserError(f"{path} has no text in {table.title(column)} for any of the holdout's images.")
    return Labels(texts)
