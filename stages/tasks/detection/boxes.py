"""Detections, and the geometry of boxes. A box is (left, top, right, bottom)."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

# Suppression is quadratic, and a wrecked model can put every anchor over the threshold.
MAX_NMS_CANDIDATES = 4096


@dataclass(frozen=True)
class Detections:
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    classes: int | None = None
    """How many classes the model has, where its outputs show that."""
    extra: np.ndarray | None = None
    """One entry for each box: its keypoints or its mask."""

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: np.ndarray | slice) -> "Detections":
        extra = None if self.extra is None else self.extra[rows]
        return Detections(self.boxes[rows], self.scores[rows], self.labels[rows], self.classes, extra)

    def best(self, count: int) -> "Detections":
        return self[np.argsort(-self.scores, kind="stable")[:count]]


def corners(centre_and_size: np.ndarray) -> np.ndarray:
    centre, half = centre_and_size[:, :2], centre_and_size[:, 2:4] / 2
    return np.concatenate([centre - half, centre + half], axis=1)


def corners_by_name(rows: np.ndarray, columns: Sequence[str]) -> np.ndarray:
    """`columns` is as in `task.columns`."""

    def pair(*names: str) -> np.ndarray:
        return rows[:, [columns.index(name) for name in names]]

    if "cx" in columns:
        return corners(pair("cx", "cy", "w", "h"))
    start = pair("x0", "y0")
    return np.concatenate([start, start + pair("w", "h") if "w" in columns else pair("x1", "y1")], axis=1)


def corner_and_size(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of each box of `first` with each of `second`."""
    a, b = first[:, None].astype(np.float64), second[None].astype(np.float64)
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    union = (a[..., 2:] - a[..., :2]).clip(0).prod(-1) + (b[..., 2:] - b[..., :2]).clip(0).prod(-1) - shared
    return shared / np.maximum(union, 1e-12)


def suppress(found: Detections, iou_threshold: float) -> Detections:
    """Non-maximum suppression within each class."""
    found = found.best(MAX_NMS_CANDIDATES)
    sized = corner_and_size(found.boxes.astype(np.float64))
    # OpenCV takes two boxes whose areas add up to nothing, or to less, for the same box.
    sized[:, 2:] = sized[:, 2:].clip(1e-6)
    kept = []
    # Not NMSBoxesBatched: it parts the classes by shifting them, which fails for boxes that start left of zero.
    for label in np.unique(found.labels):
        rows = np.flatnonzero(found.labels == label)
        if len(rows) > 1:
            ranks = np.arange(len(rows), 0, -1, dtype=np.float32)
            rows = rows[np.asarray(cv2.dnn.NMSBoxes(sized[rows], ranks, 0.0, iou_threshold), np.int64)]  # type: ignore[arg-type]
        kept.append(rows)
    return found[np.sort(np.concatenate(kept))] if kept else found


def pair_up(reference: Detections, candidate: Detections) -> np.ndarray:
    """For each reference row in turn, the most alike candidate row that is still free, or -1."""
    cost = (
        np.abs(reference.scores[:, None] - candidate.scores)
        + (reference.labels[:, None] != candidate.labels)
        - iou(reference.boxes, candidate.boxes)
    )
    # Boxes with no area have no overlap, even with themselves.
    cost -= (reference.boxes[:, None] == candidate.boxes).all(-1)
    cost = np.nan_to_num(cost, nan=1e9, posinf=1e9)
    partners = np.full(len(reference), -1)
    for row in range(min(len(reference), len(candidate))):
        partners[row] = cost[row].argmin()
        cost[:, partners[row]] = np.inf
    return partners
