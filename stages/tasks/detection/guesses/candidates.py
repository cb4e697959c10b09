"""Outputs with a row for each candidate box, and a score for each class."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from stages.lib.scoring.evidence import IMAGENET, Evidence, Reading, Support, are_probabilities, correlation
from stages.tasks.detection.formats import softmax
from stages.tasks.detection.grids import strides_for
from stages.tasks.detection.guesses.common import (
    CENTRE,
    IDS_OF_COUNT,
    LETTERBOX,
    TOP_LEFT,
    box_frame,
    box_orders,
    reading,
)

# No model of the DETR family has more queries than this. A model with more rows needs NMS.
MOST_QUERIES = 1000
# In cells.
LARGEST_OFFSET = 50


def tables(evidence: Evidence) -> Iterator[tuple[np.ndarray, bool]]:
    """The rows of all the runs, and whether the output has them along its last axis. Either way may be right."""
    # Older YOLOv5 exports also give the raw maps that the rows were decoded from.
    names = [name for name, value in evidence.first.items() if value.ndim != 5]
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
    base: dict[str, Any] = {"format": "detr"} | ({} if box_frame(boxes) else {"box_frame": list(evidence.size)})
    base |= {"nms": True} if first[by_width[0]].shape[1] > MOST_QUERIES or "box_frame" in base else {}
    for activation in _activations(scores):
        ids = IDS_OF_COUNT.get(scores.shape[1] - (activation == "softmax"))
        for order in box_orders(boxes):
            task = base | ({} if activation == "sigmoid" else {"activation": activation})
            task |= ({} if order == CENTRE else {"columns": order}) | ({"category_ids": ids} if ids else {})
            why = "one output holds boxes, and the other a score for each class"
            yield reading(task, Support.SHOWN, why, IMAGENET if activation == "softmax" else {})


def _activations(scores: np.ndarray) -> list[str]:
    if are_probabilities(scores):
        return ["none"]
    # With a softmax, most queries choose the last class, which means no object.
    return ["softmax"] if np.median(softmax(scores)[:, -1]) > 0.5 and scores.shape[1] > 1 else ["sigmoid"]
