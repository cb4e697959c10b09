"""From a detector's outputs to its final boxes on the source image, and to rows that can be compared."""

from dataclasses import replace

import numpy as np

from stages.lib.core.errors import UserError
from stages.lib.samples.samples import Sample
from stages.lib.scoring.outputs import Arrays
from stages.lib.scoring.scorer import Setup
from stages.tasks.detection import formats
from stages.tasks.detection.boxes import Detections, pair_up, suppress
from stages.tasks.detection.heads import heads
from stages.tasks.detection.settings import DetectionTask

ONE_ROW_PER_OBJECT = ("detr", "boxes")
_READERS = {"yolov5": formats.yolov5, "yolov8": formats.yolov8, "detr": formats.detr, "boxes": formats.boxes}


class Decoder:
    def __init__(self, setup: Setup) -> None:
        if setup.interface["image"] is None:
            raise UserError("A detection task needs a model with an image input. Set `preprocess.layout`.")
        self._setup = setup
        assert isinstance(setup.task, DetectionTask)
        self.task = setup.task
        self.format = self.task.format or "function"
        height, width = setup.interface["image"]["size"]
        self.most = self.task.max_detections
        self.size = height, width
        self.frame = self.task.box_frame or ((1, 1) if self.format == "detr" else self.size)
        self._to_pixels = np.array([width / self.frame[1], height / self.frame[0]] * 2, np.float32)

    def detect(self, outputs: Arrays) -> Detections:
        """In the pixels of the model's input, best first."""
        with np.errstate(all="ignore"):
            found = self.sound(self._read(outputs))
        found = replace(found, boxes=found.boxes * self._to_pixels)
        if self.format not in ONE_ROW_PER_OBJECT if self.task.nms is None else self.task.nms:
            found = suppress(found, self.task.iou_threshold)
        return found.best(self.most)

    def sound(self, found: Detections) -> Detections:
        """Those that reach the threshold, with numbers that are safe to compute with."""
        found = found[(found.scores >= self.task.score_threshold) & np.isfinite(found.boxes).all(axis=1)]
        return replace(found, boxes=found.boxes.clip(-1e9, 1e9), scores=found.scores.clip(max=1e9))

    def _read(self, outputs: Arrays) -> Detections:
        if self.format == "function":
            return formats.from_function(self._setup.call(outputs))
        if self.format == "heads":
            return heads(self._setup.chosen(outputs), self.task, self.size)
        return _READERS[self.format](self._setup.chosen(outputs), self.task)

    def matched(self, reference: Arrays, candidate: Arrays) -> tuple[Arrays, Arrays]:
        """The float model's confident rows, each beside the candidate's row for the same object.

        A TopK orders rows by score, so the least change of a score swaps them, and the last rows are arbitrary.
        """
        if self.format not in ONE_ROW_PER_OBJECT and not (self._setup.picks_rows and self.format == "function"):
            return reference, candidate
        expected, given = self._rows(reference), self._rows(candidate)
        confident = max(1, int((expected.scores >= self.task.confident_threshold).sum()))
        rows = np.argsort(-expected.scores, kind="stable")[: min(confident, self.most)]
        partners = pair_up(expected[rows], given)
        if self.format == "detr":
            names = [name for name in self._setup.names if reference[name].ndim == 3]
            return {n: reference[n][0, rows] for n in names}, {n: candidate[n][0, partners] for n in names}
        # A row with no partner is compared with zeros, which the index -1 finds at the end.
        boxes, scores = np.vstack([given.boxes, np.zeros(4)]), np.append(given.scores, 0)
        return (
            {"boxes": expected.boxes[rows], "scores": expected.scores[rows]},
            {"boxes": boxes[partners], "scores": scores[partners]},
        )

    def _rows(self, outputs: Arrays) -> Detections:
        with np.errstate(all="ignore"):
            if self.format == "detr":
                return formats.best_class(*formats.detr_queries(self._setup.chosen(outputs), self.task))
            return self._read(outputs)


def on_source(found: Detections, sample: Sample) -> Detections:
    """Undoes the resize, clips to the picture, and drops what lay wholly in the padding."""
    boxes = sample.geometry.to_source(found.boxes).astype(np.float32)
    return replace(found, boxes=boxes)[(boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])]
