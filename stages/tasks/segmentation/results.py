"""One image's result: `segments`, one for each class that is present, each with a `mask` in COCO's uncompressed RLE."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.samples.preprocessing import Geometry
from stages.lib.scoring.decoding import Arrays, Decoding, numbers, only_output
from stages.lib.scoring.maps import are_logits, from_run_lengths, map_on_source, planes, run_lengths, sigmoid
from stages.tasks.segmentation.settings import SegmentationTask

MAX_CLASS = 4094


@dataclass(frozen=True)
class ClassMap:
    pixels: np.ndarray
    """The class of each pixel of the model's input."""
    classes: int | None
    """None if the model gives only the indices."""
    is_probability: bool = False
    """Whether it came from one map, for which class 0 only means that class 1 is absent."""

    def on_source(self, geometry: Geometry) -> np.ndarray:
        """What a crop left out is class 0."""
        whole, (height, width) = (0, 0, geometry.width, geometry.height), self.pixels.shape
        pixels = self.pixels.astype(np.uint8) if self.pixels.max() < 256 else self.pixels
        placed = map_on_source(pixels, (height, width), geometry, whole)
        left, top, right, bottom = geometry.to_source(np.array([0, 0, width, height])).round().astype(int)
        placed[:top] = placed[bottom:] = placed[:, :left] = placed[:, right:] = 0
        return placed


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding[SegmentationTask]) -> dict[str, Any]:
    pixels = class_map(outputs, decoding).on_source(geometry)
    segments = [
        {
            "class": index,
            "name": decoding.class_name(index),
            "pixels": count,
            "mask": run_lengths(pixels == index, 0, 0, geometry),
        }
        for index, count in enumerate(np.bincount(pixels.ravel()).tolist())
        if count
    ]
    return {"segments": segments}


def distance(expected: dict[str, Any], given: dict[str, Any]) -> float:
    """The pixels whose class differs, as a share of those outside the largest class, and of a hundredth of all."""
    first, second = (
        sum(from_run_lengths(each["mask"]) * each["class"] for each in side["segments"]) for side in (expected, given)
    )
    counts = [each["pixels"] for each in expected["segments"]]
    return float(np.count_nonzero(first != second) / (1.01 * sum(counts) - max(counts)))


def confidence(outputs: Arrays, decoding: Decoding[SegmentationTask]) -> float:
    """It is 1 when the largest class covers no more than half of the image."""
    pixels = class_map(outputs, decoding).pixels
    return min(1.0, 2 * float(1 - np.bincount(pixels.ravel()).max() / pixels.size))


def class_map(outputs: Arrays, decoding: Decoding[SegmentationTask]) -> ClassMap:
    task, size = decoding.task, decoding.input_size
    if decoding.function:
        value = decoding.call(outputs)
        value = value if isinstance(value, np.ndarray) and value.dtype.kind in "biu" else numbers(value)
    else:
        value = only_output(decoding.chosen(outputs), "A segmentation task")
    maps = planes(value, size)
    if maps is None or min(maps.shape[1:]) < 2 or len(maps) > MAX_CLASS:
        raise UserError(
            f"A segmentation task needs a map for each class, and the output has shape {list(value.shape)}. "
            "Change `task.type`, or reshape it in a `task.function`."
        )
    if len(maps) > 1:
        return ClassMap(_best(maps, size), len(maps))
    if value.dtype.kind != "f" or _are_indices(maps[0]):
        indices = maps[0].clip(0, MAX_CLASS) if maps.dtype.itemsize > 1 else maps[0]
        return ClassMap(cv2.resize(indices.astype(np.uint16), size[::-1], interpolation=cv2.INTER_NEAREST_EXACT), None)
    plane = _resized(maps[0], size)
    return ClassMap(((sigmoid(plane) if are_logits(plane) else plane) > task.threshold).astype(np.uint16), 2, True)


def _are_indices(plane: np.ndarray) -> bool:
    return bool(plane.min() >= 0 and plane.max() > 1 and np.array_equal(plane, plane.round()))


def _resized(plane: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    plane = plane.astype(np.float32, copy=False)
    return plane if plane.shape == size else cv2.resize(plane, size[::-1], interpolation=cv2.INTER_LINEAR)


def _best(maps: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Coarse maps are enlarged before the best is taken, as their models are trained."""
    if maps.shape[1:] == size and maps.strides[0] == maps.itemsize:
        return maps.transpose(1, 2, 0).argmax(axis=2).astype(np.uint16)
    highest, best = _resized(maps[0], size).copy(), np.zeros(size, np.uint16)
    for index in range(1, len(maps)):
        plane = _resized(maps[index], size)
        best[plane > highest] = index
        np.maximum(highest, plane, out=highest)
    return best
