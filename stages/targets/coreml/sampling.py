"""Resizing along one axis as a matrix, with a row for each output position."""

import numpy as np


def linear_weights(source: int, result: int, align_corners: bool) -> np.ndarray:
    """What Core ML's bilinear ops compute, by the formulas in their reference."""
    index = np.arange(result)
    points = index * (source - 1) / max(result - 1, 1) if align_corners else (index + 0.5) * source / result - 0.5
    distances = np.abs(np.clip(points, 0, source - 1)[:, None] - np.arange(source))
    return np.maximum(1 - distances, 0).astype(np.float32)


def repeat_weights(source: int, result: int) -> np.ndarray:
    """Nearest neighbours, for a whole factor."""
    return np.repeat(np.eye(source, dtype=np.float32), result // source, axis=0)
