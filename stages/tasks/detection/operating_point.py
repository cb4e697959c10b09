"""The score threshold at which a detector's F1 is best, over all labelled classes and at the loosest overlap."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from stages.tasks.detection.average_precision import Matches


@dataclass(frozen=True)
class OperatingPoint:
    threshold: float
    true: np.ndarray
    """For each image, how many detections from the threshold up are true. So are `found` and `truths` by image."""
    found: np.ndarray
    truths: np.ndarray

    def ratios(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {"precision": (self.true, self.found), "recall": (self.true, self.truths)}


def operating_point(classes: Sequence[Matches], images: int, lowest: float) -> OperatingPoint | None:
    """`lowest` is the score under which nothing was kept. None if there is no labelled object."""
    if not classes:
        return None
    columns = []
    for each in classes:
        true, ignored = np.zeros((2, len(each.images)), bool)
        true[each.ranks], ignored[each.ranks] = each.true[0], each.ignored[0]
        columns.append((each.scores[~ignored], each.images[~ignored], true[~ignored]))
    scores, owners, true = map(np.concatenate, zip(*columns, strict=True))
    truths = np.bincount(np.concatenate([each.truth_images for each in classes]), minlength=images)
    threshold = _best_threshold(scores.astype(np.float64), true, int(truths.sum()), lowest)
    kept = scores.astype(np.float64) >= threshold
    right, found = (np.bincount(owners[rows], minlength=images) for rows in (kept & true, kept))
    return OperatingPoint(threshold, right, found, truths)


def _best_threshold(scores: np.ndarray, true: np.ndarray, truths: int, lowest: float) -> float:
    """Midway between the last score that is kept and the next, so that a device's last bits change nothing."""
    if not true.any():
        return lowest
    order = np.argsort(-scores, kind="stable")
    # Equal scores are kept or dropped together, and INT8 gives many.
    ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    best = ends[np.argmax(true[order].cumsum()[ends] / (ends + 1 + truths))]
    high, low = float(scores[order[best]]), float(scores[order[best + 1]]) if best + 1 < len(scores) else lowest
    if high <= low:
        return lowest
    roundings = (round((low + high) / 2, digits) for digits in count(2))
    return next(each for each in roundings if abs(each - (low + high) / 2) <= (high - low) / 4)
