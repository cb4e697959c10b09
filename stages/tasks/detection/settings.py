"""The keys and the metrics of `task: {type: detection}`."""

from typing import Annotated, Any, ClassVar, Literal, get_args

from stages.lib.declare.metrics import AGREEMENT, THRESHOLD, Metric
from stages.lib.declare.settings import Count, Expecting, Fraction, KeyProblem, Limits, Positive, fields_of
from stages.lib.declare.task import Task, is_background

MAP = Metric(name="map", title="mAP", needs_labels=True, in_summary=True)
MAP50 = Metric(name="map50", title="mAP50", needs_labels=True)
PRECISION = Metric(name="precision", title="Precision", needs_labels=True, is_operating_point=True, in_report=False)
RECALL = Metric(name="recall", title="Recall", needs_labels=True, is_operating_point=True, in_report=False)
OPERATING_POINT = (PRECISION, RECALL, THRESHOLD)
FORMATS_OF_KEY = {
    **dict.fromkeys(("anchors", "style", "scale_xy"), ("heads",)),
    **dict.fromkeys(("bins", "scores_first", "cell_offset"), ("gfl",)),
    "activation": ("detr",),
    "transposed": ("yolov5", "yolov8", "yolox"),
    "strides": ("yolox", "gfl"),
    "columns": ("boxes", "detr", "ssd"),
}
BOX_COLUMNS = (["x0", "x1", "y0", "y1"], ["cx", "cy", "h", "w"], ["h", "w", "x0", "y0"])

Column = Literal["x0", "y0", "x1", "y1", "cx", "cy", "w", "h", "score", "class", "other"]
CategoryIds = Annotated[
    Literal["ranked", "direct"] | Annotated[list[int], Limits(min_length=1)],
    Expecting("`ranked`, `direct`, or a list with the category id of each class"),
]


