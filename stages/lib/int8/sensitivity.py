"""The sensitivity of each tensor is estimated by backpropagating a random vector from the outputs.

This is Hutchinson's estimator. The vector holds random signs at the endpoints. Its gradient at a tensor, times that
tensor's real rounding error, is the error's effect on the endpoints to first order, and its mean square is the noise
power. One backward pass so ranks every tensor and every layer's weights. The model itself stays exact, so a last bit
that differs between CPUs changes a figure by about as little; in a quantized run it would grow from layer to layer.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import source_name
from stages.lib.graph.nodes import (
    ancestors,
    attribute,
    attribute_values,
    constant,
    descendants,
    dims,
    float_inputs,
    kind,
    name_of,
    sole_reader,
    source,
)
from stages.lib.graph.one_node import run_node
from stages.lib.graph.runtime import Arrays, Fetcher
from stages.lib.int8.calibration import SUMMED_IN_LANES, Calibration, portable
from stages.lib.int8.gradients import Backward, input_gradient, signs
from stages.lib.int8.parameters import CLIPPING, MOVING, QuantParams, is_exact_gate, rounded_tensors
from stages.lib.int8.yardstick import Yardstick, is_float_tensor, planes
from stages.lib.step.console import progress
from stages.lib.step.parallel import ordered_map

# Values handled at once, so that they stay in the cache.
_BLOCK = 1 << 16

WeightErrors = Callable[[], Sequence[np.ndarray]]
"""Gives a layer's rounded weights minus its exact ones, and the same for its bias if it has one."""
Cause = ir.Value | ir.Node
"""A rounded tensor, or a layer with rounded weights."""

_MOST_LISTED = 200


@dataclass
class Sensitivity:
    """Noise power by the yardstick, as the mean over the endpoints. All of it adds up."""

    rounding: dict[ir.Value, np.ndarray] = field(default_factory=dict)
    """For each channel."""
    clipping: dict[ir.Value, float] = field(default_factory=dict)
    weights: dict[ir.Node, float] = field(default_factory=dict)

    def add(self, other: "Sensitivity", share: float) -> None:
        for value, noise in other.rounding.items():
            known = self.rounding.get(value, np.zeros_like(noise))
            # The number of channels can depend on the sample.
            alike = known.shape == noise.shape
            self.rounding[value] = known + noise * share if alike else np.array([known.sum() + noise.sum() * share])
            self.clipping[value] = self.clipping.get(value, 0.0) + other.clipping[value] * share
        for node, power in other.weights.items():
            self.weights[node] = self.weights.get(node, 0.0) + power * share


def estimate_sensitivity(
    model: ir.Model,
    yardstick: Yardstick,
    params_of: Mapping[ir.Value, QuantParams],
    weights: Mapping[ir.Node, WeightErrors],
    calibration: Calibration,
    indices: Sequence[int],
) -> Sensitivity:
    """`indices` names the calibration samples."""
    sweep = _Sweep(model, yardstick, params_of, weights)

    def measure(index: int) -> Sensitivity:
        with np.errstate(all="ignore"):
            return sweep.run(calibration.inputs(index), np.random.default_rng(index))

    total = Sensitivity()
    for sensitivity in progress(ordered_map(measure, indices, sweep.workers), len(indices), "ranking tensors"):
        total.add(sensitivity, 1 / len(indices))
    return total


