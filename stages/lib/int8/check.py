"""Compares a simulated INT8 model with float, end to end, on calibration samples that no weight was rounded on.

The simulation runs on float kernels, since integer ones differ from CPU to CPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import redirect
from stages.lib.graph.nodes import ancestors, kind, name_of
from stages.lib.graph.runtime import Arrays, Session, size_in_bytes
from stages.lib.int8.calibration import Calibration, portable_session
from stages.lib.int8.yardstick import (
    SELECTING,
    SELECTING_JITTER,
    USUAL_JITTER,
    Yardstick,
    contrasts,
    endpoints,
    moments,
    moved,
    planes,
)
from stages.lib.samples.samples import Sample
from stages.lib.scoring.comparison import Comparison, Measurement
from stages.lib.step.console import progress
from stages.lib.step.parallel import ordered_map, workers_within_budget

# Float results are kept for later trials up to this size, and computed again beyond it.
HELD_BYTES = 200_000_000
_WORKING_TENSORS = 8


@dataclass(frozen=True)
class Outcome:
    noise: float
    """By the yardstick."""
    plain_noise: float
    """As a share of each channel's variance, over all the endpoints."""
    metrics: dict[str, float]
    """The task's, if there is one."""


class Check:
    def __init__(self, model: ir.Model, calibration: Calibration, indices: Sequence[int]) -> None:
        """`model` is the float graph, which gives the yardstick."""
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
        self.yardstick = self._measure_jitter()

    def _measure_jitter(self) -> Yardstick:
        """A network that selects rows, as a DETR does, picks others for a moved picture, which is no jitter."""
        calibration = self._calibration

        def summarise(index: int) -> tuple[Arrays, Arrays]:
            sample, _, results = self._case(index)
            jitters = {}
            if calibration.layouts and not self._picks:
                inputs = calibration.chain.before(moved(sample.feeds, calibration.layouts))
                other = self._exact.run(inputs)
                with np.errstate(all="ignore"):
                    for name in (name for name in self._ends if other[name].shape == results[name].shape):
                        jitters[name] = moments(contrasts(planes(other[name] - results[name]), calibration.batch))
            return {name: moments(results[name]) for name in self._ends}, jitters

        found = list(
            progress(ordered_map(summarise, self.indices, self._workers), len(self.indices), "measuring jitter")
        )
        results, jitters = (
            {name: [each[name] for each in column if name in each] for name in self._ends}
            for column in zip(*found, strict=True)
        )
        return Yardstick(results, jitters, calibration.batch, SELECTING_JITTER if self._picks else USUAL_JITTER)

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

        def compare(index: int) -> tuple[list[np.ndarray], Measurement | None]:
            sample, inputs, expected = self._case(index)
            given = free.run(inputs) if comparison or not following else {}
            measured = None
            if comparison:
                both = ({name: results[name] for name in self._outputs} for results in (expected, given))
                measured = comparison.measure(sample, *(calibration.chain.after(inputs, each) for each in both))
            if following:
                given = following.run(inputs | {f"given/{name}": expected[name] for name in self._picks})
            return [self.yardstick.noise(name, expected[name], given[name]) for name in self._ends], measured

        totals = np.zeros((max(len(self._ends), 1), 2))
        for noise, measured in progress(
            ordered_map(compare, self.indices, self._workers), len(self.indices), "simulating"
        ):
            totals += np.array(noise or 0) / len(self.indices)
            if comparison and measured:
                comparison.record(measured)
        return Outcome(totals[:, 0].max(), totals[:, 1].mean(), comparison.metrics() if comparison else {})

    def _following(self, simulation: ir.Model) -> Session:
        """It selects the rows that the float model selected, so that the two line up."""
        model = simulation.clone()
        values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        for name in self._picks:
            given = ir.val(f"given/{name}", ir.DataType.INT64)
            model.graph.inputs.append(given)
            redirect(values[name], given)
        return portable_session(model, self._ends, self._arena)
