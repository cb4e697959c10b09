"""What calibration keeps of each tensor: its range, and a histogram from which every method finds its own.

A bin is the upper 16 bits of a float32: 128 bins to each power of two. The bins are fixed, so counts can be added in
any order, and no second pass is needed once the range is known.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.step.files import read_json, write_json

BINS = 1 << 16
GRID_BITS = 10


def round_outward(low: float, high: float) -> tuple[float, float]:
    """Widens a range to a grid of about a thousandth of its size, to hide the last bits, which differ between CPUs."""
    largest = max(abs(low), abs(high))
    if largest == 0:
        return 0.0, 0.0
    step = 2.0 ** (math.frexp(largest * 0.99)[1] - GRID_BITS)
    # Bounds such as 0, 1 and 6 lie exactly on the grid. The slack keeps a last-bit error from adding a whole step.
    slack = 1 / 64
    return math.floor(low / step + slack) * step, math.ceil(high / step - slack) * step


def bins_of(values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


@dataclass(frozen=True)
class TensorStatistics:
    low: float
    high: float
    """`low` and `high` are exact, so they are not finite if any value was not."""
    bins: np.ndarray
    """The bins that are not empty, in ascending order of value."""
    counts: np.ndarray
    """The number of values in each bin. For a large tensor it is estimated from a sample of them."""
    fault: str | None = None
    """The first sample that put NaN or infinity in the tensor."""

    @classmethod
    def of(cls, low: float, high: float, bins: np.ndarray, counts: np.ndarray, fault: str | None) -> "TensorStatistics":
        """Takes bins in any order, and adds up those that repeat."""
        finite = bins & 0x7F80 != 0x7F80
        signed = np.where(bins < 0x8000, bins.astype(np.int32), 0x7FFF - bins.astype(np.int32))[finite]
        # Asking for the index makes the sort stable. NumPy's other sort, in AVX2, gives wrong orders under QEMU.
        ordered, _, position = np.unique(signed, return_index=True, return_inverse=True)
        totals = np.zeros(len(ordered), np.int64)
        np.add.at(totals, position, counts[finite])
        return cls(low, high, np.where(ordered < 0, 0x7FFF - ordered, ordered).astype(np.uint16), totals, fault)

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper bound of each bin, within the range."""
        first = self.bins.astype(np.uint32) << 16
        near, far = first.view(np.float32).astype(np.float64), (first | 0xFFFF).view(np.float32).astype(np.float64)
        lower, upper = np.minimum(near, far), np.maximum(near, far)
        return (lower, upper) if self.fault else (lower.clip(self.low, self.high), upper.clip(self.low, self.high))

    @property
    def values(self) -> np.ndarray:
        lower, upper = self.edges()
        return np.where(self.bins & 0x7FFF, (lower + upper) / 2, 0.0)


class Statistics(dict[str, TensorStatistics]):
    def require_finite(self, names: Iterable[str]) -> None:
        """To be called with the tensors about to be quantized: elsewhere an infinity may be a harmless mask."""
        for name in names:
            if name in self and (sample := self[name].fault):
                raise UserError(
                    f"the tensor {name!r} holds NaN or infinity for {sample}, so it has no range to quantize to. "
                    "Check that sample and `preprocess`, or list the nodes around the tensor in `keep_float`."
                )

    def save(self, folder: Path) -> None:
        index = {
            name: {"range": [repr(tensor.low), repr(tensor.high)], "bins": len(tensor.bins), "fault": tensor.fault}
            for name, tensor in self.items()
        }
        write_json(folder / "tensors.json", index)
        np.save(folder / "bins.npy", np.concatenate([np.zeros(0, np.uint16), *(t.bins for t in self.values())]))
        np.save(folder / "counts.npy", np.concatenate([np.zeros(0, np.int64), *(t.counts for t in self.values())]))

    @classmethod
    def load(cls, folder: Path) -> "Statistics":
        index = read_json(folder / "tensors.json")
        bins, counts = np.load(folder / "bins.npy"), np.load(folder / "counts.npy")
        statistics, start = cls(), 0
        for name, entry in index.items():
            span = slice(start, start := start + entry["bins"])
            low, high = map(float, entry["range"])
            statistics[name] = TensorStatistics(low, high, bins[span], counts[span], entry["fault"])
        return statistics
