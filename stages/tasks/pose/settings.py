"""The keys and the metrics of `task: {type: pose}`."""

from typing import Annotated, Any, Literal

from stages.lib.declare.metrics import AGREEMENT, Metric
from stages.lib.declare.settings import Count, KeyProblem, Limits, Positive
from stages.tasks.detection.settings import MAP, MAP50, OPERATING_POINT, DetectionTask

KEYPOINT_MAP = Metric(name="keypoint_map", title="Keypoint AP", needs_labels=True, in_summary=True)
ONE_OBJECT_FORMATS = ("heatmaps", "simcc", "coordinates")


class PoseTask(DetectionTask):
    """The outputs are keypoints, such as the joints of people or the landmarks of a face."""

    metrics = (KEYPOINT_MAP, MAP, MAP50, AGREEMENT, *OPERATING_POINT)
    decodes_in_artifacts = False
    label_keys = (*DetectionTask.label_keys, "box_scale")
    scoring_keys = (*DetectionTask.scoring_keys, "sigmas", "distance")

    format: Literal["yolov5", "yolov8", "yolox", "boxes", "heatmaps", "simcc", "coordinates"] | None = None  # type: ignore[assignment]
    """The layout of the outputs. The last three show one object; in the others, keypoints end each box's row."""
    keypoints: Count | None = None
    """How many keypoints an object has. Absent: 17 after a box, and otherwise as many as the output holds."""
    keypoint_columns: list[Literal["x", "y", "score", "other"]] | None = None
    """The numbers of one keypoint. Absent: [x, y, score] after a box, and x and y first for `coordinates`."""
    top_down: bool | None = None
    """Whether the model is given each labelled box as a crop. Absent: yes for the formats that show one object."""
    box_scale: Annotated[float, Limits(gt=0, le=4)] = 1.25
    """For `top_down`: how much each labelled box is widened."""
    sigmas: list[Positive] | None = None
    """COCO's tolerance for each keypoint. Absent: its own for 17 keypoints, and otherwise 0.05 for each."""
    distance: Positive = 0.02
    """For `agreement` on one object: how far a point may move, as a share of the input's longer side."""

    @property
    def shows_one_object(self) -> bool:
        return self.format in ONE_OBJECT_FORMATS or bool(self.top_down)

    @property
    def crops(self) -> bool:
        return self.shows_one_object if self.top_down is None else self.top_down

    def for_labels(self) -> dict[str, Any]:
        return super().for_labels() | {"format": None, "top_down": self.crops}

    def validate(self) -> None:
        super().validate()
        if self.top_down and self.format and self.format not in ONE_OBJECT_FORMATS:
            raise KeyProblem("top_down", f"`format: {self.format}` finds its own boxes. Remove this key.")
        columns = self.keypoint_columns
        if columns is not None and not (columns.count("x") == columns.count("y") == 1 >= columns.count("score")):
            raise KeyProblem("keypoint_columns", "name `x` and `y` once each, and `score` at most once.")


TASK = PoseTask
