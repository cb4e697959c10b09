"""Roughly how long a graph takes for any choice of integer nodes, from its shapes alone.

The figures are nanoseconds on one x86 core with AVX2, and only their ratios matter. They are constants, so no timing on
the building machine can change an artifact. A back end that knows its integer kernels has a subclass of `Costs`.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.nodes import elements, escapes, float_inputs, kind, source
from stages.lib.int8.parameters import gives_integers

Rates = tuple[float, float, float]
"""The time for each multiplication, each result, and each place that a window reads."""

FLOAT_DENSE, FLOAT_DEPTHWISE, FLOAT_FIRST = (0.025, 0.15, 0.3), (0.06, 0.2, 0.5), (0.045, 0.2, 0.3)
# A Conv on fewer channels than this, as an image has, takes a kernel of its own.
_FEW_CHANNELS = 4
_PER_RESULT, _PER_OTHER_RESULT = {"Sigmoid": 0.3, "Mul": 0.3, "Transpose": 0.37, "MaxPool": 0.6}, 0.33
FREE = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Relu", "Clip")
PER_NODE = 1500
# For each value that an integer depthwise Conv rescales.
_PER_UNSCALED = 0.35
# Where the kernels are not known, integers are taken to need this share of the time.
_USUAL_SHARE = 0.4


@dataclass(frozen=True)
class ConvShape:
    inputs: int
    outputs: int
    groups: int
    taps: int
    places: int

    @classmethod
    def of(cls, node: ir.Node) -> "ConvShape":
        outputs, inputs, *window = layers.weights(node).shape
        groups = layers.groups(node)
        return cls(inputs * groups, outputs, groups, math.prod(window), elements(node.outputs[0]) // outputs)

    @property
    def is_depthwise(self) -> bool:
        return self.inputs == self.outputs == self.groups > 1

    def time(self, rates: Rates, block: int = 1) -> float:
        """With a kernel that works on whole blocks of input channels."""
        inputs = self.inputs // self.groups
        products = self.outputs * (inputs + -inputs % block) * self.taps
        return self.places * (products * rates[0] + self.outputs * rates[1] + self.taps * (self.taps > 1) * rates[2])


class Costs:
    knows_kernels = False
    """If not, no node is kept in float for the sake of speed."""

    def __init__(self, graph: ir.Graph) -> None:
        self._in_float = {node: round(self.time_in_float(node)) for node in graph}
        self.float_time = max(sum(self._in_float.values()), 1)

    def time_in_float(self, node: ir.Node) -> float:
        results = sum(map(elements, node.outputs))
        if kind(node) in FREE:
            return 0.0
        if kind(node) == "Conv" and layers.has_weights(node):
            conv = ConvShape.of(node)
            if conv.is_depthwise or conv.inputs // conv.groups < _FEW_CHANNELS:
                return PER_NODE + conv.time(FLOAT_DEPTHWISE if conv.is_depthwise else FLOAT_FIRST)
            return PER_NODE + conv.time(FLOAT_DENSE, block=8)
        if layers.is_counted(node):
            return PER_NODE + layers.multiplications(node) * FLOAT_DENSE[0] + results * FLOAT_DENSE[1]
        return PER_NODE + results * _PER_RESULT.get(kind(node), _PER_OTHER_RESULT)

    def gain(self, node: ir.Node) -> int:
        """What running it in integers saves."""
        return round(self._in_float[node] * (1 - _USUAL_SHARE))

    def conversion(self, value: ir.Value) -> int:
        """Rounding a tensor, or widening it again."""
        return round(elements(value) / 4)

    def of_unscaling(self, gates: Collection[ir.Node]) -> float:
        """A depthwise Conv before each, as a share of the float model's time."""
        return sum(elements(source(gate)) for gate in gates) * _PER_UNSCALED / self.float_time

    def share(self, integer: Collection[ir.Node]) -> float:
        """The time with these nodes in integers, over the float model's. It does not depend on their order."""
        converted: set[ir.Value] = set()
        for node in integer:
            converted.update(value for value in float_inputs(node) if not gives_integers(value.producer(), integer))
            if gives_integers(node, integer):
                converted.update(v for v in node.outputs if escapes(v) or any(r not in integer for r in v.consumers()))
        return 1 + (sum(map(self.conversion, converted)) - sum(map(self.gain, integer))) / self.float_time
