"""The measure that predicts a model's loss of score from its rounding noise, with no labels and no task.

The noise is compared with the model's jitter: how much its results change when the picture moves by one pixel. No score
rewards that change, so it shows how much noise the model's answers already bear, channel by channel.

Both are measured at the endpoints, which are the results of the last layers. A decoder's outputs would mislead, since
box coordinates in pixels swamp scores below 1. In a map, both are measured in the contrast between neighbouring places,
which is what finds a peak or an edge. The endpoint with the most noise counts.

`benchmarks.int8.yardstick` plots this measure and its rivals against the true loss, and gives `LOSS_AT_JITTER`.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.nodes import ancestors, descendants, is_activation, kind, reads, sole_reader, source
from stages.lib.graph.runtime import Arrays

LOSS_AT_JITTER = 2.0
"""The percent of its score that a model loses to noise as strong as its jitter. Loss grows with the noise's power."""

SELECTING = ("TopK", "NonMaxSuppression", "NonZero", "ArgMax", "ArgMin")
# A contrast takes this share of the neighbour away. With all of it, an error that is the same everywhere would vanish.
NEIGHBOUR = 0.75
# The jitter's power is held between these shares of the channel's variance, since blank pictures have none and noise
# has nothing else. The usual share stands in for a model that takes no picture.
LEAST_JITTER, USUAL_JITTER, MOST_JITTER = 1 / 128, 1 / 32, 1 / 8
# The share that stands in for a model that selects rows.
SELECTING_JITTER = 1.0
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


def moved(feeds: Arrays, layouts: Mapping[str, str]) -> Arrays:
    """With each picture moved down and right by one pixel. `layouts` has an entry such as nchw for each."""
    result = dict(feeds)
    for name, layout in layouts.items():
        for axis in (layout.index("h"), layout.index("w")):
            result[name] = result[name].take(np.maximum(np.arange(feeds[name].shape[axis]) - 1, 0), axis)
    return result


def contrasts(values: np.ndarray, batch: int, backwards: bool = False) -> np.ndarray:
    """Of `planes`, scaled so that white noise keeps its power. `backwards` applies the transpose, for a gradient.

    A matrix with more rows than the `batch` has a place in each row.
    """
    axis = 2 if values.shape[2] > 2 else 0
    if values.shape[axis] <= (2 if axis else 2 * batch):
        return values
    later, earlier = ((*[slice(None)] * axis, part) for part in (slice(1, None), slice(-1)))
    own, neighbour = (earlier, later) if backwards else (later, earlier)
    result = values.copy()
    result[own] -= np.float32(NEIGHBOUR) * values[neighbour]
    return np.multiply(result, np.float32(1 / math.hypot(1, NEIGHBOUR)), out=result)


class Yardstick:
    """Its noise is scaled to be about a share of the endpoints' variance, so that 0.01 is near an SQNR of 20 dB."""

    def __init__(
        self,
        results: Mapping[str, Sequence[np.ndarray]],
        jitters: Mapping[str, Sequence[np.ndarray]],
        batch: int,
        assumed: float = USUAL_JITTER,
    ) -> None:
        """For each endpoint and sample, the `moments` of its values, and of the `contrasts` of their change.

        An endpoint with no sample of the second has the `assumed` jitter.
        """
        self._batch, self.spreads = batch, {name: spreads(each) for name, each in results.items()}
        shares = {
            name: _jitter_shares(jitters[name], spread) if jitters[name] else np.full(spread.shape, assumed)
            for name, spread in self.spreads.items()
        }
        typical = 1 / np.mean([np.mean(1 / each) for each in shares.values()] or [1])
        self.units = {name: np.sqrt(each / typical).astype("f4") * self.spreads[name] for name, each in shares.items()}
        self.loss_per_noise = float(LOSS_AT_JITTER / typical)
        """In percent of the score."""

    def noise(self, name: str, expected: np.ndarray, given: np.ndarray) -> np.ndarray:
        """At one endpoint: by this measure, and then as a plain share of each channel's variance."""
        if expected.shape != given.shape or not expected.size:
            return np.full(2, float(expected.shape != given.shape))
        with np.errstate(all="ignore"):
            errors = planes(given - expected)
            errors[~np.isfinite(planes(expected))] = 0
            pairs = (contrasts(errors, self._batch), self.units[name]), (errors, self.spreads[name])
            powers = [np.mean(np.square(each).mean(axis=(0, 2), dtype=np.float64) / unit**2) for each, unit in pairs]
        return np.nan_to_num(powers, nan=1, posinf=1)

    def gradient(self, name: str, signs: np.ndarray) -> np.ndarray:
        """From random signs in an endpoint's shape. Its product with an error has the mean square of that noise."""
        weights = 1 / self.units[name][:, None] / np.float32(np.sqrt(signs.size * len(self.units)))
        return (contrasts(planes(signs), self._batch, backwards=True) * weights).reshape(signs.shape)


def _jitter_shares(by_sample: Sequence[np.ndarray], spread: np.ndarray) -> np.ndarray:
    by_channel = all(each.shape[1:] == spread.shape for each in by_sample)
    count, _, squares = np.sum([each if by_channel else each.sum(axis=1, keepdims=True) for each in by_sample], axis=0)
    return np.clip(squares / np.maximum(count, 1) / spread.astype(np.float64) ** 2, LEAST_JITTER, MOST_JITTER)
