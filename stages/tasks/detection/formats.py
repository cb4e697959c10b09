"""Detectors' outputs to boxes, one function a format. Boxes stay in the units that the model writes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stages.lib.core.errors import UserError
from stages.lib.scoring.outputs import Arrays, numbers, only_output, shapes
from stages.tasks.detection.boxes import Detections, corners
from stages.tasks.detection.settings import DetectionTask

# More numbers a row than any detector has classes: the output is the other way round.
MAX_ROW_LENGTH = 1300


def sigmoid(value: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-value.clip(-80, 80)))


def yolov5(outputs: Arrays, task: DetectionTask) -> Detections:
    # Older exports also give the raw maps that the rows were decoded from.
    outputs = {name: value for name, value in outputs.items() if value.ndim != 5} or outputs
    rows = _table(outputs, "yolov5", "[1, boxes, 5 + classes]", least=6)
    rows = rows[rows[:, 4] >= task.score_threshold]
    return best_class(corners(rows), rows[:, 5:] * rows[:, 4:5])


def yolov8(outputs: Arrays, task: DetectionTask) -> Detections:
    rows = _table(outputs, "yolov8", "[1, 4 + classes, boxes]", least=5)
    rows = rows[rows[:, 4:].max(axis=1) >= task.score_threshold]
    return best_class(corners(rows), rows[:, 4:])


def _table(outputs: Arrays, format: str, expected: str, least: int) -> np.ndarray:
    value = only_output(outputs, f"Format {format}")
    rows = value[0] if value.ndim == 3 else value
    rows = rows.T if format == "yolov8" else rows
    turned = rows.ndim == 2 and rows.shape[1] > max(MAX_ROW_LENGTH, len(rows))
    if rows.ndim != 2 or rows.shape[1] < least or turned:
        other = "yolov8" if format == "yolov5" else "yolov5"
        hint = f"That looks like `task.format: {other}`." if turned else "Check `task.format`."
        raise UserError(f"Format {format} expects {expected}, and the output is {shapes(outputs)}. {hint}")
    return rows.astype(np.float32, copy=False)


def best_class(boxes: np.ndarray, scores: np.ndarray) -> Detections:
    return Detections(boxes, scores.max(axis=1), scores.argmax(axis=1), scores.shape[1])


def detr_queries(outputs: Arrays, task: DetectionTask) -> tuple[np.ndarray, np.ndarray]:
    """Each query's box, and its score for each class."""
    names = [name for name, value in outputs.items() if value.ndim == 3]
    four = [name for name in names if outputs[name].shape[2] == 4]
    if len(four) == 2:
        four = [name for name in four if "box" in name.casefold()] or (four[1:] if task.outputs else [])
    if len(names) != 2 or len(four) != 1 or outputs[names[0]].shape[1] != outputs[names[1]].shape[1]:
        raise UserError(
            f"Format detr expects logits [1, queries, classes] and boxes [1, queries, 4], and the outputs are "
            f"{shapes(outputs)}. Check `task.format`, or name the two in `task.outputs`, logits first."
        )
    names.remove(four[0])
    logits, boxes = (outputs[name][0].astype(np.float32, copy=False) for name in (names[0], four[0]))
    if task.activation == "softmax":
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        return corners(boxes), (powers / powers.sum(axis=1, keepdims=True))[:, :-1]
    return corners(boxes), sigmoid(logits) if task.activation == "sigmoid" else logits


def detr(outputs: Arrays, task: DetectionTask) -> Detections:
    boxes, scores = detr_queries(outputs, task)
    if task.activation == "softmax":
        return best_class(boxes, scores)
    queries, labels = np.nonzero(scores >= task.score_threshold)
    return Detections(boxes[queries], scores[queries, labels], labels, scores.shape[1])


def box_roles(outputs: Arrays, task: DetectionTask) -> tuple[str, str, str]:
    """The names of the labels, the boxes and the scores."""
    deepest = max(value.ndim for value in outputs.values())
    boxes = [name for name, value in outputs.items() if value.shape[-1:] == (4,) and value.ndim == deepest]
    if len(boxes) == 1:
        rest = [
            name for name, value in outputs.items() if value.size * 4 == outputs[boxes[0]].size and name != boxes[0]
        ]
        by_type = [name for name in rest if outputs[name].dtype.kind in "iu"]
        by_name = [name for name in rest if "label" in name.casefold() or "class" in name.casefold()]
        for labels in (by_type, by_name, rest[:1] if task.outputs else []):
            if len(rest) == 2 and len(labels) == 1:
                return labels[0], boxes[0], rest[1 - rest.index(labels[0])]
    raise UserError(
        f"Format boxes expects labels [1, N], boxes [1, N, 4] and scores [1, N], or one output [1, N, 6], and the "
        f"outputs are {shapes(outputs)}. Check `task.format`, or name the three in `task.outputs`, in that order."
    )


def boxes(outputs: Arrays, task: DetectionTask) -> Detections:
    first = next(iter(outputs.values()))
    if len(outputs) == 1 and first.shape[-1:] == (6,):
        rows = first.reshape(-1, 6)
        return decoded(rows[:, :4], rows[:, 4], rows[:, 5])
    labels, found, scores = (outputs[name] for name in box_roles(outputs, task))
    return decoded(found, scores, labels)


def from_function(result: Any) -> Detections:
    keys = ("boxes", "scores", "labels")
    if isinstance(result, Mapping):
        result = [result[key] for key in keys if key in result]
    if isinstance(result, tuple | list) and len(result) == 3:
        found, scores, labels = (numbers(part) for part in result)
        if found.size == 4 * scores.size == 4 * labels.size and (found.size == 0 or found.shape[-1] == 4):
            return decoded(found, scores, labels)
    raise UserError("task.function must return boxes [N, 4], scores [N] and labels [N], as a tuple or a dict.")


def decoded(found: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> Detections:
    whole = np.nan_to_num(labels.astype(np.float64)).clip(-1, 2**31 - 1).round().astype(np.int64)
    return Detections(found.reshape(-1, 4).astype(np.float32), scores.ravel().astype(np.float32), whole.ravel())
