"""Rounds a layer's weights with GPTQ (Frantar et al., 2022), and corrects its bias for the mean error that is left.

The weights are rounded one input at a time. Each error is passed on to the inputs that can make up for it, as the
covariance of a sample of the layer's real inputs says. The covariances are sums of small integers, exact in any
order, so the result does not depend on how a linear algebra library splits its work.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.nodes import attribute, kind, name_of, source
from stages.lib.graph.runtime import Arrays, Fetcher
from stages.lib.int8.calibration import Calibration, portable
from stages.lib.int8.parameters import QuantParams, Rounded
from stages.lib.int8.recipe import Recipe

# Errors pass only within a block of inputs, which keeps the time linear in a layer's size.
BLOCK = 576
_STRIP = 32
# So many products of two levels from -128 to 127 add up exactly in float32, which is twice as quick as float64.
_ROWS_AT_ONCE, _VALUES_AT_ONCE = 1024, 1 << 22
DAMPING = 0.01
_LARGEST_BIAS = 2**27
# Without VNNI, x86 kernels add the products of two neighbouring inputs in 16 bits, and clip the sum. Inputs reach 255,
# so it always fits if the two weights add up to at most this either way.
LARGEST_PAIR = 128
SAMPLES = 64
TOTAL_BYTES = 250_000_000
MOST_ROWS = 16384
ROWS_PER_WEIGHT = 32
Shape = tuple[int, ...]


def round_weights(
    node: ir.Node, patches: np.ndarray, params: QuantParams, recipe: Recipe, integer: bool = True
) -> Rounded:
    """For an `integer` kernel, no pair of weights can overflow, and so every x86 CPU gives the same sums."""
    weights, bias, groups = layers.weights(node), layers.bias(node), layers.groups(node)
    top = 63 if recipe.reduce_range else 127
    flat = weights.reshape(len(weights), -1)
    paired = integer and recipe.weights == "int8"
    partner = partners(weights.shape, groups) if paired else np.full(flat.shape[1], -1)
    scales = np.abs(flat).max(axis=1) / top
    if paired:
        scales = np.maximum(scales, largest_pairs(weights, groups) / LARGEST_PAIR)
    # A channel with almost no weights may still have a bias, which must fit an int32.
    scales = np.maximum(scales, np.abs(bias) / params.scale / _LARGEST_BIAS)
    scales = np.maximum(scales, max(scales.max() * 1e-9, 1e-15)).astype(np.float32)
    if not recipe.per_channel:
        scales = np.full_like(scales, scales.max())

    exact = (flat / scales[:, None]).reshape(groups, -1, flat.shape[1])
    rows = patches.reshape(len(patches), groups, flat.shape[1]).transpose(1, 0, 2)
    levels, drift = _Levels(exact.shape, partner, top), np.zeros(exact.shape[:2])
    size = math.ceil(flat.shape[1] / math.ceil(flat.shape[1] / BLOCK))
    for start in range(0, flat.shape[1], size):
        block = slice(start, start + size)
        mean, products = _moments(rows[:, :, block], params.zero)
        # Only a bias can take up the mean, and MatMul has none.
        mean *= kind(node) != "MatMul"
        covariance = products - mean[:, :, None] * mean[:, None]
        _round_block(exact[:, :, block], covariance, len(patches), levels, start)
        drift += np.einsum("goi,gi->go", levels.found[:, :, block] - exact[:, :, block], mean)
    return Rounded(levels.found.reshape(weights.shape), scales, bias - np.rint(drift.ravel()) * scales * params.scale)


def partners(shape: tuple[int, ...], groups: int = 1) -> np.ndarray:
    """For each weight of one output channel, the index of the weight that it is added to, or -1.

    `shape` has the output channels first. ONNX Runtime's kernels go through the input channels at one place of the
    window, then through those at the next. Its depthwise kernels add no pairs.
    """
    found = np.full(math.prod(shape[1:]), -1)
    if groups == 1 or shape[:2] != (groups, 1):
        order = np.arange(len(found)).reshape(shape[1], -1).T.ravel()
        first, second = order[:-1:2], order[1::2]
        found[first], found[second] = second, first
    return found


def largest_pairs(weights: np.ndarray, groups: int = 1) -> np.ndarray:
    """The largest magnitude of a pair's sum, for each output channel."""
    flat, partner = weights.reshape(len(weights), -1), partners(weights.shape, groups)
    first = np.flatnonzero(partner > np.arange(len(partner)))
    return np.abs(flat[:, first].astype(np.float32) + flat[:, partner[first]]).max(axis=1, initial=0)


