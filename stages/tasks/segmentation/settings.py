"""The keys and the metrics of `task: {type: segmentation}`."""

from typing import Annotated

from stages.lib.declare.metrics import AGREEMENT, Metric
from stages.lib.declare.settings import Fraction, Limits
from stages.lib.declare.task import Task
from stages.tasks.detection.settings import CategoryIds, check_category_ids

MIOU = Metric(name="miou", title="mIoU", needs_labels=True, in_summary=True)


class SegmentationTask(Task):
    """The output is a map for each class, one map of probabilities, or one map of class indices."""

    metrics = (MIOU, AGREEMENT)
    label_keys = (*Task.label_keys, "category_ids", "ignore_index")
    scoring_keys = ("threshold",)

    threshold: Fraction = 0.5
    """For one map of probabilities: the value above which a pixel is class 1."""
    category_ids: CategoryIds = "ranked"
    """For COCO labels: as for detection, but class 0 is the background, so `ranked` and a list start at class 1."""
    ignore_index: Annotated[int, Limits(ge=0)] | None = 255
    """For PNG masks: the value of the pixels that are not scored."""

    def validate(self) -> None:
        super().validate()
        check_category_ids(self.category_ids)


TASK = SegmentationTask
