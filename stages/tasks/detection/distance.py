"""How far two lists of detections are from each other, with their masks or keypoints if they have any."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stages.lib.scoring.distance import distance_of_keypoints
from stages.lib.scoring.maps import from_run_lengths
from stages.tasks.detection.boxes import Detections, iou

Listed = Sequence[Mapping[str, Any]]
MOST_COMPARED = 20


def distance_of_detections(expected: Listed, given: Listed) -> float:
    """What either list has and the other lacks. Both come best first."""
    if not (expected and given):
        return float(bool(expected or given))
    cut = max(expected[0]["score"], given[0]["score"]) / 2
    return max(_missed(expected, given, cut), _missed(given, expected, cut))


def confidence_of(found: Detections) -> float:
    """Mostly the best score, and a little that of another class, so that a second class is put to the test too."""
    best = found.scores[:1].sum()
    return float(best + found.scores[found.labels != found.labels[:1]][:1].sum() / 4) if len(found) else 0.0


def _missed(wanted: Listed, offered: Listed, cut: float) -> float:
    """A detection counts by how far its score is above `cut`, so one that rounding may drop counts little."""
    counted = [each for each in wanted[:MOST_COMPARED] if each["score"] > cut]
    if not counted:
        return 0.0
    overlaps = iou(*(np.array([each["box"] for each in side]) for side in (counted, offered)))
    misses = []
    for one, row in zip(counted, overlaps, strict=True):
        alike = row * [_same_answer(one, other) for other in offered]
        misses.append(1 - alike.max() * _same_shape(one, offered[int(alike.argmax())]))
    return float(np.average(misses, weights=[each["score"] - cut for each in counted]))


def _same_answer(one: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    low, high = sorted([one["score"], other["score"]])
    return float(max(low, 0) / high) if (one["class"], one["name"]) == (other["class"], other["name"]) else 0.0


def _same_shape(one: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    if "keypoints" in one:
        return 1 - distance_of_keypoints(one["keypoints"], other["keypoints"])
    if "mask" in one:
        first, second = from_run_lengths(one["mask"]), from_run_lengths(other["mask"])
        return (np.count_nonzero(first & second) + 1) / (np.count_nonzero(first | second) + 1)
    return 1.0
