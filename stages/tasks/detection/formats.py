"""From the outputs of each `task.format` to boxes, before NMS and in the units that the model writes.

`yolov5`, `yolov8`, `yolox` and `ssd` have a row for each candidate box, and `detr` one for each query. `heads` is the
raw maps of an anchor-based YOLO, one for each stride. `gfl` has, for each cell, class scores and the distance to each
side of a box as a softmax over bins. `boxes`, like a user's function, gives one row for each object, with its score
and class. Classes keep the model's own numbers, so after a background that comes first they count from 1.

`extra` is the number of columns after the classes, which hold keypoints or mask coefficients.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.declare.task import ORIENTED, is_background
from stages.lib.scoring.decoding import Arrays, numbers, only_output, shapes
from stages.lib.scoring.maps import are_logits, are_probabilities, planes, sigmoid, softmax
from stages.tasks.detection.boxes import Detections, corners, corners_by_name
from stages.tasks.detection.settings import DetectionTask

# More numbers a row than any detector has classes: the output is the other way round.
MAX_ROW_LENGTH = 1300
USUAL_STRIDES = (2, 4, 8, 16, 32, 64, 128)
USUAL_BINS = (8, 16, 17)
DISTANCE_WORDS = ("dis", "box", "reg")
USUAL_COLUMNS = ("x0", "y0", "x1", "y1", "score", "class")


def yolov5(outputs: Arrays, task: DetectionTask, size: tuple[int, int], extra: int) -> Detections:
    rows = rows_of(without_raw_maps(outputs), task, 5, extra)
    return with_objectness(rows[rows[:, 4] >= task.score_threshold], task, extra)


def yolox(outputs: Arrays, task: DetectionTask, size: tuple[int, int], extra: int) -> Detections:
    rows = rows_of(outputs, task, 5, extra)
    kept = rows[:, 4] >= task.score_threshold
    rows, cells = rows[kept], cells_for(len(rows), size, task.strides)[kept]
    rows[:, :2] = (rows[:, :2] + cells[:, :2]) * cells[:, 2:]
    rows[:, 2:4] = np.exp(rows[:, 2:4].clip(max=20)) * cells[:, 2:]
    return with_objectness(rows, task, extra)


def yolov8(outputs: Arrays, task: DetectionTask, size: tuple[int, int], extra: int) -> Detections:
    rows = rows_of(outputs, task, 4, extra)
    end = rows.shape[1] - extra
    rows = rows[rows[:, 4:end].max(axis=1) >= task.score_threshold]
    return best_class(task, corners(rows), rows[:, 4:end], rows[:, end:])


def without_raw_maps(outputs: Arrays) -> Arrays:
    """Older YOLOv5 exports also give the maps that the rows were decoded from."""
    return {name: value for name, value in outputs.items() if value.ndim != 5} or outputs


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


def with_objectness(rows: np.ndarray, task: DetectionTask, extra: int) -> Detections:
    end = rows.shape[1] - extra
    return best_class(task, corners(rows), rows[:, 5:end] * rows[:, 4:5], rows[:, end:])


def object_columns(task: DetectionTask, count: int) -> range:
    """Those of the class scores that are not the background's."""
    columns = range(task.background_at == "first", count - (task.background_at == "last"))
    if not columns:
        raise UserError("The model has one class, so none is left beside the background. Set `task.background: none`.")
    return columns


def best_class(
    task: DetectionTask, boxes: np.ndarray, scores: np.ndarray, extra: np.ndarray | None = None
) -> Detections:
    columns = object_columns(task, scores.shape[1])
    scores = scores[:, columns.start : columns.stop]
    return Detections(boxes, scores.max(axis=1), scores.argmax(axis=1) + columns.start, columns.stop, extra)


def background_class(task: DetectionTask) -> int | None:
    """For rows that come with their class."""
    last = len(task.names) - any(map(is_background, task.names[-1:]))
    return {"first": 0, "last": last}.get(task.background_at)


def refuse_angles(outputs: Arrays, task: DetectionTask, extra: int) -> None:
    """For the float model's outputs. An angle follows the class scores, and leaves their range."""
    if task.format in ("yolov5", "yolov8", "yolox") and not extra:
        scores = rows_of(without_raw_maps(outputs), task, 4, 0)[:, 4:]
        if ends_in_angles(scores):
            raise UserError(
                f"The last number of each box in {shapes(outputs)} runs from {scores[:, -1].min():.3g} to "
                f"{scores[:, -1].max():.3g}, so it is an angle and no class score. {ORIENTED}"
            )


