"""The formats with a row for each candidate box. Boxes stay in the units that the model writes.

`extra` is the number of columns after the classes, which hold keypoints or mask coefficients.
"""

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.scoring.maps import sigmoid
from stages.lib.scoring.outputs import Arrays, only_output, shapes
from stages.tasks.detection.boxes import Detections, corners, corners_by_name
from stages.tasks.detection.grids import cells_for
from stages.tasks.detection.settings import DetectionTask

# More numbers a row than any detector has classes: the output is the other way round.
MAX_ROW_LENGTH = 1300


def yolov5(outputs: Arrays, task: DetectionTask, size: tuple[int, int], extra: int) -> Detections:
    # Older exports also give the raw maps that the rows were decoded from.
    outputs = {name: value for name, value in outputs.items() if value.ndim != 5} or outputs
    rows = rows_of(outputs, task, 5, extra)
    return with_objectness(rows[rows[:, 4] >= task.score_threshold], extra)


def yolox(outputs: Arrays, task: DetectionTask, size: tuple[int, int], extra: int) -> Detections:
    rows = rows_of(outputs, task, 5, extra)
    kept = rows[:, 4] >= task.score_threshold
    rows, cells = rows[kept], cells_for(len(rows), size, task.strides)[kept]
    rows[:, :2] = (rows[:, :2] + cells[:, :2]) * cells[:, 2:]
    rows[:, 2:4] = np.exp(rows[:, 2:4].clip(max=20)) * cells[:, 2:]
    return with_objectness(rows, extra)


def yolov8(outputs: Arrays, task: DetectionTask, size: tuple[int, int], extra: int) -> Detections:
    rows = rows_of(outputs, task, 4, extra)
    end = rows.shape[1] - extra
    rows = rows[rows[:, 4:end].max(axis=1) >= task.score_threshold]
    return best_class(corners(rows), rows[:, 4:end], rows[:, end:])


def rows_of(outputs: Arrays, task: DetectionTask, leading: int, extra: int) -> np.ndarray:
    format = task.format
    value = only_output(outputs, f"Format {format}")
    rows = value[0] if value.ndim == 3 else value
    rows = rows.T if (format == "yolov8") != task.transposed else rows
    turned = rows.ndim == 2 and rows.shape[1] > max(MAX_ROW_LENGTH, len(rows))
    if rows.ndim != 2 or rows.shape[1] <= leading + extra or turned:
        columns = f"{leading} + classes" + (f" + {extra}" if extra else "")
        expected, other = (f"{columns}, boxes", "yolov5") if format == "yolov8" else (f"boxes, {columns}", "yolov8")
        hint = (
            f"That looks like `task.format: {other}`, or else set `task.transposed`."
            if turned
            else "Check `task.format`."
        )
        raise UserError(f"Format {format} expects [1, {expected}], and the output is {shapes(outputs)}. {hint}")
    return rows.astype(np.float32, copy=False)


def with_objectness(rows: np.ndarray, extra: int) -> Detections:
    end = rows.shape[1] - extra
    return best_class(corners(rows), rows[:, 5:end] * rows[:, 4:5], rows[:, end:])


def best_class(boxes: np.ndarray, scores: np.ndarray, extra: np.ndarray | None = None) -> Detections:
    return Detections(boxes, scores.max(axis=1), scores.argmax(axis=1), scores.shape[1], extra)


def detr_names(outputs: Arrays, task: DetectionTask) -> tuple[str, str]:
    """The outputs that hold the logits and the boxes."""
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
    return names[0], four[0]


def detr_queries(outputs: Arrays, task: DetectionTask) -> tuple[np.ndarray, np.ndarray]:
    """Each query's box, and its score for each class."""
    logits, boxes = (outputs[name][0].astype(np.float32, copy=False) for name in detr_names(outputs, task))
    boxes = corners_by_name(boxes, task.columns) if task.columns else corners(boxes)
    if task.activation == "softmax":
        return boxes, softmax(logits)[:, :-1]
    return boxes, sigmoid(logits) if task.activation == "sigmoid" else logits


def detr(outputs: Arrays, task: DetectionTask, size: tuple[int, int], extra: int) -> Detections:
    boxes, scores = detr_queries(outputs, task)
    if task.activation == "softmax":
        return best_class(boxes, scores)
    queries, labels = np.nonzero(scores >= task.score_threshold)
    return Detections(boxes[queries], scores[queries, labels], labels, scores.shape[1])


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)
