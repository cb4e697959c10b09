"""Average precision on resampled images, from the matches that the library has already made."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

RESAMPLINGS_AT_ONCE = 25


@dataclass(frozen=True)
class Matches:
    """One class's detections, best first. Most are false at every threshold, and of those only the image is kept."""

    images: np.ndarray
    ranks: np.ndarray
    """The places of those that are true or ignored at some threshold."""
    true: np.ndarray
    """By threshold, then as in `ranks`. So is `ignored`."""
    ignored: np.ndarray
    truth_images: np.ndarray

    @classmethod
    def of(cls, images: np.ndarray, states: Iterable[Any], thresholds: int) -> "Matches":
        """`states` are the library's records of these images, as it pickles them."""
        scores, true, ignored, truths = [], [], [], []
        for partners, _, own_scores, truth_ignored, own_ignored, _ in states:
            scores.append(np.array(own_scores, np.float32))
            true.append(np.array(partners, bool).reshape(thresholds, len(own_scores)))
            ignored.append(np.array(own_ignored, bool).reshape(thresholds, len(own_scores)))
            truths.append(truth_ignored.count(False))
        order = np.argsort(-np.concatenate(scores), kind="stable")
        all_true, all_ignored = (np.concatenate(flags, axis=1)[:, order] for flags in (true, ignored))
        ranks = np.flatnonzero((all_true | all_ignored).any(axis=0))
        owners = np.repeat(images, [len(each) for each in scores])[order]
        return cls(owners, ranks, (all_true & ~all_ignored)[:, ranks], all_ignored[:, ranks], np.repeat(images, truths))

    def average_precision(self, weights: np.ndarray) -> np.ndarray:
        """For each row of the images' weights; NaN where none of the class's objects is left."""
        counted = weights[:, self.images]
        own = counted[:, None, self.ranks]
        hits = own * self.true
        seen = counted.cumsum(axis=1)[:, None, self.ranks] - (own * self.ignored).cumsum(axis=2)
        precision = hits.cumsum(axis=2) / np.maximum(seen, 1)
        envelope = np.maximum.accumulate(precision[..., ::-1], axis=2)[..., ::-1]
        with np.errstate(invalid="ignore"):
            return 100 * (hits * envelope).sum(axis=2).mean(axis=1) / weights[:, self.truth_images].sum(axis=1)


def resampled_means(classes: list[Matches], weights: np.ndarray) -> np.ndarray:
    """The mean AP of the classes in each resampling. `weights` has a row for each image."""
    means = []
    for some in np.split(weights.T, range(RESAMPLINGS_AT_ONCE, weights.shape[1], RESAMPLINGS_AT_ONCE)):
        some = np.ascontiguousarray(some)
        table = np.array([matches.average_precision(some) for matches in classes])
        with np.errstate(invalid="ignore"):
            means.append(np.nansum(table, axis=0) / np.isfinite(table).sum(axis=0))
    return np.concatenate(means)