def ends_in_angles(scores: np.ndarray) -> bool:
    last = scores[:, -1]
    return not are_probabilities(last) and np.abs(last).max() <= 2 * np.pi and are_probabilities(scores[:, :-1])


def detr_names(outputs: Arrays, task: DetectionTask) -> tuple[str, str]:
    """The outputs that hold the logits and the boxes."""
    names = [name for name, value in outputs.items() if value.ndim == 3]
    four = [name for name in names if outputs[name].shape[2] == 4]
    if len(four) == 2:
        four = [name for name in four if "box" in name.casefold()] or (four[1:] if task.outputs else [])
    if len(names) != 2 or len(four) != 1 or outputs[names[0]].shape[1] != outputs[names[1]].shape[1]:
        raise UserError(
            f"Format {task.format} expects scores [1, N, classes] and boxes [1, N, 4], and the outputs are "
            f"{shapes(outputs)}. Check `task.format`, or name the two in `task.outputs`, scores first."
        )
    names.remove(four[0])
    return names[0], four[0]


def detr_queries(outputs: Arrays, task: DetectionTask) -> tuple[np.ndarray, np.ndarray]:
    """Each query's box, and its score for each class. An `ssd` has a row for each prior box in the same way."""
    logits, boxes = (outputs[name][0].astype(np.float32, copy=False) for name in detr_names(outputs, task))
    activation = activation_of(logits, task)
    scores = {"softmax": softmax, "sigmoid": sigmoid, "none": np.asarray}[activation](logits)  # type: ignore[operator]
    return corners_by_name(boxes, box_columns(task)), scores


def box_columns(task: DetectionTask) -> Sequence[str]:
    return task.columns or (USUAL_COLUMNS[:4] if task.format == "ssd" else ("cx", "cy", "w", "h"))


def activation_of(logits: np.ndarray, task: DetectionTask) -> str:
    if task.format != "ssd":
        return task.activation
    return "none" if not are_logits(logits) else "sigmoid" if task.background_at == "none" else "softmax"


def has_best_class(task: DetectionTask) -> bool:
    """Whether a row of `detr_queries` is one box. If not, it is a box for each class."""
    return task.format == "ssd" or task.activation == "softmax"


def detr(outputs: Arrays, task: DetectionTask, size: tuple[int, int], extra: int) -> Detections:
    boxes, scores = detr_queries(outputs, task)
    if has_best_class(task):
        return best_class(task, boxes, scores)
    columns = object_columns(task, scores.shape[1])
    queries, labels = np.nonzero(scores[:, columns.start : columns.stop] >= task.score_threshold)
    return Detections(boxes[queries], scores[queries, labels + columns.start], labels + columns.start, columns.stop)


@functools.cache
def strides_for(rows: int, size: tuple[int, int]) -> tuple[int, ...] | None:
    """The run of usual strides whose grids have this many cells in all."""
    count = len(USUAL_STRIDES)
    runs = (USUAL_STRIDES[start:stop] for start in range(count) for stop in range(start + 1, count + 1))
    return next((run for run in runs if sum(math.prod(grid_shape(size, each)) for each in run) == rows), None)


def grid_shape(size: tuple[int, int], stride: int) -> tuple[int, int]:
    return math.ceil(size[0] / stride), math.ceil(size[1] / stride)


def cells_for(rows: int, size: tuple[int, int], strides: list[int] | None) -> np.ndarray:
    """The column, the row and the stride of the cell behind each row of an output."""
    cells = grid_cells(size, tuple(strides or strides_for(rows, size) or ()))
    if len(cells) != rows:
        tried = f"the strides {strides} give {len(cells)}" if strides else "no usual strides give that many"
        raise UserError(
            f"The output has {rows} rows, and on an input of {size[0]} x {size[1]} {tried}. "
            "Check `task.format`, or set `task.strides`."
        )
    return cells


@functools.cache
def grid_cells(size: tuple[int, int], strides: tuple[int, ...]) -> np.ndarray:
    cells = [(x, y, stride) for stride in strides for y, x in np.ndindex(grid_shape(size, stride))]
    return np.array(cells, np.float32).reshape(-1, 3)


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
        spread = task.centre_reach
        stride = np.array([size[1] / cells.shape[2], size[0] / cells.shape[1]])
        centre = (squashed[:, :2] * spread - (spread - 1) / 2 + np.stack([column, row], axis=1)) * stride
        growth = np.square(squashed[:, 2:4] * 2) if task.style == "v5" else np.exp(raw[:, 2:4].clip(max=20))
        boxes.append(corners(np.concatenate([centre, growth * anchors[anchor]], axis=1, dtype=np.float32)))
        end = raw.shape[1] - extra
        scores.append(squashed[:, 5:end] * squashed[:, 4:5])
        extras.append(raw[:, end:])
    if len({each.shape[1] for each in scores}) > 1:
        raise UserError(f"With these `task.anchors`, the outputs {shapes(outputs)} differ in their number of classes.")
    return best_class(task, np.concatenate(boxes), np.concatenate(scores), np.concatenate(extras))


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