class _Sweep:
    def __init__(
        self,
        model: ir.Model,
        yardstick: Yardstick,
        params_of: Mapping[ir.Value, QuantParams],
        weights: Mapping[ir.Node, WeightErrors],
    ) -> None:
        self._graph, self._yardstick, self._params_of, self._weights = model.graph, yardstick, params_of, weights
        self._values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        rounded = [*params_of, *(node.outputs[0] for node in weights)]
        after = descendants(model.graph, rounded)
        self._affected = {*rounded, *(value for node in after for value in node.outputs)}
        self._nodes = ancestors(self._values[name] for name in yardstick.units)
        names = [name_of(v) for node in model.graph if node in self._nodes for v in node.outputs if v.name]
        self._fetcher = Fetcher(portable(model), names)
        self.workers = self._fetcher.workers

    def run(self, feeds: Arrays, random: np.random.Generator) -> Sensitivity:
        sensitivity, pending = Sensitivity(), dict[ir.Value, np.ndarray]()
        for node, arrays in self._backwards(feeds):
            outputs = [arrays.get(name_of(value)) for value in node.outputs]
            gradients = [self._arrive(value, arrays, pending, random, sensitivity) for value in node.outputs]
            if any(gradient is not None for gradient in gradients):
                inputs = [arrays.get(name_of(value), constant(value)) if value else None for value in node.inputs]
                if kind(node) in SUMMED_IN_LANES and inputs[0] is None:
                    # A segment began among the nodes that stand in for it. Its result has the same shape.
                    inputs[0] = outputs[0]
                if node in self._weights:
                    sensitivity.weights[node] = self._weight_noise(node, arrays[name_of(source(node))], gradients[0])
                step = Backward(node, inputs, outputs, gradients, random)  # type: ignore[arg-type]  # See Backward.
                for index, value in enumerate(node.inputs):
                    if value is not None and value in self._affected and is_float_tensor(value):
                        gradient = input_gradient(step, index)
                        pending[value] = pending[value] + gradient if value in pending else gradient
                del step, inputs
            for value in node.outputs:
                arrays.pop(name_of(value), None)
            del outputs, gradients
        for value in self._graph.inputs:
            self._arrive(value, feeds, pending, random, sensitivity)
        return sensitivity

    def _backwards(self, feeds: Arrays) -> Iterator[tuple[ir.Node, Arrays]]:
        """The fetcher runs a copy of the graph, whose tensors have the same names."""
        for copies, arrays in self._fetcher.backwards(feeds):
            for copy in reversed(copies):
                value = self._values.get(name_of(copy.outputs[-1]))
                if value is not None and (node := value.producer()) is not None:
                    yield node, arrays

    def _arrive(
        self,
        value: ir.Value,
        arrays: Arrays,
        pending: dict[ir.Value, np.ndarray],
        random: np.random.Generator,
        sensitivity: Sensitivity,
    ) -> np.ndarray | None:
        """The whole gradient of a tensor whose readers are all done. Its noise is recorded."""
        gradient = pending.pop(value, None)
        if value.name in self._yardstick.units and (array := arrays[name_of(value)]).size:
            seed = self._yardstick.gradient(name_of(value), signs(random, array.shape))
            gradient = seed if gradient is None else gradient + seed
        if gradient is not None and value in self._params_of:
            found = _tensor_noise(planes(arrays[name_of(value)]), planes(gradient), self._params_of[value])
            sensitivity.rounding[value], sensitivity.clipping[value] = found
        return gradient

    def _weight_noise(self, node: ir.Node, x: np.ndarray, gradient: np.ndarray | None) -> float:
        if gradient is None:
            return 0.0
        error = run_node(node.op_type, x, *self._weights[node](), **attribute_values(node))
        return float(_squares(np.einsum("ncp,ncp->c", planes(error), planes(gradient))).sum())