class DetectionTask(Task):
    """The outputs are boxes, each with a class and a score."""

    metrics: ClassVar[tuple[Metric, ...]] = (MAP, MAP50, AGREEMENT, *OPERATING_POINT)
    label_keys: ClassVar[tuple[str, ...]] = (*Task.label_keys, "category_ids")
    scoring_keys: ClassVar[tuple[str, ...]] = (
        "score_threshold",
        "iou_threshold",
        "max_detections",
        "confident_threshold",
        "nms",
    )
    decodes_in_artifacts = True
    lowest_score_key = "score_threshold"
    one_more = (
        "If one is a background, set `task.background`. If the last is an angle: oriented boxes are not supported."
    )

    format: Literal["yolov5", "yolov8", "yolox", "gfl", "heads", "ssd", "detr", "boxes"] | None = None
    """The layout of the outputs."""
    background: Literal["first", "last", "none"] | None = None
    """The class that stands for no object, and is never a detection. Absent: the one that `classes` calls so, or else
    the first for `ssd`, the last for a `detr` with a softmax, and otherwise none."""
    anchors: list[list[float]] | None = None
    """For `heads`: widths and heights in pixels, as one flat list for each output."""
    style: Literal["v5", "v4"] = "v5"
    """For `heads`: how offsets and sizes are decoded."""
    score_threshold: Fraction = 0.01
    """The lowest score kept. With labels, an export takes the metric `threshold`, unless this is over 0.01."""
    iou_threshold: Fraction = 0.6
    """The overlap at which NMS drops a box, within a class."""
    max_detections: Count = 100
    """The most boxes kept for an image."""
    confident_threshold: Fraction = 0.25
    """The score from which a float detection counts as the truth for `agreement`."""
    nms: bool | None = None
    """Whether to run NMS. Absent: yes, but not for `detr` and `boxes`."""
    box_frame: Annotated[list[Positive], Limits(min_length=2, max_length=2)] | None = None
    """The height and width that boxes are measured in. Absent: the input's, or [1, 1] for `ssd` and `detr`."""
    scale_xy: Positive | None = None
    """For `heads`: how many cells wide a centre's reach is (Darknet's `scale_x_y`). Absent: 2 for v5, 1 for v4."""
    activation: Literal["sigmoid", "softmax", "none"] = "sigmoid"
    """For `detr`: from logits to scores."""
    columns: list[Column] | None = None
    """For `boxes`, `ssd` and `detr`: what each column of the boxes holds, such as [y0, x0, y1, x1, score, class]."""
    transposed: bool = False
    """For `yolov5`, `yolov8` and `yolox`: the output's last two axes are the other way round than usual."""
    strides: Annotated[list[Count], Limits(min_length=1)] | None = None
    """For `yolox` and `gfl`: the size of each grid's cells, in pixels. Absent: worked out from the number of rows."""
    bins: Count | None = None
    """For `gfl`: the number of bins for each side. Absent: 8, 16 or 17, whichever fits."""
    scores_first: bool | None = None
    """For `gfl`: whether the class scores come before the distances. Absent: only if they are probabilities."""
    cell_offset: Fraction = 0.5
    """For `gfl`: the point in a cell that distances are measured from. NanoDet-Plus has 0."""
    category_ids: CategoryIds = "ranked"
    """For COCO labels: class i is the i-th smallest category id (`ranked`), the id i (`direct`), or a list's i-th."""

    @property
    def background_at(self) -> str:
        if self.background:
            return self.background
        names = self.classes or [""]
        named = [place for place, name in (("first", names[0]), ("last", names[-1])) if is_background(name)]
        return next(
            iter(named), "first" if self.format == "ssd" else "last" if self.activation == "softmax" else "none"
        )

    def in_effect(self) -> dict[str, Any]:
        idle = tuple(key for key, formats in FORMATS_OF_KEY.items() if self.format not in formats)
        return self.to_json(without=idle) | {"background": self.background_at, "nms": self.runs_nms}

    def for_labels(self) -> dict[str, Any]:
        return super().for_labels() | {"background": self.background_at}

    def for_building(self) -> dict[str, Any] | None:
        return (keys := super().for_building()) and keys | {"background": self.background_at}

    @property
    def gives_final_boxes(self) -> bool:
        """Whether the format has one row for each object, as opposed to many candidates."""
        return self.format in ("detr", "boxes")

    @property
    def runs_nms(self) -> bool:
        return not self.gives_final_boxes if self.nms is None else self.nms

    @property
    def centre_reach(self) -> float:
        """`scale_xy`, or what the `style` has in its place."""
        return self.scale_xy or (2.0 if self.style == "v5" else 1.0)

    def validate(self) -> None:
        super().validate()
        if not (self.format or self.function):
            formats = get_args(get_args(fields_of(type(self))["format"].type)[0])
            raise KeyProblem("format", f"{self.type} needs a `format`: {', '.join(formats[:-1])} or {formats[-1]}.")
        if self.format and self.function:
            raise KeyProblem("format", "`function` does the decoding, so this would be ignored. Remove one.")
        for key, owners in FORMATS_OF_KEY.items():
            if self.format not in owners and self.changed(key):
                where = " or ".join(f"`format: {owner}`" for owner in owners)
                raise KeyProblem(key, f"this applies only to {where}. Set that, or remove this key.")
        if self.columns is not None:
            _check_columns(self.columns, is_box_alone=self.format != "boxes")
        if self.background == "last" and self.format in ("boxes", None) and not self.classes:
            raise KeyProblem("background", "the outputs do not show which class is the last. List them in `classes`.")
        if self.format == "heads" and not (self.anchors and all(_are_pairs(each) for each in self.anchors)):
            raise KeyProblem(
                "anchors", "`heads` needs one list of anchors for each output: width, height, width, ... in pixels."
            )
        check_category_ids(self.category_ids)


def check_category_ids(ids: str | list[int]) -> None:
    if isinstance(ids, list) and len(set(ids)) < len(ids):
        raise KeyProblem("category_ids", "two classes have the same category id.")


def _check_columns(columns: list[Column], is_box_alone: bool) -> None:
    box = sorted(name for name in columns if name not in ("score", "class", "other"))
    if box not in BOX_COLUMNS or columns.count("score") > 1 or columns.count("class") > 1:
        raise KeyProblem(
            "columns", "name each column once. A box is x0, y0, x1 and y1; or cx, cy, w and h; or x0, y0, w and h."
        )
    if is_box_alone and len(columns) > 4:
        raise KeyProblem("columns", "with `format: ssd` or `detr`, name only the four columns of the box.")


def _are_pairs(sizes: list[float]) -> bool:
    return len(sizes) > 0 and len(sizes) % 2 == 0 and min(sizes) > 0


TASK = DetectionTask
