"""A labelled sample gains `text`."""

from stages.lib.declare.errors import UserError
from stages.lib.labels.common import Labels, Source
from stages.lib.labels.table import Row, Table, cell
from stages.tasks.text.settings import TextTask

FORMATS = ("csv",)
HEADERS = ("text", "transcription", "words", "word", "label", "plate", "string")


def read(source: Source[TextTask]) -> Labels:
    table, task = Table(source, HEADERS, free_text=True), source.task
    if task.label_column is not None:
        column = table.stated(task.label_column)
    elif len(columns := table.named(HEADERS) or table.other_columns()) > 1:
        raise table.in_doubt(columns)
    else:
        [column] = columns or [table.file_column + 1]
    table.announce(table.title(column))

    def text(row: Row) -> str:
        if table.header and any(row[1][len(table.header) :]):
            raise UserError(f"{table.path}:{row[0]}: this row is longer than the header. Put its text in quotes.")
        return cell(row, column)

    texts = table.labels(text, "texts")
    if not any(texts.values()):
        raise UserError(f"{table.path} has no text in {table.title(column)} for any of the holdout's images.")
    return Labels(texts)
