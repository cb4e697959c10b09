"""How far one image's results are from another's: 0 if they are the same, and about 1 if they have nothing in common.

A task's `results` module may have a `distance` of its own, and a `confidence`, which says from 0 to 1 how much a model
has found in an image. `run.py --check` uses the first, and the known image is drawn to raise the second.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def distance_of_values(expected: Any, given: Any) -> float:
    """For any JSON: that of the part that is furthest off. A list of numbers is one part."""
    if isinstance(expected, Mapping) and isinstance(given, Mapping) and expected.keys() == given.keys():
        return max((distance_of_values(expected[key], given[key]) for key in expected), default=0.0)
    if isinstance(expected, list) and isinstance(given, list) and len(expected) == len(given):
        if all(isinstance(each, int | float) for each in (*expected, *given)):
            return relative_error(np.array(expected, float), np.array(given, float))
        return max(map(distance_of_values, expected, given), default=0.0)
    if isinstance(expected, float) and isinstance(given, float):
        return relative_error(np.array(expected), np.array(given))
    return float(expected != given)


def relative_error(expected: np.ndarray, given: np.ndarray) -> float:
    expected, given = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (expected, given))
    return float(np.abs(expected - given).sum() / (max(np.abs(expected).sum(), np.abs(given).sum()) or 1))


def distance_of_keypoints(expected: Sequence[Sequence[float]], given: Sequence[Sequence[float]]) -> float:
    """A point counts by its score, and is wholly wrong when it is off by a quarter of the object's extent."""
    first, second = np.array(expected), np.array(given)
    if first.shape != second.shape:
        return 1.0
    extent = np.ptp(first[:, :2], axis=0).max() + 1
    moved = (4 * np.hypot(*(first - second)[:, :2].T) / extent).clip(max=1)
    weights = np.abs(first[:, 2]) + 1e-9
    return max(float(np.average(moved, weights=weights)), relative_error(first[:, 2], second[:, 2]))
