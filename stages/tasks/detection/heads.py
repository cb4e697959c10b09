"""Format `heads`: the raw maps of an anchor-based YOLO, one for each stride."""

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.scoring.maps import sigmoid
from stages.lib.scoring.outputs import Arrays, shapes
from stages.tasks.detection.boxes import Detections, corners
from stages.tasks.detection.formats import best_class
from stages.tasks.detection.settings import DetectionTask


def heads(outputs: Arrays, task: DetectionTask, size: tuple[int, int], extra: int) -> Detections:
    assert task.anchors is not None
    if len(outputs) != len(task.anchors):
        raise UserError(
            f"task.anchors has {len(task.anchors)} lists, and the outputs are {shapes(outputs)}. "
            "Give one list for each output, or choose the outputs in `task.outputs`."
        )
    boxes, scores, extras = [], [], []
    for (name, value), flat in zip(outputs.items(), task.anchors, strict=True):
        anchors = np.asarray(flat, np.float32).reshape(-1, 2)
        cells = anchor_cells(name, value, len(anchors), size, extra)
        anchor, row, column = np.nonzero(sigmoid(cells[..., 4].astype(np.float32)) >= task.score_threshold)
        raw = cells[anchor, row, column].astype(np.float32)
        squashed = sigmoid(raw)
        spread = task.scale_xy or (2.0 if task.style == "v5" else 1.0)
        stride = np.array([size[1] / cells.shape[2], size[0] / cells.shape[1]])
        centre = (squashed[:, :2] * spread - (spread - 1) / 2 + np.stack([column, row], axis=1)) * stride
        growth = np.square(squashed[:, 2:4] * 2) if task.style == "v5" else np.exp(raw[:, 2:4].clip(max=20))
        boxes.append(corners(np.concatenate([centre, growth * anchors[anchor]], axis=1, dtype=np.float32)))
        end = raw.shape[1] - extra
        scores.append(squashed[:, 5:end] * squashed[:, 4:5])
        extras.append(raw[:, end:])
    if len({each.shape[1] for each in scores}) > 1:
        raise UserError(f"With these `task.anchors`, the outputs {shapes(outputs)} differ in their number of classes.")
    return best_class(np.concatenate(boxes), np.concatenate(scores), np.concatenate(extras))


def anchor_cells(name: str, value: np.ndarray, anchors: int, size: tuple[int, int], extra: int) -> np.ndarray:
    """A view as (anchor, row, column, 5 + classes), from whichever layout has a grid of the input's proportions."""
    views = []
    if value.ndim == 4:
        _, first, second, third = value.shape
        if first % anchors == 0:
            views.append(value[0].reshape(anchors, -1, second, third).transpose(0, 2, 3, 1))
        if third % anchors == 0:
            views.append(value[0].reshape(first, second, anchors, -1).transpose(2, 0, 1, 3))
    elif value.ndim == 5:
        views = [view for view in (value[0], value[0].transpose(2, 0, 1, 3)) if len(view) == anchors]
    views = [view for view in views if view.shape[3] >= 6 + extra]
    if not views:
        raise UserError(
            f"Output {name} {list(value.shape)} is no map of {anchors} anchors, each with a box, an objectness and "
            "classes. Check `task.anchors` (width, height, width, ... in pixels) and `task.format`."
        )
    return min(views, key=lambda view: abs(np.log(view.shape[1] * size[1] / (view.shape[2] * size[0]))))
