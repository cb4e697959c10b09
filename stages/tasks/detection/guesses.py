"""Whether a model's outputs are boxes, and in which format. What a column or a map holds shows in its values."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.declare.task import ORIENTED
from stages.lib.scoring.evidence import IMAGENET, Evidence, Reading, Support, Unsupported, correlation
from stages.lib.scoring.maps import are_probabilities, sigmoid, softmax
from stages.tasks.detection.formats import (
    USUAL_COLUMNS,
    anchor_cells,
    by_level,
    ends_in_angles,
    gfl,
    object_columns,
    split_level,
    strides_for,
    without_raw_maps,
)
from stages.tasks.detection.results import confidence
from stages.tasks.detection.settings import DetectionTask

LETTERBOX = {"resize": "letterbox"}
TOP_LEFT = {"resize": "letterbox", "align": "top-left"}
RESIZES = {"resize": "stretch"}, LETTERBOX, TOP_LEFT
CORNERS, CENTRE = ["x0", "y0", "x1", "y1"], ["cx", "cy", "w", "h"]
# COCO's 80 categories have ids up to 90, and some models have a class for each id.
IDS_OF_COUNT: dict[int, Any] = {90: list(range(1, 91)), 91: "direct"}
# No model of the DETR family has more queries than this. A model with more rows needs NMS.
MOST_QUERIES = 1000
# In cells.
LARGEST_OFFSET = 50
MOST_ROWS, WIDEST = 1000, 7
# By the number of maps, finest first.
ANCHORS = {
    3: {
        "YOLOv3 and YOLOv5": [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]],
        "YOLOv4 and YOLOv7": [[12, 16, 19, 36, 40, 28], [36, 75, 76, 55, 72, 146], [142, 110, 192, 243, 459, 401]],
    },
    2: {"YOLOv3-tiny": [[10, 14, 23, 27, 37, 58], [81, 82, 135, 169, 344, 319]]},
}
NANODET = {"color": "bgr", "mean": IMAGENET["mean"][::-1], "std": IMAGENET["std"][::-1]}
# Nearly every cell is background, so the typical logit of a score lies below this.
BACKGROUND = -2
IN_ORDER = 0.4

certainty = confidence


def guesses(evidence: Evidence) -> Iterator[Reading]:
    if evidence.stated("task") == "obb" or any(map(_are_oriented, tables(evidence))):
        raise Unsupported(f"each of the model's boxes has an angle. {ORIENTED}")
    found = [*rows_with(evidence, 0), *queries(evidence), *distance_maps(evidence), *anchor_maps(evidence, 0)]
    return as_task(found, "detection", evidence.stated("task") == "detect")


def _are_oriented(table: tuple[np.ndarray, bool]) -> bool:
    rows = table[0]
    return len(rows) > rows.shape[1] and ends_in_angles(rows[:, 4:]) and rows[:, 2:4].min() >= 0


def rows_with(evidence: Evidence, extra: int) -> list[Reading]:
    """The formats with a row for each box, where `extra` further columns end each row."""
    return list(final_rows(evidence, extra)) or list(candidate_rows(evidence, extra))


def as_task(readings: list[Reading], task_type: str, is_stated: bool, **keys: object) -> Iterator[Reading]:
    for reading in readings:
        typed = replace(reading, task={"type": task_type, **reading.task, **keys})
        if is_stated and reading.support == max(each.support for each in readings) > Support.POSSIBLE:
            typed = replace(typed, support=Support.STATED, why=f"the model's metadata names the task, and {typed.why}")
        yield typed


def reading(task: dict[str, Any], support: Support, why: str, preprocess: dict[str, Any], **notes: str) -> Reading:
    return Reading(task, support, why, preprocess, RESIZES, notes)


def box_frame(boxes: np.ndarray) -> dict[str, Any]:
    return {"box_frame": [1, 1]} if np.quantile(np.abs(boxes), 0.9) <= 1.5 else {}


def box_orders(boxes: np.ndarray) -> Iterator[list[str]]:
    """The orders of four columns that these boxes allow, the most usual first."""
    if (boxes[:, 2:] >= boxes[:, :2]).all(axis=1).mean() > 0.97:
        yield from (CORNERS, ["y0", "x0", "y1", "x1"])
    if (boxes[:, 1::2] >= boxes[:, ::2]).all(axis=1).mean() > 0.97:
        yield ["x0", "x1", "y0", "y1"]
    if (boxes[:, 2:] >= 0).mean() > 0.97:
        hangs_over = (boxes[:, :2] < 0.4 * boxes[:, 2:]).any(axis=1).mean() > 0.1
        yield from (CENTRE, ["x0", "y0", "w", "h"])[:: -1 if hangs_over else 1]


def tables(evidence: Evidence) -> Iterator[tuple[np.ndarray, bool]]:
    """The rows of all the runs, and whether the output has them along its last axis. Either way may be right."""
    names = list(without_raw_maps(evidence.first))
    if len(names) == 1 and evidence.first[names[0]].ndim == 3:
        values = [run[names[0]][0].astype(np.float32) for run in evidence.runs]
        for is_turned in (False, True):
            parts = [value.T if is_turned else value for value in values]
            if len({part.shape[1] for part in parts}) == 1 and parts[0].shape[1] > 4 and any(map(len, parts)):
                yield np.concatenate(parts), is_turned


def keypoints_start(rows: np.ndarray) -> int | None:
    """The first of two columns that move with the box, as a point on the object does."""
    some = rows[:: len(rows) // 2000 + 1]
    pairs = range(5, rows.shape[1] - 1) if len(rows) > rows.shape[1] / 8 else ()
    return next((at for at in pairs if all(correlation(some[:, i], some[:, at + i]) > 0.7 for i in (0, 1))), None)


def candidate_rows(evidence: Evidence, extra: int) -> Iterator[Reading]:
    for rows, is_turned in tables(evidence):
        rows = rows[:, : max(rows.shape[1] - extra, 0)]
        if not are_probabilities(scores := rows[:, 4:]) or keypoints_start(rows):
            continue
        frame, has_grid = box_frame(rows[:, :4]), strides_for(len(rows) // len(evidence.runs), evidence.size)
        spread = np.ptp(rows[:, :2], axis=0) / (frame.get("box_frame") or evidence.size[::-1])
        if spread.min() > 0.5 and spread.max() < 2 and rows[:, 2:4].min() >= 0:
            yield from _decoded_rows(scores, is_turned, frame)
        elif scores.shape[1] > 1 and np.abs(rows[:, :4]).max() < LARGEST_OFFSET and has_grid:
            task = {"format": "yolox"} | ({"transposed": True} if is_turned else {})
            why = "the boxes are still offsets and log sizes, with a row for each cell of a grid"
            yield reading(task, Support.SHOWN, why, TOP_LEFT | {"color": "bgr", "mean": 0, "std": 1})


def _decoded_rows(scores: np.ndarray, is_turned: bool, frame: dict[str, Any]) -> Iterator[Reading]:
    has_objectness = _has_objectness(scores, usually=not is_turned)
    for format, objectness in (("yolov5", True), ("yolov8", False)):
        if scores.shape[1] > objectness:
            task = {"format": format, **frame} | ({"transposed": True} if is_turned == objectness else {})
            why = f"each row holds a box, {'an objectness, ' * objectness}and {scores.shape[1] - objectness} score(s)"
            yield reading(task, Support.SHOWN if objectness == has_objectness else Support.POSSIBLE, why, LETTERBOX)


def _has_objectness(scores: np.ndarray, usually: bool) -> bool:
    """Beside an objectness, class scores are either high on the background too, or high only where it is."""
    if scores.shape[1] < 2:
        return False
    first, best = scores[:, 0], scores[:, 1:].max(axis=1)
    if (best > 0.3).sum() < 3:
        return usually
    return bool((usually and np.median(best) > 0.02) or np.median(best) > 0.1 or np.median(first[best > 0.3]) > 0.2)


def queries(evidence: Evidence) -> Iterator[Reading]:
    """Boxes in one output, and class scores in another."""
    first = evidence.first
    if len(first) != 2 or {value.ndim for value in first.values()} != {3}:
        return
    if len({value.shape[1] for value in first.values()}) > 1:
        return
    by_width = sorted(first, key=lambda name: (first[name].shape[2] != 4, "box" not in name.casefold()))
    boxes, scores = (np.concatenate([run[name][0] for run in evidence.runs]).astype(np.float32) for name in by_width)
    if boxes.shape[1] != 4 or not len(boxes):
        return
    activation, background = _activation(scores)
    every = {"softmax": softmax, "sigmoid": sigmoid, "none": np.asarray}[activation](scores)  # type: ignore[operator]
    of_objects = every[:, object_columns(DetectionTask(type="detection", background=background), every.shape[1])]
    # Most rows hold no object.
    support = Support.SHOWN if np.median(of_objects.max(axis=1)) < 0.5 else Support.POSSIBLE
    has_priors = first[by_width[0]].shape[1] > MOST_QUERIES or not box_frame(boxes)
    base: dict[str, Any] = {"format": "ssd" if has_priors else "detr"}
    base |= {"activation": activation} if not has_priors and activation != "sigmoid" else {}
    base |= (
        {"background": background} if has_priors or background != DetectionTask(type="", **base).background_at else {}
    )
    base |= {} if box_frame(boxes) else {"box_frame": list(evidence.size)}
    ids = IDS_OF_COUNT.get(scores.shape[1] - (background == "last"))
    for order in box_orders(boxes):
        task = base | ({} if order == (CORNERS if has_priors else CENTRE) else {"columns": order})
        why = "one output holds boxes, and the other a score for each class"
        usual = IMAGENET if activation == "softmax" and not has_priors else {}
        yield reading(task | ({"category_ids": ids} if ids else {}), support, why, usual)


def _activation(scores: np.ndarray) -> tuple[str, Literal["first", "last", "none"]]:
    """Also gives the background: with a softmax, most rows choose the class that means no object."""
    shares = scores if are_probabilities(scores) else softmax(scores)
    first, last = np.median(shares[:, [0, -1]], axis=0) > 0.5 if scores.shape[1] > 1 else (False, False)
    # Independent logits are all low where there is no object, and one of few is then the highest by chance.
    is_exclusive = (first or last) and (shares is scores or np.median(scores.max(axis=1)) > BACKGROUND)
    activation = "none" if shares is scores else "softmax" if is_exclusive else "sigmoid"
    return activation, "none" if not is_exclusive else "first" if first else "last"


def final_rows(evidence: Evidence, extra: int) -> Iterator[Reading]:
    name, value = max(evidence.first.items(), key=lambda item: item[1].ndim)
    if (
        value.ndim < 2
        or not 4 <= (width := value.shape[-1] - extra) <= WIDEST
        or value.size > MOST_ROWS * (width + extra)
    ):
        return
    count = value.size // (width + extra)
    beside = [each for other, each in evidence.first.items() if other != name and each.size == count]
    rows = np.concatenate([run[name].reshape(-1, width + extra)[:, :width] for run in evidence.runs])
    # Exports with a fixed number of rows pad them with 0 or -1.
    rows = rows[(rows > 0).sum(axis=1) > 1].astype(np.float32)
    if len(rows) < 2 or width + len(beside) < 5 or (value.ndim == 2 and count == 1 and not beside and width < 6):
        return
    for start, roles in _layouts(rows, alone=not beside):
        boxes = rows[:, start : start + 4]
        for order in box_orders(boxes):
            columns = [*roles[:start], *order, *roles[start:]]
            is_usual = tuple(columns) == USUAL_COLUMNS[:width] and (width == 6) == (len(evidence.first) == 1)
            task = {"format": "boxes"} | ({} if is_usual else {"columns": columns}) | box_frame(boxes)
            why, usual = "each row holds one object's box, with a score", {} if beside else LETTERBOX
            yield reading(task, Support.SHOWN, why, usual)
            for ids in IDS_OF_COUNT.values():
                yield reading(task | {"category_ids": ids}, Support.POSSIBLE, why, usual)


def _layouts(rows: np.ndarray, alone: bool) -> Iterator[tuple[int, list[str]]]:
    """Where the box may start, and what the other columns then hold. `alone`: no other output can hold the score."""
    for start in range(rows.shape[1] - 3):
        others = [column for place, column in enumerate(rows.T) if not start <= place < start + 4]
        whole = [place for place, column in enumerate(others) if (column == column.round()).all()]
        scores = [place for place, column in enumerate(others) if place not in whole and are_probabilities(column)]
        if len(whole) + len(scores) < len(others) or not alone <= len(scores) <= 1:
            continue
        if np.ptp(rows[:, start : start + 4], axis=0).min() == 0:
            continue
        # Of two columns of whole numbers, the first is the image's place in the batch.
        yield start, ["score" if at in scores else "class" if at == whole[-1] else "other" for at in range(len(others))]


def distance_maps(evidence: Evidence) -> Iterator[Reading]:
    task = DetectionTask(type="detection", format="gfl")
    try:
        gfl(evidence.first, task, evidence.size, 0)
        levels = [split_level(tables, task) for tables in by_level(evidence.first, evidence.size).values()]
    except UserError:
        return
    scores, distances = levels[0]
    is_quiet = np.median(scores) < (0.1 if are_probabilities(scores) else BACKGROUND)
    if not is_quiet or np.median(distances) < BACKGROUND or are_probabilities(distances):
        return
    is_nanodet = distances.shape[1] == 4 * 8
    # The bins of a side stand for distances in order, so neighbours rise and fall together. Other features do not.
    bins = distances.reshape(len(distances), 4, -1) - distances.reshape(len(distances), 4, -1).mean(axis=2)[..., None]
    support = Support.SHOWN if correlation(bins[..., 1:], bins[..., :-1]) > IN_ORDER else Support.POSSIBLE
    why = f"each cell has {scores.shape[1]} class score(s), and {distances.shape[1] // 4} bins for each side of a box"
    # NanoDet-Plus, which measures from a cell's corner, is the one that joins everything in one output.
    for offset in ({}, {"cell_offset": 0})[:: -1 if is_nanodet and len(evidence.first) == 1 else 1]:
        yield reading({"format": "gfl", **offset}, support, why, NANODET if is_nanodet else LETTERBOX)


def anchor_maps(evidence: Evidence, extra: int) -> Iterator[Reading]:
    try:
        cells = [anchor_cells(name, value, 3, evidence.size, extra) for name, value in evidence.first.items()]
    except UserError:
        return
    heights = sorted({each.shape[1] for each in cells}, reverse=True)
    if len(heights) < len(cells) or len({each.shape[3] for each in cells}) > 1:
        return
    is_shown = all(np.median(each[..., 4]) < BACKGROUND < np.median(each[..., :2]) for each in cells)
    for origin, anchors in ANCHORS.get(len(cells), {}).items():
        for style in ({}, {"style": "v4"}):
            task = {"format": "heads", "anchors": [anchors[heights.index(each.shape[1])] for each in cells], **style}
            why = "each output is a map with a box, an objectness and classes for three anchors"
            note = f"the defaults of {origin}; the graph does not hold them"
            yield reading(task, Support.SHOWN if is_shown else Support.POSSIBLE, why, LETTERBOX, anchors=note)
