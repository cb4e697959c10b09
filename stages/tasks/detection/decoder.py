"""From a detector's outputs to its final boxes on the source image."""

from dataclasses import replace
from typing import Any

import numpy as np

from stages.lib.samples.resize import Geometry
from stages.lib.scoring.decoding import Decoding
from stages.lib.scoring.outputs import Arrays
from stages.lib.step.predictor import Decoded
from stages.tasks.detection import formats
from stages.tasks.detection.boxes import Detections, suppress
from stages.tasks.detection.final_boxes import decoded, final_boxes, from_function
from stages.tasks.detection.gfl import gfl
from stages.tasks.detection.heads import heads
from stages.tasks.detection.settings import DetectionTask

ONE_ROW_PER_OBJECT = ("detr", "boxes")
READERS = {
    "yolov5": formats.yolov5,
    "yolov8": formats.yolov8,
    "yolox": formats.yolox,
    "gfl": gfl,
    "heads": heads,
    "detr": formats.detr,
    "boxes": final_boxes,
}


class Decoder:
    """A task whose boxes come with masks or keypoints has a subclass."""

    extra_name: str | None = None
    """What a user's function returns beside the boxes, the scores and the labels."""

    def __init__(self, decoding: Decoding) -> None:
        assert isinstance(decoding.task, DetectionTask)
        self.decoding, self.task, self.size = decoding, decoding.task, decoding.input_size
        self.format = self.task.format or "function"
        self.frame = self.task.box_frame or ((1, 1) if self.format == "detr" else self.size)
        self.to_pixels = np.array([self.size[1] / self.frame[1], self.size[0] / self.frame[0]], np.float32)

    def detect(self, outputs: Arrays) -> Detections:
        """In the pixels of the model's input, best first."""
        if isinstance(outputs, Decoded):
            found = decoded(outputs["boxes"], outputs["scores"], outputs["labels"])
            return self.above_threshold(found).best(self.task.max_detections)
        with np.errstate(all="ignore"):
            found = self.above_threshold(self.rows(outputs))
        found = replace(found, boxes=found.boxes * np.tile(self.to_pixels, 2))
        if self.format not in ONE_ROW_PER_OBJECT if self.task.nms is None else self.task.nms:
            # A box is dropped only by better ones, so if enough of the best remain, the others do not matter.
            few = found.best(4 * self.task.max_detections)
            kept = suppress(few, self.task.iou_threshold)
            is_enough = len(kept) >= self.task.max_detections or len(few) == len(found)
            found = kept if is_enough else suppress(found, self.task.iou_threshold)
        return found.best(self.task.max_detections)

    def above_threshold(self, found: Detections) -> Detections:
        """Also drops or clips the numbers that are not safe to compute with."""
        found = found[(found.scores >= self.task.score_threshold) & np.isfinite(found.boxes).all(axis=1)]
        return replace(found, boxes=found.boxes.clip(-1e9, 1e9), scores=found.scores.clip(max=1e9))

    def rows(self, outputs: Arrays) -> Detections:
        """Before NMS, in the model's own units."""
        if self.format == "function":
            return from_function(self.decoding.call(outputs), self.extra_name)
        tables, extra = self.tables(self.decoding.chosen(outputs))
        return READERS[self.format](tables, self.task, self.size, extra)

    def tables(self, outputs: Arrays) -> tuple[Arrays, int]:
        """The outputs that hold the boxes, and how many columns follow the classes."""
        return outputs, 0

    def on_source(self, found: Detections, outputs: Arrays, geometry: Geometry) -> Detections:
        """Undoes the resize, clips to the picture, and drops what lay wholly in the padding."""
        boxes = geometry.to_source(found.boxes).astype(np.float32)
        return replace(found, boxes=boxes)[(boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])]

    def described(self, found: Detections) -> list[dict[str, Any]]:
        """As JSON."""
        columns = found.boxes.astype(np.float64).round(3).tolist(), found.scores.tolist(), found.labels.tolist()
        return [
            {"box": box, "score": round(score, 6), "class": label, "name": self.decoding.class_name(label)}
            for box, score, label in zip(*columns, strict=True)
        ]

    def results(self, outputs: Arrays, geometry: Geometry) -> dict[str, Any]:
        return {"detections": self.described(self.on_source(self.detect(outputs), outputs, geometry))}
