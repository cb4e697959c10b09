"""The keys and the metrics of `task: {type: text}`."""

from typing import Annotated, Literal

from stages.lib.declare.metrics import AGREEMENT, Metric
from stages.lib.declare.settings import Limits
from stages.lib.declare.task import LabelColumn, Task

EXACT = Metric(name="exact", title="Exact", needs_labels=True, in_summary=True)
CER = Metric(name="cer", title="CER", needs_labels=True, lower_is_better=True)


class TextTask(Task):
    """The output has CTC scores: for each step along a line of text, one for each character and one for a blank."""

    metrics = (EXACT, CER, AGREEMENT)
    label_keys = (*Task.label_keys, "label_column")
    scoring_keys = ("ignore_case",)

    characters: Annotated[str, Limits(min_length=1)] | None = None
    """The model's characters in its order, without the blank. Labels need this, or `classes` for longer tokens."""
    blank: Literal["first", "last"] = "first"
    """Which of a step's scores is the blank's."""
    ignore_case: bool = False
    """Whether capital and small letters count as the same, against labels."""
    label_column: LabelColumn = None
    """The name of the labels' column, or its number from 1, where the file leaves a doubt."""

    @property
    def tokens(self) -> list[str]:
        return list(self.characters or self.classes or ())


TASK = TextTask