def _moments(rows: np.ndarray, zero: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean of each input, and of each product of two. The sums are taken around the middle level first."""
    groups, count, size = rows.shape
    middle, step = 128, max(1, min(_ROWS_AT_ONCE, _VALUES_AT_ONCE // (groups * size)))
    sums, products = np.zeros((groups, size)), np.zeros((groups, size, size))
    for start in range(0, count, step):
        inputs = np.subtract(rows[:, start : start + step], middle, dtype=np.float32)
        sums += inputs.sum(axis=1)
        products += inputs.transpose(0, 2, 1) @ inputs
    shift = middle - int(zero)
    products += shift * (sums[:, :, None] + sums[:, None]) + count * shift**2
    return (sums + count * shift) / max(count, 1), products / max(count, 1)


class _Levels:
    """The weights that are rounded so far. The second of a pair takes what room the first has left."""

    def __init__(self, shape: tuple[int, ...], partner: np.ndarray, top: int) -> None:
        self._by_input = np.zeros((shape[2], *shape[:2]), np.int8)
        self._partner, self._top = partner, top
        self.found = self._by_input.transpose(1, 2, 0)

    def settle(self, index: int, target: np.ndarray) -> np.ndarray:
        level = np.rint(target)
        if self._partner[index] >= 0:
            taken = self._by_input[self._partner[index]]
            level = np.maximum(np.minimum(level + taken, LARGEST_PAIR), -LARGEST_PAIR) - taken
        self._by_input[index] = np.maximum(np.minimum(level, self._top), -self._top)
        return self._by_input[index]


def _round_block(exact: np.ndarray, covariance: np.ndarray, count: int, levels: _Levels, offset: int) -> None:
    """`exact` is groups x outputs x inputs. The inputs that vary most go first, while most others can still help."""
    size = exact.shape[2]
    variances = np.einsum("gii->gi", covariance)
    order = np.argsort(variances.sum(axis=0), kind="stable")
    # Few rows give a covariance that fits only them, so it is drawn toward its diagonal.
    variances += variances * size / max(count, 1) / 2 + DAMPING * variances.mean(axis=1, keepdims=True) + 1 / 12
    lower = np.linalg.cholesky(covariance[:, order][:, :, order])[:, ::-1, ::-1]
    feedback = np.ascontiguousarray((lower / np.einsum("gii->gi", lower)[:, None]).transpose(0, 2, 1))
    order = order[::-1]

    wanted = np.ascontiguousarray(exact.transpose(0, 2, 1)[:, order], np.float64)
    errors = np.zeros_like(wanted)
    for start in range(0, size, _STRIP):
        strip = slice(start, start + _STRIP)
        targets = wanted[:, strip] + feedback[:, strip, :start] @ errors[:, :start]
        for row in range(start, min(start + _STRIP, size)):
            target = targets[:, row - start] + (feedback[:, row : row + 1, start:row] @ errors[:, start:row])[:, 0]
            errors[:, row] = wanted[:, row] - levels.settle(offset + order[row], target)


def sample_patches(
    model: ir.Model, nodes: Sequence[ir.Node], params_of: Mapping[ir.Value, QuantParams], calibration: Calibration
) -> dict[ir.Node, list[np.ndarray]]:
    """For each layer and sample, rows of inputs in the order of one output channel's weights, group after group."""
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
            node: params_of[source(node)].levels(_finite(_patches(node, arrays[name], wanted)))
            for arrays in fetcher.batches(feeds)
            for name in arrays
            for node, wanted in readers[name]
        }

    found = list(calibration.each(read, count, "sampling the layers' inputs", fetcher.workers))
    return {node: [sample.pop(node) for sample in found] for node in nodes}


def _finite(values: np.ndarray) -> np.ndarray:
    return values if np.isfinite(values).all() else np.nan_to_num(values)


def _spread(total: int, wanted: int) -> np.ndarray:
    """Steps of the golden ratio, which fall in step with no row or column."""
    if wanted >= total:
        return np.arange(total)
    return ((np.arange(1, wanted + 1) * 0.6180339887498949) % 1 * total).astype(np.int64)


def _patches(node: ir.Node, array: np.ndarray, wanted: int) -> np.ndarray:
    if kind(node) != "Conv":
        rows = array.reshape(-1, array.shape[-1])
        return rows[_spread(len(rows), wanted)]
    kernel, lengths = layers.weights(node).shape[2:], array.shape[2:]
    strides, dilations = (tuple(attribute(node, name, [1] * len(kernel))) for name in ("strides", "dilations"))
    batches, places, outside = _windows(
        len(array), lengths, kernel, strides, dilations, tuple(layers.padding(node, lengths)), wanted
    )
    planes = array.reshape(*array.shape[:2], math.prod(lengths))
    picked = (
        planes[batches[:, None], :, places] if len(array) > 1 else planes[0].take(places, axis=1).transpose(1, 2, 0)
    )
    picked[outside] = 0
    return picked.transpose(0, 2, 1).reshape(len(picked), picked.shape[1] * picked.shape[2])


@functools.lru_cache(512)
def _windows(
    batch: int, lengths: Shape, kernel: Shape, strides: Shape, dilations: Shape, pads: Shape, wanted: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each sampled window: its image, the place in a plane of each tap, and which taps lie in the padding."""
    before, after = np.reshape(pads, (2, -1))
    counts = (lengths + before + after - np.subtract(kernel, 1) * dilations - 1) // strides + 1
    batches, *corners = np.unravel_index(_spread(batch * math.prod(counts), wanted), (batch, *counts))
    taps = np.indices(kernel).reshape(len(kernel), -1).T * dilations
    spots = (np.column_stack(corners) * strides - before)[:, None] + taps
    outside = ((spots < 0) | (spots >= lengths)).any(axis=2)
    return batches, np.ravel_multi_index(tuple(spots.transpose(2, 0, 1)), lengths, mode="clip"), outside
