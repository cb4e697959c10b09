"""Outputs that lie over the model's input, such as masks and heatmaps, and their place on the source image."""

import math
from typing import Any

import cv2
import numpy as np

from stages.lib.samples.preprocessing import Geometry

Window = tuple[int, int, int, int]
"""Left, top, right and bottom, in whole pixels of the source image."""


def sigmoid(value: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-value.clip(-80, 80)))


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def are_logits(scores: np.ndarray) -> bool:
    """Rounding can take a probability a little out of its range, but not this far."""
    return bool(scores.size and (scores.min() < -0.5 or scores.max() > 1.5))


def are_probabilities(values: np.ndarray) -> bool:
    """An integer sigmoid's last step can lie just past either end."""
    return bool(values.size and values.min() >= -0.005 and values.max() <= 1.005)


def planes(value: np.ndarray, size: tuple[int, int]) -> np.ndarray | None:
    """A view as (channel, row, column), in the layout whose grid has the input's proportions. None if it is no map."""
    while value.ndim > 3 and value.shape[0] == 1:
        value = value[0]
    if value.ndim not in (2, 3) or value.size == 0:
        return None
    views = [value[None]] if value.ndim == 2 else [value, value.transpose(2, 0, 1)]
    return min(views, key=lambda view: abs(math.log(view.shape[1] * size[1] / (view.shape[2] * size[0]))))


def picture_in(shape: tuple[int, ...], size: tuple[int, int], geometry: Geometry) -> tuple[slice, slice]:
    """The part of a map of this shape that does not lie over padding."""
    corners = geometry.to_input(np.array([0, 0, geometry.width, geometry.height]))
    left, top, right, bottom = (corners * np.tile(np.divide(shape, size)[::-1], 2)).round().clip(0).astype(int)
    return np.s_[top : max(bottom, top + 1), left : max(right, left + 1)]


def points_on_source(points: np.ndarray, geometry: Geometry) -> np.ndarray:
    """The last axis starts with x and y."""
    moved = points.astype(np.float32)
    moved[..., :2] = (moved[..., :2] - geometry.offset) / geometry.scale
    return moved


def points_on_input(points: np.ndarray, geometry: Geometry) -> np.ndarray:
    moved = points.astype(np.float32)
    moved[..., :2] = moved[..., :2] * geometry.scale + geometry.offset
    return moved


def map_on_source(plane: np.ndarray, size: tuple[int, int], geometry: Geometry, window: Window) -> np.ndarray:
    """The part of a map that covers the window, with one value for each pixel. Whole numbers are not interpolated."""
    cells = np.array(plane.shape[::-1]) / size[::-1]
    step = cells * geometry.scale
    start = (np.array(window[:2]) + 0.5) * step + cells * geometry.offset - 0.5
    matrix = np.array([[step[0], 0, start[0]], [0, step[1], start[1]]])
    flags = cv2.WARP_INVERSE_MAP | (cv2.INTER_LINEAR if plane.dtype.kind == "f" else cv2.INTER_NEAREST)
    extent = window[2] - window[0], window[3] - window[1]
    return cv2.warpAffine(plane, matrix, extent, flags=flags, borderMode=cv2.BORDER_REPLICATE)


def map_on_input(plane: np.ndarray, size: tuple[int, int], geometry: Geometry) -> np.ndarray:
    """A map of whole numbers over the source image, as the model's input shows it."""
    matrix = np.column_stack([np.diag(geometry.scale), geometry.offset])
    return cv2.warpAffine(plane, matrix, size[::-1], flags=cv2.INTER_NEAREST)


def run_lengths(mask: np.ndarray, left: int, top: int, geometry: Geometry) -> dict[str, Any]:
    """COCO's uncompressed RLE of the source image, from the part of a mask that starts at `left` and `top`."""
    columns = np.zeros((mask.shape[1], mask.shape[0] + 2), bool)
    columns[:, 1:-1] = mask.T
    flat = columns.ravel()
    column, row = np.divmod(np.flatnonzero(flat[1:] != flat[:-1]), columns.shape[1])
    edges = (left + column) * geometry.height + top + row
    # A run that goes on from the foot of one column to the head of the next has no edge there.
    twice = np.flatnonzero(edges[1:] == edges[:-1])
    edges = np.delete(edges, [*twice, *(twice + 1)]) if len(twice) else edges
    counts = np.diff(np.concatenate([[0], edges, [geometry.width * geometry.height]])).tolist()
    return {"size": [geometry.height, geometry.width], "counts": counts if counts[-1] else counts[:-1]}


def from_run_lengths(encoded: dict[str, Any]) -> np.ndarray:
    counts = encoded["counts"]
    return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(encoded["size"][::-1]).T
