"""The range and the variance of each channel of a tensor, which its one histogram hides."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from stages.lib.graph.fetcher import Fetcher
from stages.lib.graph.runtime import Arrays
from stages.lib.graph.walk import name_of, typical_shape
from stages.lib.int8.calibration import Calibration

SAMPLES = 32


@dataclass(frozen=True)
class Channels:
    low: np.ndarray
    high: np.ndarray
    """Widened to hold zero, as every grid does."""
    variance: np.ndarray
    seen: int
    """How many values of each channel the range is from."""

    @property
    def widths(self) -> np.ndarray:
        return self.high - self.low

    @property
    def width(self) -> float:
        return float(self.high.max() - self.low.min())

    def scaled(self, factors: np.ndarray) -> "Channels":
        return Channels(self.low * factors, self.high * factors, self.variance * factors**2, self.seen)


def measure_channels(model: ir.Model, values: Iterable[ir.Value], calibration: Calibration) -> dict[ir.Value, Channels]:
    """Along axis 1. A tensor that is empty or not finite is left out."""
    values = [value for value in dict.fromkeys(values) if value.shape and isinstance([*value.shape, 0][1], int)]
    values = [value for value in values if len(value.shape or ()) > 1]
    if not values:
        return {}
    fetcher = Fetcher(model, map(name_of, values))

    def read(feeds: Arrays) -> list[np.ndarray]:
        summaries = {name: _summary(arrays[name]) for arrays in fetcher.batches(feeds) for name in arrays}
        return [summaries[name_of(value)] for value in values]

    totals: list[np.ndarray] = []
    samples = calibration.affordable(model, SAMPLES)
    with np.errstate(all="ignore"):
        for summaries in calibration.each(read, samples, "channels", fetcher.workers):
            pairs = zip(totals, summaries, strict=False)
            totals = [np.vstack([np.maximum(old[:2], new[:2]), old[2:] + new[2:]]) for old, new in pairs] or summaries
        found = {}
        for value, total in zip(values, totals, strict=True):
            depth, height, count, first, second = total
            if total.size and np.isfinite(total).all() and count.all():
                seen = samples * math.prod(typical_shape(value)[2:]) * typical_shape(value)[0]
                found[value] = Channels(-depth, height, np.maximum(second / count - (first / count) ** 2, 0), seen)
    return found


def _summary(array: np.ndarray) -> np.ndarray:
    """Rows: the depth below zero, the height above it, the count, the sum, and the sum of squares."""
    planes = array.reshape(*array.shape[:2], int(np.prod(array.shape[2:])))
    # Sums are over a share of each plane, in float64, so that their order does not matter.
    some = planes[:, :, :: planes.shape[2] // 512 * 2 + 1].astype(np.float64)
    with np.errstate(all="ignore"):
        extremes = [-planes.min(axis=(0, 2), initial=0), planes.max(axis=(0, 2), initial=0)]
        count = np.full(planes.shape[1], some.shape[0] * some.shape[2])
        return np.stack([*extremes, count, some.sum(axis=(0, 2)), np.einsum("ncp,ncp->c", some, some)])