def gfl(outputs: Arrays, task: DetectionTask, size: tuple[int, int], extra: int) -> Detections:
    boxes, scores = [], []
    levels = by_level(outputs, size, task.strides)
    for count, tables in levels.items():
        class_scores, distances = split_level(tables, task)
        activate = sigmoid if are_logits(class_scores) else np.asarray
        kept = activate(class_scores.max(axis=1).astype(np.float32)) >= task.score_threshold
        cells = level_cells(count, size, task.strides)[kept]
        bins = distances.shape[1] // 4
        reach = softmax(distances[kept].astype(np.float32).reshape(-1, 4, bins)) @ np.arange(bins, dtype=np.float32)
        centres = cells[:, :2] + task.cell_offset
        boxes.append(np.concatenate([centres - reach[:, :2], centres + reach[:, 2:]], axis=1) * cells[:, 2:])
        scores.append(activate(class_scores[kept].astype(np.float32)))
    if len({each.shape[1] for each in scores}) > 1:
        raise _gfl_misfit(outputs)
    return best_class(task, np.concatenate(boxes), np.concatenate(scores))


def by_level(outputs: Arrays, size: tuple[int, int], strides: list[int] | None = None) -> dict[int, Arrays]:
    """Each output as a table with a row for each cell, grouped by the number of cells."""
    tables = {}
    for name, value in outputs.items():
        if value.ndim == 4 and (maps := planes(value, size)) is not None:
            tables[name] = maps.reshape(len(maps), -1).T
        elif value.ndim == 3:
            tables[name] = value[0]
        else:
            raise _gfl_misfit(outputs)
    flat = [name for name in tables if outputs[name].ndim == 3]

    def fitting(axis: int) -> tuple[int, int]:
        counts = [tables[name].shape[axis] for name in flat]
        return sum(_are_cells(count, size, strides) for count in counts), max(counts, default=0)

    is_turned = fitting(1) > fitting(0)
    levels: dict[int, Arrays] = defaultdict(dict)
    for name, table in tables.items():
        table = table.T if is_turned and name in flat else table
        levels[len(table)][name] = table
    return levels


def _are_cells(count: int, size: tuple[int, int], strides: list[int] | None) -> bool:
    if strides is None:
        return strides_for(count, size) is not None
    counts = [np.prod(grid_shape(size, stride)) for stride in strides]
    return count in (*counts, sum(counts))


def level_cells(count: int, size: tuple[int, int], strides: list[int] | None) -> np.ndarray:
    own = [stride for stride in strides or () if len(grid_cells(size, (stride,))) == count]
    return cells_for(count, size, own[:1] or strides)


def split_level(tables: Arrays, task: DetectionTask) -> tuple[np.ndarray, np.ndarray]:
    """One level's class scores and distances."""
    if len(tables) == 1:
        [table] = tables.values()
        scores_first = task.scores_first
        if scores_first is None:
            scores_first = are_logits(table[:, -16:]) and not are_logits(table[:, :1])
        width = 4 * (task.bins or (8 if scores_first else 16))
        if table.shape[1] <= width:
            raise _gfl_misfit(tables)
        return (table[:, :-width], table[:, -width:]) if scores_first else (table[:, width:], table[:, :width])
    if len(tables) == 3:
        # Rockchip's exports add the sum of the scores, as a last map of one channel.
        sums = [name for name, table in tables.items() if table.shape[1] == 1][-1:]
        tables = {name: table for name, table in tables.items() if name not in sums}
    widths = [4 * bins for bins in ([task.bins] if task.bins else USUAL_BINS)]
    fitting = [name for name, table in tables.items() if table.shape[1] in widths]
    named = [name for name in fitting if any(word in name.casefold() for word in DISTANCE_WORDS)]
    stated = [] if task.scores_first is None else fitting[-1:] if task.scores_first else fitting[:1]
    for distances in (fitting, stated, named):
        if len(tables) == 2 and len(distances) == 1:
            return next(table for name, table in tables.items() if name not in distances), tables[distances[0]]
    raise _gfl_misfit(tables)


