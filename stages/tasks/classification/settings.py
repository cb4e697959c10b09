"""The keys and the metrics of `task: {type: classification}`."""

from stages.lib.core.metrics import AGREEMENT, Metric
from stages.lib.core.task import Task

TOP1 = Metric(name="top1", title="Top-1", needs_labels=True, in_summary=True)
TOP5 = Metric(name="top5", title="Top-5", needs_labels=True)


class ClassificationTask(Task):
    """The output has one score for each class."""

    metrics = (TOP1, TOP5, AGREEMENT)


TASK = ClassificationTask
