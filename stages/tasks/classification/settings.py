"""The keys and the metrics of `task: {type: classification}`."""

from stages.lib.declare.metrics import AGREEMENT, Metric
from stages.lib.declare.task import LabelColumn, Task

TOP1 = Metric(name="top1", title="Top-1", needs_labels=True, in_summary=True)
TOP5 = Metric(name="top5", title="Top-5", needs_labels=True)


class ClassificationTask(Task):
    """The output has one score for each class."""

    metrics = (TOP1, TOP5, AGREEMENT)
    label_keys = (*Task.label_keys, "label_column")

    label_column: LabelColumn = None
    """For CSV labels: the name of the classes' column, or its number from 1, where the file leaves a doubt."""


TASK = ClassificationTask
