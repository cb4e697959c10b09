"""Task `pose`, for boxes with keypoints: COCO's keypoint AP against labels, and against the float model."""

from typing import Any

import numpy as np

from stages.lib.samples.samples import Sample
from stages.lib.scoring.scorer import Scorer, Setup
from stages.tasks.detection.average_precision import Overlap
from stages.tasks.detection.boxes import Detections
from stages.tasks.detection.scorer import DetectionScorer, ImageDetections
from stages.tasks.detection.store import Shape
from stages.tasks.detection.tally import Objects
from stages.tasks.pose.decoder import COCO_KEYPOINTS, KeypointDecoder
from stages.tasks.pose.keypoints import USUAL_SIGMA, as_shape, drawn, keypoint_overlap, labelled_shapes, links
from stages.tasks.pose.one_object import OneObjectScorer
from stages.tasks.pose.settings import PoseTask

VISIBLE = 0.5


class PoseScorer(DetectionScorer):
    decoder_class = KeypointDecoder
    decoder: KeypointDecoder
    loosest_title = "keypoint AP50"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._points = self._strays = 0

    @property
    def _count(self) -> int:
        return self.decoder.task.keypoints or COCO_KEYPOINTS

    def overlaps(self) -> tuple[Overlap, Overlap]:
        return (keypoint_overlap(self.decoder.task, self._count),) * 2

    def shapes(self, found: Detections) -> list[Shape]:
        assert found.extra is not None
        points = found.extra.copy()
        points[..., 2] = points[..., 2] >= VISIBLE
        return [as_shape(each, box) for each, box in zip(points, found.boxes.tolist(), strict=True)]

    def true_shapes(self, sample: Sample) -> list[Shape]:
        assert self.setup.labels is not None
        return labelled_shapes(sample, self._count, self.setup.labels["path"])

    def record(self, measured: ImageDetections) -> None:
        super().record(measured)
        best = measured.on_input[:1]
        assert best.extra is not None
        for box, points in zip(best.boxes, best.extra, strict=True):
            visible = points[points[:, 2] >= VISIBLE, :2]
            self._points += len(visible)
            self._strays += int((np.abs(visible - (box[:2] + box[2:]) / 2) > box[2:] - box[:2]).any(axis=1).sum())

    def similarity(self, first: Objects, second: Objects) -> np.ndarray:
        own, other = first.found.extra, second.found.extra
        assert own is not None and other is not None
        areas = np.array([shape["area"] for shape in first.shapes]).reshape(-1, 1, 1)
        squares = np.square(own[:, None, :, :2] - other[None, :, :, :2], dtype=np.float64).sum(axis=3)
        return np.exp(-squares / (8 * USUAL_SIGMA**2 * areas + 1e-9)).mean(axis=2)

    def example(self, sample: Sample, measured: ImageDetections) -> dict[str, Any]:
        sides = {side: found.extra for side, found in self.shown(measured).items() if found.extra is not None}
        keypoints = {side: drawn(points, sample, VISIBLE) for side, points in sides.items()}
        return super().example(sample, measured) | {"keypoints": keypoints, "links": links(self._count)}

    def fault(self) -> str | None:
        if self._strays < self._points / 2:
            return super().fault()
        return super().fault() or (
            "The float model's keypoints are invisible, or lie far from their boxes. "
            "Check `task.keypoints` and `task.keypoint_columns`."
        )


def _scorer(setup: Setup) -> Scorer[Any]:
    assert isinstance(setup.task, PoseTask)
    return OneObjectScorer(setup) if setup.task.shows_one_object else PoseScorer(setup)


SCORER = _scorer