def _tensor_noise(x: np.ndarray, gradient: np.ndarray, params: QuantParams) -> tuple[np.ndarray, float]:
    """Effects add up within a channel before they are squared, so an error that leans one way counts in full."""
    effects = np.zeros((2, x.shape[1]), np.float32)
    step = max(1, _BLOCK // max(x.shape[0] * x.shape[2], 1))
    for start in range(0, x.shape[1], step):
        block = slice(start, start + step)
        exact = x[:, block] * np.float32(1 / params.scale)
        inside = exact
        if exact.size and (exact.min() < -params.zero or exact.max() > 255 - params.zero):
            inside = exact.clip(-params.zero, 255 - params.zero)
            effects[1, block] = np.einsum("ncp,ncp->c", np.subtract(inside, exact, out=exact), gradient[:, block])
        error = np.rint(inside)
        effects[0, block] = np.einsum("ncp,ncp->c", np.subtract(error, inside, out=error), gradient[:, block])
    rounding, clipping = _squares(effects) * params.scale**2
    return rounding, float(clipping.sum())


def _squares(effects: np.ndarray) -> np.ndarray:
    """A gradient that is not finite, as that of a square root at zero, says nothing."""
    return np.square(np.where(np.isfinite(effects), effects, 0), dtype=np.float64)


def decibels(noise: float) -> float:
    """As an SQNR."""
    return min(120.0, -10 * math.log10(max(noise, 1e-30)))


def coarse(number: float) -> float:
    """To a quarter of an octave. Every decision compares such numbers, which a last bit almost never moves."""
    return 2 ** (round(math.log2(number) * 4) / 4) if number > 0 else 0.0


def worth_measuring(params_of: Mapping[ir.Value, QuantParams]) -> dict[ir.Value, QuantParams]:
    """Without the tensors that a Relu or Clip takes on with the same parameters, whose noise is that of its result."""
    return {value: params for value, params in params_of.items() if _measured_at(value, params_of) is value}


def _measured_at(value: ir.Value, params_of: Mapping[ir.Value, QuantParams]) -> ir.Value:
    reader = sole_reader(value)
    if reader is not None and kind(reader) in CLIPPING and params_of.get(reader.outputs[0]) == params_of[value]:
        return _measured_at(reader.outputs[0], params_of)
    return value


class Ledger:
    """Adds up the noise for any choice of integer nodes. A tensor that only moves or clips others adds none."""

    def __init__(
        self, graph: ir.Graph, sensitivity: Sensitivity, params_of: Mapping[ir.Value, QuantParams], rounds_results: bool
    ) -> None:
        self._graph, self._params_of, self.sensitivity = graph, params_of, sensitivity
        self.rounds_results = rounds_results
        self._own = {
            value: coarse(noise.sum() + sensitivity.clipping[value]) for value, noise in sensitivity.rounding.items()
        }
        self.measured_at = {value: _measured_at(value, params_of) for value in params_of}
        self._weights = {node: coarse(noise) for node, noise in sensitivity.weights.items()}
        self.new_share = {value: self._share_rounded_anew(value) for value in params_of}

    def of_tensor(self, value: ir.Value) -> float:
        return self._own.get(self.measured_at[value], 0.0)

    def of_weights(self, node: ir.Node) -> float:
        return self._weights.get(node, 0.0)

    def causes(self, integer: Collection[ir.Node]) -> dict[Cause, float]:
        """The noise from each rounding that happens when these nodes run in integers."""
        found: dict[Cause, float] = {}
        for value in rounded_tensors(self._graph, integer):
            if not self.rounds_results and not any(reader in integer for reader in value.consumers()):
                continue
            if noise := self.of_tensor(value) * (self.new_share[value] if value.producer() in integer else 1):
                found[value] = noise
        return found | {node: noise for node, noise in self._weights.items() if node in integer and noise}

    def _share_rounded_anew(self, value: ir.Value) -> float:
        """Of a tensor's noise, when an integer node writes it."""
        node = value.producer()
        if node is not None and is_exact_gate(node, self._params_of):
            return 0.0
        if node is None or kind(node) not in {*MOVING, *CLIPPING, "Max", "Concat"}:
            return 1.0
        moved = [self._params_of.get(each) == self._params_of[value] for each in float_inputs(node)]
        if kind(node) != "Concat" or all(moved) or value not in self.sensitivity.rounding:
            return float(not all(moved))
        noise, shapes = self.sensitivity.rounding[value], [dims(each) for each in float_inputs(node)]
        if attribute(node, "axis") != 1 or sum(shape[1] for shape in shapes if shape) != len(noise):
            return 1 - sum(moved) / len(moved)
        anew = [not same for same, shape in zip(moved, shapes, strict=True) if shape for _ in range(shape[1])]
        return coarse(noise[anew].sum() / (noise.sum() or 1))


def ranking(causes: Mapping[Cause, float]) -> list[dict[str, Any]]:
    """The rows of `tensors` in layers.json, most sensitive first."""
    total = sum(causes.values())
    return [
        describe(cause) | {"share": round(noise / total, 4), "sqnr_db": round(decibels(noise), 1)}
        for cause, noise in sorted(causes.items(), key=lambda item: -item[1])[:_MOST_LISTED]
    ]


def describe(cause: Cause) -> dict[str, Any]:
    if isinstance(cause, ir.Node):
        return {"tensor": source_name(source(cause, 1)), "node": name_of(cause), "kind": "weights"}
    node = cause.producer()
    if node is None:
        return {"tensor": source_name(cause), "node": None, "kind": "input"}
    return {"tensor": source_name(cause), "node": name_of(node), "kind": "result"}
