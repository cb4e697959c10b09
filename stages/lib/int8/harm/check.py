"""Compares a quantized model with float, end to end, on calibration samples that no weight was rounded on.

The quantized model runs on float kernels that imitate the integer ones, since those differ from CPU to CPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from stages.lib.core.console import progress
from stages.lib.core.parallel import ordered_map, workers_within_budget
from stages.lib.graph.editing import redirect
from stages.lib.graph.fetcher import size_in_bytes
from stages.lib.graph.nodes import kind
from stages.lib.graph.runtime import Arrays, Session
from stages.lib.graph.walk import ancestors, name_of
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.harm.endpoints import SELECTING, endpoints, moments, planes, spreads
from stages.lib.int8.portable import portable_session
from stages.lib.samples.samples import Sample
from stages.lib.scoring.comparison import Comparison, Measurement

# Float results are kept for later trials up to this size, and computed again beyond it.
HELD_BYTES = 200_000_000
_WORKING_TENSORS = 8


@dataclass(frozen=True)
class Outcome:
    noise: float
    """At the endpoints, in the units of `Harm`."""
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

    def run(self, simulation: ir.Model, with_noise: bool = True) -> Outcome:
        calibration, task = self._calibration, self._calibration.task
        comparison = task and Comparison(task, calibration.samples, picks_rows=calibration.picks_rows)
        pinned = bool(self._picks) and with_noise
        free = portable_session(simulation, [*self._ends, *self._outputs], self._arena)
        following = self._following(simulation) if pinned else None

        def compare(index: int) -> tuple[float, Measurement | None]:
            sample, inputs, expected = self._case(index)
            given = free.run(inputs) if comparison or not following else {}
            measured = None
            if comparison:
                both = ({name: results[name] for name in self._outputs} for results in (expected, given))
                measured = comparison.measure(sample, *(calibration.chain.after(inputs, each) for each in both))
            if following:
                given = following.run(inputs | {f"given/{name}": expected[name] for name in self._picks})
            return self._noise(expected, given) if with_noise else 0.0, measured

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
