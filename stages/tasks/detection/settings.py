"""A model's `task`."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from stages.lib.core.settings import Count, Fraction, Function, KeyProblem, Section, expecting

Positive = Annotated[float, Field(gt=0)]

ONLY_WITH = {
    ("type", "image"): ["range"],
    ("type", "detection"): [
        *("format", "score_threshold", "iou_threshold", "max_detections", "confident_threshold"),
        *("nms", "box_frame", "category_ids"),
    ],
    ("format", "heads"): ["anchors", "style", "scale_xy"],
    ("format", "detr"): ["activation"],
}


class Task(Section):
    type: Literal["tensors", "classification", "detection", "image"] = "tensors"
    """`tensors` compares the raw outputs only."""
    outputs: list[str] | None = None
    """The outputs to decode, where the graph leaves a doubt."""
    function: Function | None = None
    """`FILE.py:NAME`: your own decoder."""
    range: Annotated[list[float], Field(min_length=2, max_length=2)] = Field(default=[0.0, 1.0])
    """For `image`: the output's values for black and white."""
    format: Literal["yolov5", "yolov8", "heads", "detr", "boxes"] | None = None
    """For `detection`: the layout of the outputs."""
    anchors: list[list[float]] | None = None
    """For `heads`: widths and heights in pixels, a flat list an output."""
    style: Literal["v5", "v4"] = "v5"
    """For `heads`: how offsets and sizes are decoded."""
    score_threshold: Fraction = 0.01
    """For `detection`: the lowest score kept."""
    iou_threshold: Fraction = 0.6
    """For `detection`: the overlap at which NMS drops a box, within a class."""
    max_detections: Count = 100
    """For `detection`: the most boxes kept for an image."""

    confident_threshold: Fraction = 0.25
    """For `detection`: the score from which a float detection counts as the truth for `agreement`."""
    nms: bool | None = None
    """For `detection`: whether to run NMS. Absent: yes, but not for `detr` and `boxes`."""
    box_frame: Annotated[list[Positive], Field(min_length=2, max_length=2)] | None = None
    """For `detection`: the height and width that boxes are measured in. Absent: the input's, or [1, 1] for `detr`."""
    scale_xy: Positive | None = None
    """For `heads`: how many cells wide a centre's reach is (Darknet's `scale_x_y`). Absent: 2 for v5, 1 for v4."""
    activation: Literal["sigmoid", "softmax", "none"] = "sigmoid"
    """For `detr`: from logits to scores. With `softmax`, the last class means no object."""
    category_ids: Annotated[
        Literal["ranked", "direct"] | Annotated[list[int], Field(min_length=1)],
        expecting("`ranked`, `direct`, or a list with the category id of each class"),
    ] = "ranked"
    """For COCO labels: class i is the i-th smallest category id (`ranked`), the id i (`direct`), or a list's i-th."""
    label_offset: int = 0
    """Added to each class of CSV, folder and YOLO labels: -1 if they count from 1, 1 for a background class."""

    @model_validator(mode="after")
    def _keys_fit_together(self) -> "Task":
        if self.type == "detection" and not (self.format or self.function):
            raise KeyProblem("format", "detection needs a `format`: yolov5, yolov8, heads, detr or boxes.")
        if self.format and self.function:
            raise KeyProblem("format", "`function` does the decoding, so this would be ignored. Remove one.")
        for (key, value), keys in ONLY_WITH.items():
            if getattr(self, key) != value and (idle := self.changed(*keys)):
                raise KeyProblem(idle[0], f"this applies only to `{key}: {value}`. Set that, or remove this key.")
        if self.range[0] >= self.range[1]:
            raise KeyProblem("range", "expected the value for black and then a higher one for white, such as [-1, 1].")
        if self.format == "heads" and not (self.anchors and all(_are_pairs(each) for each in self.anchors)):
            raise KeyProblem("anchors", "`heads` needs a list an output, of width, height, width, ... in pixels.")
        if self.outputs is not None and not 0 < len(set(self.outputs)) == len(self.outputs):
            raise KeyProblem("outputs", "name at least one output, and each only once.")
        if isinstance(self.category_ids, list) and len(set(self.category_ids)) < len(self.category_ids):
            raise KeyProblem("category_ids", "two classes have the same category id.")
        return self


def _are_pairs(sizes: list[float]) -> bool:
    return len(sizes) > 0 and len(sizes) % 2 == 0 and min(sizes) > 0