def _gfl_misfit(outputs: Arrays) -> UserError:
    return UserError(
        "Format gfl expects class scores and 4 x `bins` distances for each cell, in one output or in two for each "
        f"stride, and cannot tell them apart in {shapes(outputs)}. "
        "Check `task.format`, or set `task.bins` and `task.scores_first`."
    )


def final_boxes(outputs: Arrays, task: DetectionTask, size: tuple[int, int], extra: int) -> Detections:
    rows, columns, parts = final_table(outputs, task, extra)
    rows = rows.astype(np.float32)
    found = decoded(corners_by_name(rows, columns), parts["score"], parts.get("class", np.zeros(len(rows))))
    return replace(found, extra=rows[:, len(columns) :])


def final_table(outputs: Arrays, task: DetectionTask, extra: int) -> tuple[np.ndarray, list[str], Arrays]:
    """Views of the outputs: the rows that hold the boxes, their columns' names, and the `score` and any `class`."""
    name, columns = _box_output(outputs, task, extra)
    rows = outputs[name].reshape(-1, len(columns) + extra)
    parts: Arrays = {role: rows[:, columns.index(role)] for role in ("class", "score") if role in columns}
    beside = {other: value for other, value in outputs.items() if other != name and value.size == len(rows)}
    parts |= _scores_and_classes(beside, [role for role in ("class", "score") if role not in parts], task)
    if "score" not in parts:
        raise _boxes_misfit(outputs, task, extra)
    return rows, columns, parts


def _box_output(outputs: Arrays, task: DetectionTask, extra: int) -> tuple[str, list[str]]:
    deepest = max(value.ndim for value in outputs.values())
    widths = [len(task.columns)] if task.columns else [6] if len(outputs) == 1 else [4, 5]
    for width in widths:
        names = [name for name, value in outputs.items() if value.shape[-1:] == (width + extra,)]
        if len(names := [name for name in names if outputs[name].ndim == deepest]) == 1:
            return names[0], list(task.columns or USUAL_COLUMNS[:width])
    raise _boxes_misfit(outputs, task, extra)


def _scores_and_classes(beside: Arrays, roles: list[str], task: DetectionTask) -> Arrays:
    """Empty where it is in doubt which output is which."""
    if len(beside) == 1 and roles:
        return {roles[-1]: next(iter(beside.values()))}
    by_type = [name for name, value in beside.items() if value.dtype.kind in "iu"]
    by_name = [name for name in beside if "label" in name.casefold() or "class" in name.casefold()]
    for classes in (by_type, by_name, list(beside)[:1] if task.outputs else []):
        if len(beside) == len(roles) == 2 and len(classes) == 1:
            return {"class" if name in classes else "score": value for name, value in beside.items()}
    if beside and roles == ["class"]:
        raise UserError(f"Any of the outputs {shapes(beside)} could hold the classes. Choose in `task.outputs`.")
    return {}


def _boxes_misfit(outputs: Arrays, task: DetectionTask, extra: int) -> UserError:
    expected = f"labels [1, N], boxes [1, N, {4 + extra}] and scores [1, N], or one output [1, N, {6 + extra}]"
    if task.columns:
        expected = f"one output [1, N, {len(task.columns) + extra}], and a score in it or in an output [1, N]"
    return UserError(
        f"Format boxes expects {expected}, and the outputs are {shapes(outputs)}. Check `task.format` and "
        "`task.columns`, or name the labels, the boxes and the scores in `task.outputs`, in that order."
    )


def from_function(result: Any, extra: str | None) -> Detections:
    """`extra` names a fourth array, which has one entry for each box."""
    keys = ["boxes", "scores", "labels", *filter(None, [extra])]
    if isinstance(result, Mapping):
        result = [result[key] for key in keys if key in result]
    if isinstance(result, tuple | list) and len(result) == len(keys):
        found, scores, labels, *more = (numbers(part) for part in result)
        fits = all(part.size == scores.size == 0 or (part.ndim == 3 and len(part) == scores.size) for part in more)
        if fits and found.size == 4 * scores.size == 4 * labels.size and (found.size == 0 or found.shape[-1] == 4):
            return replace(decoded(found, scores, labels), extra=more[0] if more else None)
    last = f", labels [N] and {extra} [N, ., .]" if extra else " and labels [N]"
    raise UserError(f"task.function must return boxes [N, 4], scores [N]{last}, as a tuple or a dict.")


def decoded(found: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> Detections:
    whole = np.nan_to_num(labels.astype(np.float64)).clip(-1, 2**31 - 1).round().astype(np.int64)
    return Detections(found.reshape(-1, 4).astype(np.float32), scores.ravel().astype(np.float32), whole.ravel())
