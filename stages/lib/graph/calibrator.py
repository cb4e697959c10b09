"""The streaming calibrator: one pass over the samples, in memory that does not grow with their number.

It keeps each tensor's range, and a histogram from which every calibration method finds its own. A bin is the upper 16
bits of a float32: 128 bins to each power of two. The bins are fixed, so counts can be added in any order, and no second
pass is needed once the range is known.
"""

import math
import mmap
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from stages.lib.declare.errors import UserError
from stages.lib.graph.nodes import name_of
from stages.lib.graph.runtime import Arrays, Fetcher
from stages.lib.step.files import read_json, write_json
from stages.lib.step.parallel import ordered_map

BINS = 1 << 16
GRID_BITS = 10
VALUES_PER_TENSOR = 4096
_REARRANGING = {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "DepthToSpace", "SpaceToDepth"}
_INCREASING: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    "Tanh": np.tanh,
}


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


@dataclass(frozen=True)
class _Reading:
    """What one sample adds to the statistics, with an entry for each measured tensor."""

    lows: np.ndarray
    highs: np.ndarray
    bins: list[np.ndarray]
    strides: list[int]

    def add(self, row: int, flat: np.ndarray, phase: int) -> None:
        self.lows[row], self.highs[row] = flat.min(initial=np.inf), flat.max(initial=-np.inf)
        stride = self.strides[row] = _stride(flat.size)
        self.bins[row] = bins_of(flat[phase % stride :: stride])


class Calibrator:
    """Statistics of the named tensors, or of every float activation.

    Fetching a tensor costs about as much as computing it, so some statistics are derived from a node's inputs.
    """

    def __init__(self, model: ir.Model, names: Iterable[str] | None = None) -> None:
        graph = model.graph
        values = [*graph.inputs, *(value for node in graph for value in node.outputs if value.name)]
        floats = [name_of(value) for value in values if value.type == ir.TensorType(ir.DataType.FLOAT)]
        self._names = floats if names is None else list(names)

        needed = set(self._names)
        self._derived: list[ir.Node] = []
        for node in reversed(graph):
            if node.outputs[0].name in needed and _is_derivable(node):
                self._derived.insert(0, node)
                needed.remove(name_of(node.outputs[0]))
                needed.update(name_of(value) for value in _sources(node))
        self._measured = [name_of(value) for value in values if value.name in needed]
        self._rows = {name: row for row, name in enumerate(self._measured)}
        self._fetcher = Fetcher(model, self._measured)
        self.workers = self._fetcher.workers

    def gather(self, samples: Iterable[Arrays], sample_names: Sequence[str] = ()) -> Statistics:
        count = len(self._measured)
        lows, highs = np.full(count, np.inf), np.full(count, -np.inf)
        histograms = _untouched_zeros(count)
        faults: dict[int, str] = {}
        for index, reading in enumerate(ordered_map(self._read, samples, self.workers)):
            lows, highs = np.minimum(lows, reading.lows), np.maximum(highs, reading.highs)
            for row in np.flatnonzero(~((reading.lows > -np.inf) & (reading.highs < np.inf))).tolist():
                faults.setdefault(row, sample_names[index] if sample_names else f"sample {index + 1}")
            for histogram, bins, stride in zip(histograms, reading.bins, reading.strides, strict=True):
                np.add.at(histogram, bins, stride)

        found = Statistics()
        for row, name in enumerate(self._measured):
            bins = np.flatnonzero(histograms[row])
            low, high = (0.0, 0.0) if lows[row] > highs[row] else (float(lows[row]), float(highs[row]))
            found[name] = TensorStatistics.of(low, high, bins, histograms[row][bins], faults.get(row))
        for node in self._derived:
            found[name_of(node.outputs[0])] = _derive(node, [found[name_of(value)] for value in _sources(node)])
        return Statistics({name: found[name] for name in self._names})

    def _read(self, feeds: Arrays) -> _Reading:
        # Where the stride starts depends on the sample's content, and so not on its place in the order.
        phase = sum(zlib.crc32(array.ravel()[::61].tobytes()) for array in feeds.values())
        count = len(self._measured)
        reading = _Reading(np.empty(count), np.empty(count), [np.empty(0)] * count, [0] * count)
        for tensors in self._fetcher.batches(feeds):
            for name in tensors:
                reading.add(self._rows[name], tensors[name].ravel(), phase)
        return reading


def _stride(size: int) -> int:
    """A step with no factor in common with the tensor's size, so that it samples all channels and places evenly."""
    stride = max(1, size // VALUES_PER_TENSOR)
    while size and math.gcd(stride, size) != 1:
        stride += 1
    return stride


def _untouched_zeros(rows: int) -> np.ndarray:
    """Memory is taken only by the pages that are written, and a tensor's values fill few of its bins."""
    memory = mmap.mmap(-1, max(rows, 1) * BINS * 8, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.int64).reshape(-1, BINS)[:rows]


def _sources(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs[: None if node.op_type == "Concat" else 1] if value is not None]


def _is_derivable(node: ir.Node) -> bool:
    if node.domain or node.op_type not in {*_REARRANGING, *_INCREASING, "Concat"}:
        return False
    # An empty tensor has no range to pass on, and one of open shape may turn out empty.
    return all(
        not value.is_initializer() and value.shape is not None and value.shape.is_static() and 0 not in value.shape
        for value in _sources(node)
    )


def _derive(node: ir.Node, sources: Sequence[TensorStatistics]) -> TensorStatistics:
    bounds = np.array([np.min([s.low for s in sources]), np.max([s.high for s in sources])])
    bins, counts = np.concatenate([s.bins for s in sources]), np.concatenate([s.counts for s in sources])
    if function := _INCREASING.get(node.op_type):
        bounds, bins = function(bounds), bins_of(function(sources[0].values))
    fault = None if np.isfinite(bounds).all() else next(s.fault for s in sources if s.fault)
    low, high = bounds.astype(np.float32).tolist()
    return TensorStatistics.of(low, high, bins, counts, fault)
