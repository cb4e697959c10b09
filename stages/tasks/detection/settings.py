"""The keys and the metrics of `task: {type: detection}`."""

from typing import Annotated, Literal

from stages.lib.core.metrics import AGREEMENT, Metric
from stages.lib.core.settings import Expecting, KeyProblem, Limits
from stages.lib.core.task import Task
from stages.lib.core.values import Count, Fraction, Positive

MAP = Metric(name="map", title="mAP", needs_labels=True, in_summary=True)
MAP50 = Metric(name="map50", title="mAP50", needs_labels=True)
KEYS_OF_FORMAT = {"heads": ["anchors", "style", "scale_xy"], "detr": ["activation"]}


class DetectionTask(Task):
    """The outputs are boxes, each with a class and a score."""

    metrics = (MAP, MAP50, AGREEMENT)
    label_keys = ("label_offset", "category_ids")
    scoring_keys = ("score_threshold", "iou_threshold", "max_detections", "confident_threshold", "nms")

    format: Literal["yolov5", "yolov8", "heads", "detr", "boxes"] | None = None
    """The layout of the outputs."""
    anchors: list[list[float]] | None = None
    """For `heads`: widths and heights in pixels, as one flat list for each output."""
    style: Literal["v5", "v4"] = "v5"
    """For `heads`: how offsets and sizes are decoded."""
    score_threshold: Fraction = 0.01
    """The lowest score kept."""
    iou_threshold: Fraction = 0.6
    """The overlap at which NMS drops a box, within a class."""
    max_detections: Count = 100
    """The most boxes kept for an image."""
    confident_threshold: Fraction = 0.25
    """The score from which a float detection counts as the truth for `agreement`."""
    nms: bool | None = None
    """Whether to run NMS. Absent: yes, but not for `detr` and `boxes`."""
    box_frame: Annotated[list[Positive], Limits(min_length=2, max_length=2)] | None = None
    """The height and width that boxes are measured in. Absent: the input's, or [1, 1] for `detr`."""
    scale_xy: Positive | None = None
    """For `heads`: how many cells wide a centre's reach is (Darknet's `scale_x_y`). Absent: 2 for v5, 1 for v4."""
    activation: Literal["sigmoid", "softmax", "none"] = "sigmoid"
    """For `detr`: from logits to scores. With `softmax`, the last class means no object."""
    category_ids: Annotated[
        Literal["ranked", "direct"] | Annotated[list[int], Limits(min_length=1)],
        Expecting("`ranked`, `direct`, or a list with the category id of each class"),
    ] = "ranked"
    """For COCO labels: class i is the i-th smallest category id (`ranked`), the id i (`direct`), or a list's i-th."""

    def validate(self) -> None:
        super().validate()
        if not (self.format or self.function):
            raise KeyProblem("format", "detection needs a `format`: yolov5, yolov8, heads, detr or boxes.")
        if self.format and self.function:
            raise KeyProblem("format", "`function` does the decoding, so this would be ignored. Remove one.")
        for name, keys in KEYS_OF_FORMAT.items():
            if self.format != name and (idle := self.changed(*keys)):
                raise KeyProblem(idle[0], f"this applies only to `format: {name}`. Set that, or remove this key.")
        if self.format == "heads" and not (self.anchors and all(_are_pairs(each) for each in self.anchors)):
            raise KeyProblem(
                "anchors", "`heads` needs one list of anchors for each output: width, height, width, ... in pixels."
            )
        if isinstance(self.category_ids, list) and len(set(self.category_ids)) < len(self.category_ids):
            raise KeyProblem("category_ids", "two classes have the same category id.")


def _are_pairs(sizes: list[float]) -> bool:
    return len(sizes) > 0 and len(sizes) % 2 == 0 and min(sizes) > 0


TASK = DetectionTask
