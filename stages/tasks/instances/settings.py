"""The keys and the metrics of `task: {type: instances}`."""

from typing import Literal

from stages.lib.declare.metrics import AGREEMENT, Metric
from stages.tasks.detection.settings import MAP, MAP50, OPERATING_POINT, DetectionTask

MASK_MAP = Metric(name="mask_map", title="Mask AP", needs_labels=True, in_summary=True)


class InstancesTask(DetectionTask):
    """The outputs are boxes with mask coefficients, and the prototypes that those weigh."""

    metrics = (MASK_MAP, MAP, MAP50, AGREEMENT, *OPERATING_POINT)
    decodes_in_artifacts = False

    format: Literal["yolov5", "yolov8", "yolox", "heads", "boxes"] | None = None
    """The layout of the boxes. In each row, the mask coefficients come last."""


TASK = InstancesTask
