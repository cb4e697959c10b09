"""Makes TopK and ArgMax break ties as the source did, while a conversion is compared with it.

A difference in the last bit can change which index they pick, and that would move whole rows of the output.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

PICKING_OPS = ("TopK", "ArgMax", "ArgMin")


@dataclass(frozen=True)
class Picks:
    indices: Collection[np.ndarray] = ()
    """What each picking node of the source chose, for one sample."""
    tolerance: float = 0.0
    """The gap that counts as a tie, as a share of the scores' range."""

    def settle(self, scores: np.ndarray, own: np.ndarray, axis: int) -> np.ndarray:
        """The source's indices if the scores that they pick tie with those that `own` picks, or else `own`."""
        if any(np.array_equal(theirs.ravel(), own.ravel()) for theirs in self.indices):
            return own
        aligned = own if own.ndim == scores.ndim else np.expand_dims(own, axis)
        best = np.take_along_axis(scores, aligned, axis).astype(np.float64)
        result, smallest_gap = own, self.tolerance * spread(scores)
        for theirs in self.indices:
            if theirs.size == own.size and theirs.max() < scores.shape[axis]:
                picked = np.take_along_axis(scores, theirs.reshape(aligned.shape), axis)
                gap = np.abs(picked - best).max(initial=0, where=picked != best)
                if gap <= smallest_gap:
                    result, smallest_gap = theirs.reshape(own.shape).astype(own.dtype), gap
        return result


def spread(array: np.ndarray) -> float:
    """The range of the finite values, or their size if they are few or all the same."""
    finite = array[np.abs(array) < 1e38].astype(np.float64)
    if not finite.size:
        return 1.0
    largest = np.abs(finite).max()
    return float((np.ptp(finite) if finite.size > 4 else 0) or largest or 1)
