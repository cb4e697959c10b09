"""Whether a model's outputs are keypoints: after boxes, as heatmaps, or as plain coordinates."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.scoring.decoding import Decoding
from stages.lib.scoring.evidence import IMAGENET, Evidence, Reading, Support, correlation, mentions
from stages.lib.scoring.maps import planes
from stages.tasks.detection.guesses import as_task, keypoints_start, rows_with, tables
from stages.tasks.pose.results import COCO_KEYPOINTS, confidence, one_object
from stages.tasks.pose.settings import PoseTask

FEWEST_POINTS, MOST_POINTS = 4, 1000
STRETCH = ({"resize": "stretch"},)

certainty = confidence


def guesses(evidence: Evidence) -> Iterator[Reading]:
    yield from list(_after_boxes(evidence)) or (*_heatmaps(evidence), *_simcc(evidence), *_coordinates(evidence))


def _after_boxes(evidence: Evidence) -> Iterator[Reading]:
    for count, width in _keypoint_shapes(evidence):
        keys: dict[str, Any] = {} if count == COCO_KEYPOINTS else {"keypoints": count}
        keys |= {} if width == 3 else {"keypoint_columns": ["x", "y"]}
        for reading in as_task(rows_with(evidence, count * width), "pose", evidence.stated("task") == "pose", **keys):
            yield replace(reading, why=f"{reading.why}, then {count} keypoints")


def _keypoint_shapes(evidence: Evidence) -> Iterator[tuple[int, int]]:
    """How many keypoints end each row, and how many numbers each has."""
    match evidence.stated("kpt_shape"):
        case [int(count), int(width)] if count > 0 and width in (2, 3):
            yield count, width
            return
    for rows, _ in tables(evidence):
        rows = rows[rows[:, :4].any(axis=1)]
        if (start := keypoints_start(rows)) is None:
            continue
        numbers = rows.shape[1] - start
        width = 2 if numbers == 2 or correlation(rows[:, 0], rows[:, start + 2]) > 0.7 else 3
        if numbers % width == 0:
            yield numbers // width, width


def _heatmaps(evidence: Evidence) -> Iterator[Reading]:
    if not (only := evidence.only()) or only[1][0].ndim != 4:
        return
    maps = np.stack([np.asarray(planes(value, evidence.size)) for value in only[1]])
    if 2 <= maps.shape[1] <= MOST_POINTS and 8 <= maps.shape[2] < evidence.size[0]:
        has_peaks = np.abs(maps).mean() < 0.05 and -0.3 < maps.min() < maps.max() < 1.5
        why = "the output's maps are near zero but for a peak" if has_peaks else "the output is a stack of maps"
        support = Support.SHOWN if has_peaks else Support.POSSIBLE
        yield Reading({"type": "pose", "format": "heatmaps"}, support, why, IMAGENET, STRETCH)


def _simcc(evidence: Evidence) -> Iterator[Reading]:
    task: dict[str, Any] = {"type": "pose", "format": "simcc"}
    try:
        one_object(evidence.first, Decoding(task=PoseTask(**task), size=evidence.size))
    except UserError:
        return
    if all(value.shape[-1] >= min(evidence.size) for value in evidence.first.values()):
        yield Reading(task, Support.LIKELY, "the two outputs have bins along x and along y", IMAGENET, STRETCH)


def _coordinates(evidence: Evidence) -> Iterator[Reading]:
    """A landmark model's other outputs, such as whether there is a face, are small."""
    name, value = max(evidence.first.items(), key=lambda item: item[1].size)
    is_table = value.shape[-1:] in ((2,), (3,)) and value.size == value.shape[-1] * max(value.shape)
    if (
        not (is_table or value.size == max(value.shape, default=0))
        or len({run[name].size for run in evidence.runs}) > 1
    ):
        return
    for width in [value.shape[-1]] if is_table else [width for width in (2, 3) if value.size % width == 0]:
        points = np.stack([run[name].reshape(-1, width)[:, :2] for run in evidence.runs]).astype(np.float32)
        if not FEWEST_POINTS <= points.shape[1] <= MOST_POINTS:
            continue
        frame = {"box_frame": [1, 1]} if np.abs(points).max() < 2 else {}
        shares = points / (frame.get("box_frame") or evidence.size[::-1])
        # Class probabilities crowd at 0 and 1, and logits lie on both sides of 0.
        is_inside = (np.abs(shares - 0.5) < 0.48).mean() > 0.9 and np.abs(shares.mean(axis=(0, 1)) - 0.5).max() < 0.25
        if not is_inside or np.ptp(shares, axis=1).mean(axis=0).min() < 0.1:
            continue
        task = {"type": "pose", "format": "coordinates", "keypoints": points.shape[1], **frame}
        task |= {"outputs": [name]} if len(evidence.first) > 1 else {}
        is_sure = is_table or not frame or mentions(name, "landmark", "point", "kp", "lmk")
        why = f"the output reads as {points.shape[1]} points that are spread over the input"
        yield Reading(task, Support.SHOWN if is_sure else Support.LIKELY, why, {}, STRETCH)
        if width == 3:
            turned = task | {"keypoint_columns": ["y", "x", "score"]}
            yield Reading(turned, Support.POSSIBLE, why, {}, STRETCH)
