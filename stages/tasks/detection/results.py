"""One image's result: {"detections": [{"box": [x0, y0, x1, y1], "score", "class", "name"}]}, best first."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stages.lib.samples.preprocessing import Geometry
from stages.lib.scoring.decoding import Arrays, Decoding, distance_of_keypoints
from stages.lib.scoring.maps import from_run_lengths
from stages.lib.step.predictor import Decoded
from stages.tasks.detection import formats
from stages.tasks.detection.boxes import Detections, iou, suppress
from stages.tasks.detection.formats import (
    decoded,
    final_boxes,
    from_function,
    gfl,
    heads,
)
from stages.tasks.detection.settings import DetectionTask

READERS = {
    "yolov5": formats.yolov5,
    "yolov8": formats.yolov8,
    "yolox": formats.yolox,
    "gfl": gfl,
    "heads": heads,
    "ssd": formats.detr,
    "detr": formats.detr,
    "boxes": final_boxes,
}
MOST_COMPARED = 20
FEWEST_PAIRS, MOST_PAIRED, PAIRED_IOU = 8, 100, 0.3
# Boxes that all move by this share of their size count as wholly wrong: they miss COCO's strictest IoU thresholds.
WHOLE_DRIFT = 0.1

Listed = Sequence[Mapping[str, Any]]


class Decoder:
    """From the outputs to the final boxes on the source image. Boxes with masks or keypoints have a subclass."""

    extra_name: str | None = None
    """What a user's function returns beside the boxes, the scores and the labels."""

    def __init__(self, decoding: Decoding[DetectionTask]) -> None:
        self.decoding, self.task, self.size = decoding, decoding.task, decoding.input_size
        self.format = self.task.format or "function"
        self.frame = self.task.box_frame or ((1, 1) if self.format in ("ssd", "detr") else self.size)
        self.to_pixels = np.array([self.size[1] / self.frame[1], self.size[0] / self.frame[0]], np.float32)

    def detect(self, outputs: Arrays) -> Detections:
        """In the pixels of the model's input, best first."""
        if isinstance(outputs, Decoded):
            found = decoded(outputs["boxes"], outputs["scores"], outputs["labels"])
            return self.above_threshold(found).best(self.task.max_detections)
        return self.select(self.candidates(outputs))

    def candidates(self, outputs: Arrays) -> Detections:
        with np.errstate(all="ignore"):
            found = self.above_threshold(self.rows(outputs))
        return found[found.labels != formats.background_class(self.task)] if found.classes is None else found

    def select(self, found: Detections) -> Detections:
        found = replace(found, boxes=found.boxes * np.tile(self.to_pixels, 2))
        if self.task.runs_nms:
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

    def confidence(self, outputs: Arrays) -> float:
        """Mostly the best score, and a little that of another class, so that a second class is put to the test too."""
        found = self.detect(outputs)
        return float(found.scores[:1].sum() + found.scores[found.labels != found.labels[:1]][:1].sum() / 4)


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding[DetectionTask]) -> dict[str, Any]:
    return Decoder(decoding).results(outputs, geometry)


def distance(expected: dict[str, Any], given: dict[str, Any]) -> float:
    """What either list has and the other lacks. Both come best first."""
    first, second = expected["detections"], given["detections"]
    if not (first and second):
        return float(bool(first or second))
    cut = max(first[0]["score"], second[0]["score"]) / 2
    return max(_missed(first, second, cut), _missed(second, first, cut), _drift(first, second))


def confidence(outputs: Arrays, decoding: Decoding[DetectionTask]) -> float:
    return Decoder(decoding).confidence(outputs)


def _missed(wanted: Listed, offered: Listed, cut: float) -> float:
    """A detection counts by how far its score is above `cut`, so one that rounding may drop counts little."""
    counted = [each for each in wanted[:MOST_COMPARED] if each["score"] > cut]
    if not counted:
        return 0.0
    overlaps = iou(*(np.array([each["box"] for each in side]) for side in (counted, offered)))
    misses = []
    for one, row in zip(counted, overlaps, strict=True):
        alike = row * [_same_answer(one, other) for other in offered]
        misses.append(1 - alike.max() * _same_shape(one, offered[int(alike.argmax())]))
    return float(np.average(misses, weights=[each["score"] - cut for each in counted]))


def _drift(expected: Listed, given: Listed) -> float:
    """How far the boxes have all moved or grown one way. Rounding moves each its own way, which leaves the median."""
    first, second = (np.array([each["box"] for each in side[:MOST_PAIRED]], float) for side in (expected, given))
    overlaps = iou(first, second)
    paired = overlaps.max(axis=1) > PAIRED_IOU
    if paired.sum() < FEWEST_PAIRS:
        return 0.0
    boxes, moves = first[paired], (second[overlaps.argmax(axis=1)] - first)[paired]
    shares = moves / np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    return min(1.0, float(np.abs(np.median(shares, axis=0)).max()) / WHOLE_DRIFT)


def _same_answer(one: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    low, high = sorted([one["score"], other["score"]])
    return float(max(low, 0) / high) if (one["class"], one["name"]) == (other["class"], other["name"]) else 0.0


def _same_shape(one: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    if "keypoints" in one:
        return 1 - distance_of_keypoints(one["keypoints"], other["keypoints"])
    if "mask" in one:
        first, second = from_run_lengths(one["mask"]), from_run_lengths(other["mask"])
        return (np.count_nonzero(first & second) + 1) / (np.count_nonzero(first | second) + 1)
    return 1.0
