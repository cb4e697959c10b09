"""The decoding in words, for an export's manifest."""

from collections.abc import Iterator

import numpy as np

from stages.lib.scoring.decoding import IF_LOGITS, TO_IMAGE, Arrays, Decoding, origin, shapes
from stages.lib.step.predictor import Decoded
from stages.tasks.detection import formats
from stages.tasks.detection.formats import (
    by_level,
    split_level,
    strides_for,
)
from stages.tasks.detection.results import Decoder
from stages.tasks.detection.settings import DetectionTask

BOX = "centre x, centre y, width, height"
BEST_CLASS = "A box has its best class, and that class's score"
CELLS = "by stride, then row, then column"


def steps(outputs: Arrays, decoding: Decoding[DetectionTask]) -> Iterator[str]:
    return box_steps(Decoder(decoding), outputs)


def box_steps(decoder: Decoder, outputs: Arrays, extra_meaning: str = "") -> Iterator[str]:
    """`extra_meaning` is that of the columns after the classes."""
    task, in_artifact = decoder.task, isinstance(outputs, Decoded)
    if in_artifact:
        yield "The body gives finished boxes, with scores and classes, so run no NMS. Its outputs' notes have the form."
    elif decoder.format == "function":
        more = f", with their {decoder.extra_name}" if decoder.extra_name else ""
        yield origin(outputs, decoder.decoding, f"boxes (left, top, right, bottom), scores and classes{more}")
    else:
        tables, extra = decoder.tables(decoder.decoding.chosen(outputs))
        yield from _layout(decoder, tables)
        if extra:
            yield f"Each box's last {extra} numbers are no classes, but {extra_meaning}."
    if not in_artifact and task.background_at != "none":
        yield f"The {task.background_at} class is the background, which no box has. The others keep their numbers."
    yield f"Keep the boxes whose score is at least {task.score_threshold}."
    if not in_artifact:
        x, y = decoder.to_pixels.tolist()
        scaling = f"Multiply x by {x:g} and y by {y:g}, for the input's pixels."
        yield "They are in the input's pixels." if x == y == 1 else scaling
        if task.runs_nms:
            yield f"Within each class, best first, drop a box whose IoU with a kept one is over {task.iou_threshold}."
        else:
            yield "Run no NMS."
    yield f"Keep the {task.max_detections} best."
    yield f"{TO_IMAGE} Clip each box to the image, and drop it if no area is left."


def _layout(decoder: Decoder, tables: Arrays) -> Iterator[str]:
    task, named = decoder.task, shapes(tables)
    if task.transposed:
        yield "First swap the output's last two axes. The shape in the next step is the one before that."
    if task.format in ("yolov5", "yolox"):
        rows = formats.without_raw_maps(tables)
        yield f"{shapes(rows)} has a row for each box: {BOX}, objectness, and a score for each class."
        if task.format == "yolox":
            strides = task.strides or strides_for(
                next(iter(rows.values())).shape[-1 if task.transposed else -2], decoder.size
            )
            yield f"The rows are the cells of grids with the strides {list(strides or ())}, {CELLS}."
            yield "The centre is (x + column, y + row) * stride, and the size is exp(width, height) * stride."
        yield f"{BEST_CLASS} times the objectness."
    elif task.format == "yolov8":
        yield f"{named} has a column for each box: {BOX}, and a score for each class. {BEST_CLASS}."
    elif task.format == "heads":
        yield from _heads(decoder, tables)
    elif task.format == "gfl":
        yield from _bins(decoder, tables)
    elif task.format == "ssd":
        yield f"{named} hold each box ({', '.join(formats.box_columns(task))}) and its score for each class."
        function = "sigmoid" if task.background_at == "none" else "softmax"
        yield f"If any score is under -0.5 or over 1.5, they are logits, so take their {function}. {BEST_CLASS}."
    elif task.format == "detr":
        yield f"{named} hold each query's box ({', '.join(task.columns) if task.columns else BOX}) and its logits."
        every = "Each pair of a query and a class is a box."
        yield {
            "softmax": f"Take the softmax of the logits. {BEST_CLASS}.",
            "sigmoid": f"The scores are the sigmoids of the logits. {every}",
            "none": f"The logits are scores already. {every}",
        }[task.activation]
    else:
        usual = "x0, y0, x1, y1" + (", score, class" if len(tables) == 1 else "")
        rest = " Scores and classes that are not in the row are the outputs with one number for each box."
        yield f"In {named}, a box's row starts with {', '.join(task.columns or [usual])}." + rest * (len(tables) > 1)


def _heads(decoder: Decoder, tables: Arrays) -> Iterator[str]:
    task = decoder.task
    for (name, value), anchors in zip(tables.items(), task.anchors or (), strict=True):
        yield f"{shapes({name: value})} is a grid for the anchors {anchors} (width, height, width, ... in pixels)."
    yield (
        "For each anchor in turn, a cell has x, y, width, height, objectness, and a logit for each class. "
        "The stride is the input's side over the grid's."
    )
    spread = task.centre_reach
    yield f"The centre is (sigmoid(x, y) * {spread:g} - {(spread - 1) / 2:g} + (column, row)) * stride."
    yield f"The size is {'(2 * sigmoid(width, height))^2' if task.style == 'v5' else 'exp(width, height)'} * anchor."
    yield "A box has its best class, and the score sigmoid(logit) * sigmoid(objectness)."


def _bins(decoder: Decoder, tables: Arrays) -> Iterator[str]:
    task = decoder.task
    for cells, level in by_level(tables, decoder.size, task.strides).items():
        strides = strides_for(cells, decoder.size) or task.strides or ()
        scores, distances = split_level(level, task)
        scores_first = np.shares_memory(scores[:1], next(iter(level.values()))[:1, :1])
        order = "scores first" if scores_first else "distances first"
        yield (
            f"{shapes({name: tables[name] for name in level})}: {cells} cells of the strides {list(strides)}, {CELLS}. "
            f"A cell has {scores.shape[1]} class scores, and {distances.shape[1] // 4} bins for each of left, top, "
            "right and bottom" + (f", {order}." if len(level) == 1 else ".")
        )
    yield f"{BEST_CLASS}. {IF_LOGITS}"
    yield "A side's distance is the mean bin number, from 0, under the softmax of its bins."
    yield f"Measure each from (column + {task.cell_offset}, row + {task.cell_offset}), and multiply by the stride."
