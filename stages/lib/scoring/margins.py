"""Half-widths of 95% intervals on a drop from float. Both models saw the same images, so the images are paired."""

import math
from collections.abc import Sequence

import numpy as np

from stages.lib.declare.notices import student

RESAMPLINGS = 200


def share_margin(lost: int, gained: int, count: int) -> float | None:
    """In points, for a share of images that are right or wrong: Bonett and Price's interval, which holds near zero."""
    if count < 2:
        return None
    worse, better = (lost + 1) / (count + 2), (gained + 1) / (count + 2)
    return 100 * 1.96 * math.sqrt((worse + better - (worse - better) ** 2) / (count + 2))


class Mean:
    """The mean of one figure for each image."""

    def __init__(self) -> None:
        self.count, self.value, self._squares = 0, 0.0, 0.0

    def add(self, figure: float) -> None:
        self.count += 1
        step = figure - self.value
        self.value += step / self.count
        self._squares += step * (figure - self.value)

    def margin(self) -> float | None:
        if self.count < 2:
            return None
        return student(self.count) * math.sqrt(self._squares / (self.count - 1) / self.count)


class Bootstrap:
    """Resamples the images by giving each a random weight, so that a stream of them can be resampled too."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def weights(self, images: int) -> np.ndarray:
        """For each of the next images, how often it occurs in each resampling."""
        return self._random.poisson(1, (images, RESAMPLINGS)).astype(np.float32)


class Sums:
    """Some figures of each image, added up over all the images and then over each resampling of them."""

    def __init__(self, figures: int) -> None:
        self.count, self._sums, self._bootstrap = 0, np.zeros((1 + RESAMPLINGS, figures)), Bootstrap()

    def add(self, figures: Sequence[float]) -> None:
        self.count += 1
        self._sums += np.outer(np.append(1, self._bootstrap.weights(1)), figures)

    def ratios(self, above: int, below: int) -> np.ndarray:
        """Of two of the figures, by their places. NaN where the second is 0."""
        with np.errstate(invalid="ignore", divide="ignore"):
            return self._sums[:, above] / self._sums[:, below]


def resampled_margin(drops: np.ndarray, images: int) -> float | None:
    """From the drop in each resampling, which is NaN where one had nothing to score."""
    drops = drops[np.isfinite(drops)]
    if images < 2 or len(drops) < 2:
        return None
    return student(images) * float(drops.std(ddof=1)) * math.sqrt(images / (images - 1))
