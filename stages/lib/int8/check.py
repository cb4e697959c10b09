"""Compares a simulated INT8 model with float, end to end, on calibration samples that no weight was rounded on.

The error is measured at the endpoints, which are the results of the last layers. A decoder's outputs would mislead,
since box coordinates in pixels swamp scores below 1. For the same reason each channel's error is taken relative to that
channel's own spread. The simulation runs on float kernels, since integer ones differ from CPU to CPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import redirect
from stages.lib.graph.nodes import ancestors, descendants, is_activation, kind, name_of, reads, sole_reader, source
from stages.lib.graph.runtime import Arrays, Session, size_in_bytes
from stages.lib.int8.calibration import Calibration, portable_session
from stages.lib.samples.samples import Sample
from stages.lib.scoring.comparison import Comparison, Measurement
from stages.lib.step.console import progress
from stages.lib.step.parallel import ordered_map, workers_within_budget

SELECTING = ("TopK", "NonMaxSuppression", "NonZero", "ArgMax", "ArgMin")
# A channel that hardly varies in a few samples must not count for much more than the others.
_SHARE_OF_MEAN_VARIANCE = 0.25
# Float results are kept for later trials up to this size, and computed again beyond it.
HELD_BYTES = 200_000_000
_WORKING_TENSORS = 8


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


@dataclass(frozen=True)
class Outcome:
    noise: float
    """At the endpoints, in the units of `Sensitivity`."""
    metrics: dict[str, float]
    """The task's, if there is one."""


class Check:
    def __init__(self, model: ir.Model, calibration: Calibration, indices: Sequence[int], spread_from: int) -> None:
        """`model` is the float graph. The first `spread_from` of the samples give the endpoints' spreads."""
        self._calibration, self.indices = calibration, indices
        ends = endpoints(model.graph)
        self._ends, self._outputs = [*map(name_of, ends)], [*map(name_of, model.graph.outputs)]
        before = ancestors(ends)
        self._picks = [name_of(n.outputs[-1]) for n in model.graph if n in before and kind(n) in SELECTING]
        largest = max(size_in_bytes(value) for node in model.graph for value in node.outputs)
        self._workers = workers_within_budget(_WORKING_TENSORS * largest)
        self._arena = _WORKING_TENSORS * largest < HELD_BYTES * 2
        self._exact = portable_session(model, [*self._ends, *self._picks, *self._outputs], self._arena)
        self._held: dict[int, tuple[Sample, Arrays, Arrays]] = {}

        def summarise(index: int) -> list[np.ndarray]:
            results = self._case(index)[2]
            return [moments(results[name]) for name in self._ends]

        summaries = list(ordered_map(summarise, indices[:spread_from], self._workers))
        self.spreads = {name: spreads([each[row] for each in summaries]) for row, name in enumerate(self._ends)}

    def _case(self, index: int) -> tuple[Sample, Arrays, Arrays]:
        """The sample, the body's inputs, and the float results."""
        if index in self._held:
            return self._held[index]
        sample = self._calibration.samples.load(index)
        inputs = self._calibration.chain.before(sample.feeds)
        results = self._exact.run(inputs)
        if (len(self._held) + 1) * sum(array.nbytes for array in (*inputs.values(), *results.values())) < HELD_BYTES:
            self._held[index] = sample, inputs, results
        return sample, inputs, results

    def run(self, simulation: ir.Model) -> Outcome:
        calibration, task = self._calibration, self._calibration.task
        comparison = task and Comparison(task, calibration.samples, picks_rows=calibration.picks_rows)
        free = portable_session(simulation, [*self._ends, *self._outputs], self._arena)
        following = self._following(simulation) if self._picks else None

        def compare(index: int) -> tuple[float, Measurement | None]:
            sample, inputs, expected = self._case(index)
            given = free.run(inputs) if comparison or not following else {}
            measured = None
            if comparison:
                both = ({name: results[name] for name in self._outputs} for results in (expected, given))
                measured = comparison.measure(sample, *(calibration.chain.after(inputs, each) for each in both))
            if following:
                given = following.run(inputs | {f"given/{name}": expected[name] for name in self._picks})
            return self._noise(expected, given), measured

        total = 0.0
        for noise, measured in progress(ordered_map(compare, self.indices, self._workers), len(self.indices), "check"):
            total += noise / len(self.indices)
            if comparison and measured:
                comparison.record(measured)
        return Outcome(total, comparison.metrics() if comparison else {})

    def _following(self, simulation: ir.Model) -> Session:
        """It selects the rows that the float model selected, so that the two line up."""
        model = simulation.clone()
        values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        for name in self._picks:
            given = ir.val(f"given/{name}", ir.DataType.INT64)
            model.graph.inputs.append(given)
            redirect(values[name], given)
        return portable_session(model, self._ends, self._arena)

    def _noise(self, expected: Arrays, given: Arrays) -> float:
        total = 0.0
        for name, spread in self.spreads.items():
            if expected[name].shape != given[name].shape:
                total += 1
            elif expected[name].size:
                with np.errstate(all="ignore"):
                    errors = planes(given[name] - expected[name])
                    errors /= spread[:, None]
                    errors[~np.isfinite(planes(expected[name]))] = 0
                    total += float(np.nan_to_num(np.square(errors, out=errors).mean(dtype=np.float64), nan=1, posinf=1))
        return total / max(len(self.spreads), 1)
