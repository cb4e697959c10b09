"""A sample of what each layer multiplies its weights by, as levels of the input's grid."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from stages.lib.graph import layers
from stages.lib.graph.fetcher import Fetcher
from stages.lib.graph.nodes import attribute, kind, source
from stages.lib.graph.runtime import Arrays
from stages.lib.graph.walk import name_of
from stages.lib.int8.auto.grids import Grid
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.portable import portable

SAMPLES = 64
TOTAL_BYTES = 250_000_000
MOST_ROWS = 16384
ROWS_PER_WEIGHT = 32


def sample_patches(
    model: ir.Model, nodes: Sequence[ir.Node], grids: Mapping[ir.Value, Grid], calibration: Calibration
) -> dict[ir.Node, np.ndarray]:
    """For each layer, rows of inputs in the order of one output channel's weights, group after group."""
    if not nodes:
        return {}
    count = max(1, min(calibration.affordable(model, SAMPLES), min(calibration.held_back(model))))
    sizes = [layers.weights(node)[0].size for node in nodes]
    most = min(MOST_ROWS, TOTAL_BYTES // sum(size * layers.groups(n) for size, n in zip(sizes, nodes, strict=True)))
    rows = [math.ceil(min(most, max(2048, ROWS_PER_WEIGHT * size)) / count) or 1 for size in sizes]
    readers: dict[str, list[tuple[ir.Node, int]]] = {}
    for node, wanted in zip(nodes, rows, strict=True):
        readers.setdefault(name_of(source(node)), []).append((node, wanted))
    fetcher = Fetcher(portable(model), readers)

    def read(feeds: Arrays) -> dict[ir.Node, np.ndarray]:
        return {
            node: grids[source(node)].levels(np.nan_to_num(_patches(node, arrays[name], wanted)))
            for arrays in fetcher.batches(feeds)
            for name in arrays
            for node, wanted in readers[name]
        }

    found = list(calibration.each(read, count, "weights", fetcher.workers))
    return {node: np.concatenate([sample.pop(node) for sample in found]) for node in nodes}


def _spread(total: int, wanted: int) -> np.ndarray:
    """Steps of the golden ratio, which fall in step with no row or column."""
    if wanted >= total:
        return np.arange(total)
    return ((np.arange(1, wanted + 1) * 0.6180339887498949) % 1 * total).astype(np.int64)


def _patches(node: ir.Node, array: np.ndarray, wanted: int) -> np.ndarray:
    if kind(node) != "Conv":
        rows = array.reshape(-1, array.shape[-1])
        return rows[_spread(len(rows), wanted)]
    kernel = layers.weights(node).shape[2:]
    rank = len(kernel)
    strides, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    pads = layers.padding(node, array.shape[2:])
    if any(pads):
        array = np.pad(array, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    windows = sliding_window_view(array, spans, axis=tuple(range(2, 2 + rank)))
    windows = np.moveaxis(windows[tuple(slice(None, None, step) for step in (1, 1, *strides, *dilations))], 1, 1 + rank)
    places = windows.shape[: 1 + rank]
    picked = windows[np.unravel_index(_spread(math.prod(places), wanted), places)]
    return picked.reshape(len(picked), math.prod(picked.shape[1:]))
