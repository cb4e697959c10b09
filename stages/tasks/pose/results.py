"""One image's result: `detections` that each have `keypoints`, or `keypoints` alone. A keypoint is [x, y, score]."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.samples.preprocessing import Geometry
from stages.lib.scoring.decoding import (
    Arrays,
    Decoding,
    distance_of_keypoints,
    only_output,
    shapes,
)
from stages.lib.scoring.maps import are_logits, planes, points_on_source, sigmoid
from stages.tasks.detection.boxes import Detections
from stages.tasks.detection.results import Decoder
from stages.tasks.detection.results import distance as distance_of_detections
from stages.tasks.pose.settings import PoseTask

COCO_KEYPOINTS = 17
USUAL_COLUMNS = ("x", "y", "score")


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding[PoseTask]) -> dict[str, Any]:
    if decoding.task.shows_one_object:
        return {"keypoints": listed(one_object_on_source(one_object(outputs, decoding), geometry))}
    return KeypointDecoder(decoding).results(outputs, geometry)


def distance(expected: dict[str, Any], given: dict[str, Any]) -> float:
    if "keypoints" in expected:
        return distance_of_keypoints(expected["keypoints"], given["keypoints"])
    return distance_of_detections(expected, given)


def confidence(outputs: Arrays, decoding: Decoding[PoseTask]) -> float:
    if decoding.task.shows_one_object:
        return float(one_object(outputs, decoding)[:, 2].mean())
    return KeypointDecoder(decoding).confidence(outputs)


class KeypointDecoder(Decoder):
    """For boxes with keypoints, which `select` puts in `extra`."""

    extra_name = "keypoints"
    task: PoseTask

    def tables(self, outputs: Arrays) -> tuple[Arrays, int]:
        return outputs, (self.task.keypoints or COCO_KEYPOINTS) * len(self.task.keypoint_columns or USUAL_COLUMNS)

    def select(self, found: Detections) -> Detections:
        found = super().select(found)
        assert found.extra is not None
        if not len(found):
            return replace(found, extra=np.zeros((0, self.task.keypoints or COCO_KEYPOINTS, 3), np.float32))
        width = found.extra.shape[-1] if self.format == "function" else 3
        columns = self.task.keypoint_columns or USUAL_COLUMNS[:width]
        return replace(found, extra=_named(found.extra.reshape(len(found), -1, len(columns)), columns, self.to_pixels))

    def on_source(self, found: Detections, outputs: Arrays, geometry: Geometry) -> Detections:
        assert found.extra is not None
        return super().on_source(replace(found, extra=points_on_source(found.extra, geometry)), outputs, geometry)

    def described(self, found: Detections) -> list[dict[str, Any]]:
        assert found.extra is not None
        pairs = zip(super().described(found), found.extra, strict=True)
        return [each | {"keypoints": listed(points)} for each, points in pairs]


def one_object(outputs: Arrays, decoding: Decoding[PoseTask]) -> np.ndarray:
    """The keypoints of a model that shows one object, in the pixels of its input."""
    task, size = decoding.task, decoding.input_size
    if task.format == "heatmaps":
        return _named(_peaks(decoding.chosen(outputs), size))
    if task.format == "simcc":
        return _named(_simcc(decoding.chosen(outputs), size))
    value = decoding.one_array(outputs, "Format coordinates")
    columns: Sequence[str] = task.keypoint_columns or _columns(value, task)
    if (
        len(columns) < 2
        or not value.size
        or value.size != len(columns) * (task.keypoints or value.size // len(columns))
    ):
        raise UserError(
            f"An output of shape {list(value.shape)} is no list of {task.keypoints or 'some'} keypoints of "
            f"{len(columns)} numbers each. Set `task.keypoints` and `task.keypoint_columns`."
        )
    to_pixels = np.array(size[::-1]) / (task.box_frame or size)[::-1]
    return _named(value.reshape(-1, len(columns)), columns, to_pixels)


def one_object_on_source(points: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Such models count from the middle of the first pixel, as their labels do, and a resize counts from its corner."""
    half = np.array([0.5, 0.5, 0], np.float32)
    return points_on_source(points + half, geometry) - half


def listed(points: np.ndarray) -> list[list[float]]:
    return points.astype(np.float64).round(3).tolist()


def _columns(value: np.ndarray, task: PoseTask) -> list[str]:
    width = value.size // task.keypoints if task.keypoints else 3 if value.shape[-1:] == (3,) else 2
    # A third number is as often a depth as a score.
    return ["x", "y", "score" if task.function else "other", *["other"] * width][:width]


def _named(values: np.ndarray, columns: Sequence[str] = USUAL_COLUMNS, to_pixels: Any = 1.0) -> np.ndarray:
    points = np.ones((*values.shape[:-1], 3), np.float32)
    for place, name in enumerate(USUAL_COLUMNS):
        if name in columns:
            points[..., place] = np.nan_to_num(values[..., columns.index(name)].astype(np.float32)).clip(-1e9, 1e9)
    points[..., :2] *= to_pixels
    if are_logits(points[..., 2]):
        points[..., 2] = sigmoid(points[..., 2])
    return points


def _peaks(outputs: Arrays, size: tuple[int, int]) -> np.ndarray:
    """Each map's highest cell, moved a quarter of a cell towards its higher neighbour, as in Xiao et al. 2018."""
    maps = planes(only_output(outputs, "Format heatmaps"), size)
    if maps is None:
        raise UserError(f"Format heatmaps expects [1, keypoints, height, width], and the output is {shapes(outputs)}.")
    count, height, width = maps.shape
    maps, each = maps.astype(np.float32, copy=False), np.arange(count)
    y, x = np.divmod(maps.reshape(count, -1).argmax(axis=1), width)
    with np.errstate(invalid="ignore"):
        right = np.sign(maps[each, y, np.minimum(x + 1, width - 1)] - maps[each, y, np.maximum(x - 1, 0)])
        down = np.sign(maps[each, np.minimum(y + 1, height - 1), x] - maps[each, np.maximum(y - 1, 0), x])
    return np.column_stack([(x + right / 4) * size[1] / width, (y + down / 4) * size[0] / height, maps[each, y, x]])


def _simcc(outputs: Arrays, size: tuple[int, int]) -> np.ndarray:
    tables = [value[0].astype(np.float32) for value in outputs.values() if value.ndim == 3]
    if (
        len(tables) != 2
        or len(tables[0]) != len(tables[1])
        or tables[0].shape[1] * size[0] != tables[1].shape[1] * size[1]
    ):
        raise UserError(
            "Format simcc expects [1, keypoints, bins along x] and [1, keypoints, bins along y], and the outputs are "
            f"{shapes(outputs)}. Check `task.format`, or name the two in `task.outputs`, x first."
        )
    x, y = (table.argmax(axis=1) * size[1] / tables[0].shape[1] for table in tables)
    return np.column_stack([x, y, np.minimum(tables[0].max(axis=1), tables[1].max(axis=1))])
