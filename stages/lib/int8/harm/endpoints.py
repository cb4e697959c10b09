"""Where the error of a quantized model is measured: at the results of its last layers.

A decoder's outputs would mislead, since box coordinates in pixels swamp scores below 1. For the same reason each
channel's error is taken relative to that channel's own spread.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.nodes import is_activation, kind, sole_reader, source
from stages.lib.graph.walk import ancestors, descendants, reads

SELECTING = ("TopK", "NonMaxSuppression", "NonZero", "ArgMax", "ArgMin")
# A channel that hardly varies in a few samples must not count for much more than the others.
_SHARE_OF_MEAN_VARIANCE = 0.25


def is_float_tensor(value: ir.Value) -> bool:
    """As opposed to a sequence of them."""
    return is_activation(value) and isinstance(value.type, ir.TensorType)


def real_layers(graph: ir.Graph) -> list[ir.Node]:
    """Without the weighted sums of probabilities that box decoders take."""

    def decodes(node: ir.Node) -> bool:
        before = source(node).producer()
        while before is not None and kind(before) in ("Reshape", "Transpose"):
            before = source(before).producer()
        return kind(before) == "Softmax" and layers.has_weights(node) and len(layers.weights(node)) == 1

    return [node for node in layers.layers(graph) if not decodes(node)]


def endpoints(graph: ir.Graph) -> list[ir.Value]:
    """What the network hands to its float tail or to the caller, and the scores that it selects rows by."""
    ending = real_layers(graph)
    # Pooling averages noise away, so what it gives is nearer to the answer than what it reads.
    pools = [node for node in graph if kind(node) in ("GlobalAveragePool", "AveragePool")]
    body = ancestors(node.outputs[0] for node in (*ending, *pools))
    computed = descendants(graph, (node.outputs[0] for node in ending)).union(ending) & body
    outside = [node for node in graph if node not in body or kind(node) in SELECTING]
    found = [*graph.outputs, *(value for node in outside for value in _values_read(node))]
    return list(dict.fromkeys(_clipped(v) for v in found if is_float_tensor(v) and v.producer() in computed))


def _values_read(node: ir.Node) -> list[ir.Value]:
    return [] if kind(node) in ("Shape", "Size") else reads(node)


def _clipped(value: ir.Value) -> ir.Value:
    """An integer Conv clips as it rounds, so its result exists only after a Relu that follows it."""
    reader = sole_reader(value)
    return _clipped(reader.outputs[0]) if reader is not None and kind(reader) in ("Relu", "Clip") else value


def planes(array: np.ndarray) -> np.ndarray:
    """As batch x channels x places, taking axis 1 for the channels."""
    if array.ndim < 2:
        return array.reshape(1, 1, array.size)
    return array.reshape(*array.shape[:2], int(np.prod(array.shape[2:])))


def moments(array: np.ndarray) -> np.ndarray:
    """For each channel: the count, the sum and the sum of squares of a share of its finite values."""
    some = planes(array)
    some = some[:, :, :: some.shape[2] // 2048 * 2 + 1].astype(np.float64)
    finite = np.isfinite(some)
    some = np.where(finite, some, 0)
    return np.stack([finite.sum(axis=(0, 2)), some.sum(axis=(0, 2)), np.einsum("ncp,ncp->c", some, some)])


def spreads(by_sample: Sequence[np.ndarray]) -> np.ndarray:
    """Each channel's standard deviation from its `moments`, or one for all where a channel has too few values."""
    alike = len({each.shape for each in by_sample}) == 1
    if alike and (totals := np.sum(by_sample, axis=0)).size and totals[0].min() > 2 * len(by_sample):
        count, first, second = totals
    else:
        count, first, second = np.sum([each.sum(axis=1, keepdims=True) for each in by_sample], axis=0)
    count = np.maximum(count, 1)
    variance = np.maximum(second / count - (first / count) ** 2, 0)
    # A constant has no spread, so its size stands in.
    floor = max(_SHARE_OF_MEAN_VARIANCE * variance.mean(), 1e-4 * (second / count).mean()) or 1.0
    return np.sqrt((variance + floor) / (1 + _SHARE_OF_MEAN_VARIANCE)).astype(np.float32)
