"""The keys and the metrics of `task: {type: multilabel}`."""

from typing import Literal

from stages.lib.declare.metrics import AGREEMENT, Metric
from stages.lib.declare.settings import Fraction
from stages.lib.declare.task import LabelColumn, Task

F1 = Metric(name="f1", title="F1", needs_labels=True, in_summary=True)
LABEL_MAP = Metric(name="label_map", title="mAP of the tags", needs_labels=True)


class MultilabelTask(Task):
    """The output has an independent score for each tag, so an image may have several or none."""

    metrics = (F1, LABEL_MAP, AGREEMENT)
    label_keys = (*Task.label_keys, "label_column")
    scoring_keys = ("threshold",)
    lowest_score_key = "threshold"

    threshold: Fraction = 0.5
    """The score from which an image has a tag."""
    activation: Literal["sigmoid", "none"] | None = None
    """From the output to scores. Absent: a sigmoid, unless all its values lie from 0 to 1."""
    label_column: LabelColumn = None
    """For CSV labels that list each image's tags in one column: its name, or its number from 1."""


TASK = MultilabelTask
