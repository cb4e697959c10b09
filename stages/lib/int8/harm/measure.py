"""The noise that each rounded tensor, and each layer's rounded weights, put into a model's endpoints.

Random signs at the endpoints are sent back through the float model. Their gradient at a tensor, times that tensor's
real rounding error, is the error's effect on the endpoints, to first order. The model itself stays exact, so a last bit
that differs between CPUs changes a figure by about as little; in a quantized run it would grow from layer to layer.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from stages.lib.core.console import progress
from stages.lib.core.parallel import ordered_map
from stages.lib.graph.fetcher import Fetcher
from stages.lib.graph.nodes import constant, kind, source
from stages.lib.graph.one_node import run_node
from stages.lib.graph.runtime import Arrays
from stages.lib.graph.walk import ancestors, descendants, name_of
from stages.lib.int8.auto.grids import Grid
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.harm.endpoints import is_float_tensor, planes
from stages.lib.int8.harm.gradients import Pass, input_gradient, signs
from stages.lib.int8.harm.windows import settings_of
from stages.lib.int8.portable import SUMMED_IN_LANES, portable

# Values handled at once, so that they stay in the cache.
_BLOCK = 1 << 16

WeightErrors = Callable[[], Sequence[np.ndarray]]
"""Gives a layer's rounded weights minus its exact ones, and the same for its bias if it has one."""


@dataclass
class Harm:
    """Noise power as a share of the endpoints' own variance, so that 0.01 is an SQNR of 20 dB. All of it adds up."""

    rounding: dict[ir.Value, np.ndarray] = field(default_factory=dict)
    """For each channel."""
    clipping: dict[ir.Value, float] = field(default_factory=dict)
    weights: dict[ir.Node, float] = field(default_factory=dict)

    def add(self, other: "Harm", share: float) -> None:
        for value, noise in other.rounding.items():
            known = self.rounding.get(value, np.zeros_like(noise))
            # The number of channels can depend on the sample.
            alike = known.shape == noise.shape
            self.rounding[value] = known + noise * share if alike else np.array([known.sum() + noise.sum() * share])
            self.clipping[value] = self.clipping.get(value, 0.0) + other.clipping[value] * share
        for node, power in other.weights.items():
            self.weights[node] = self.weights.get(node, 0.0) + power * share


def measure_harm(
    model: ir.Model,
    spreads: Mapping[str, np.ndarray],
    grids: Mapping[ir.Value, Grid],
    weights: Mapping[ir.Node, WeightErrors],
    calibration: Calibration,
    indices: Sequence[int],
) -> Harm:
    """`spreads` names the endpoints, and `indices` the calibration samples."""
    sweep = _Sweep(model, spreads, grids, weights)

    def measure(index: int) -> Harm:
        with np.errstate(all="ignore"):
            return sweep.run(calibration.inputs(index), np.random.default_rng(index))

    total = Harm()
    for harm in progress(ordered_map(measure, indices, sweep.workers), len(indices), "ranking tensors"):
        total.add(harm, 1 / len(indices))
    return total


class _Sweep:
    def __init__(
        self,
        model: ir.Model,
        spreads: Mapping[str, np.ndarray],
        grids: Mapping[ir.Value, Grid],
        weights: Mapping[ir.Node, WeightErrors],
    ) -> None:
        self._graph, self._spreads, self._grids, self._weights = model.graph, spreads, grids, weights
        self._values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        rounded = [*grids, *(node.outputs[0] for node in weights)]
        after = descendants(model.graph, rounded)
        self._affected = {*rounded, *(value for node in after for value in node.outputs)}
        self._nodes = ancestors(self._values[name] for name in spreads)
        names = [name_of(v) for node in model.graph if node in self._nodes for v in node.outputs if v.name]
        self._fetcher = Fetcher(portable(model), names)
        self.workers = self._fetcher.workers

    def run(self, feeds: Arrays, random: np.random.Generator) -> Harm:
        harm, pending = Harm(), dict[ir.Value, np.ndarray]()
        for node, arrays in self._backwards(feeds):
            outputs = [arrays.get(name_of(value)) for value in node.outputs]
            gradients = [self._arrive(value, arrays, pending, random, harm) for value in node.outputs]
            if any(gradient is not None for gradient in gradients):
                inputs = [arrays.get(name_of(value), constant(value)) if value else None for value in node.inputs]
                if kind(node) in SUMMED_IN_LANES and inputs[0] is None:
                    # A segment began among the nodes that stand in for it. Its result has the same shape.
                    inputs[0] = outputs[0]
                if node in self._weights:
                    harm.weights[node] = self._weight_noise(node, arrays[name_of(source(node))], gradients[0])
                step = Pass(node, inputs, outputs, gradients, random)  # type: ignore[arg-type]  # See Pass.
                for index, value in enumerate(node.inputs):
                    if value is not None and value in self._affected and is_float_tensor(value):
                        gradient = input_gradient(step, index)
                        pending[value] = pending[value] + gradient if value in pending else gradient
                del step, inputs
            for value in node.outputs:
                arrays.pop(name_of(value), None)
            del outputs, gradients
        for value in self._graph.inputs:
            self._arrive(value, feeds, pending, random, harm)
        return harm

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
        harm: Harm,
    ) -> np.ndarray | None:
        """The whole gradient of a tensor whose readers are all done. Its harm is recorded."""
        gradient = pending.pop(value, None)
        if value.name in self._spreads and (array := arrays[name_of(value)]).size:
            weight = 1 / self._spreads[name_of(value)][:, None] / np.float32(np.sqrt(array.size * len(self._spreads)))
            seed = signs(random, planes(array).shape)
            seed = np.multiply(seed, weight, out=seed).reshape(array.shape)
            gradient = seed if gradient is None else gradient + seed
        if gradient is not None and value in self._grids:
            found = _tensor_noise(planes(arrays[name_of(value)]), planes(gradient), self._grids[value])
            harm.rounding[value], harm.clipping[value] = found
        return gradient

    def _weight_noise(self, node: ir.Node, x: np.ndarray, gradient: np.ndarray | None) -> float:
        if gradient is None:
            return 0.0
        error = run_node(node.op_type, x, *self._weights[node](), **settings_of(node))
        return float(_squares(np.einsum("ncp,ncp->c", planes(error), planes(gradient))).sum())


def _tensor_noise(x: np.ndarray, gradient: np.ndarray, grid: Grid) -> tuple[np.ndarray, float]:
    """Effects add up within a channel before they are squared, so an error that leans one way counts in full."""
    effects = np.zeros((2, x.shape[1]), np.float32)
    step = max(1, _BLOCK // max(x.shape[0] * x.shape[2], 1))
    for start in range(0, x.shape[1], step):
        block = slice(start, start + step)
        exact = x[:, block] * np.float32(1 / grid.scale)
        inside = exact
        if exact.size and (exact.min() < -grid.zero or exact.max() > 255 - grid.zero):
            inside = exact.clip(-grid.zero, 255 - grid.zero)
            effects[1, block] = np.einsum("ncp,ncp->c", np.subtract(inside, exact, out=exact), gradient[:, block])
        error = np.rint(inside)
        effects[0, block] = np.einsum("ncp,ncp->c", np.subtract(error, inside, out=error), gradient[:, block])
    rounding, clipping = _squares(effects) * grid.scale**2
    return rounding, float(clipping.sum())


def _squares(effects: np.ndarray) -> np.ndarray:
    """A gradient that is not finite, as that of a square root at zero, says nothing."""
    return np.square(np.where(np.isfinite(effects), effects, 0), dtype=np.float64)
