"""Roughly how long a graph takes for any choice of integer nodes, from its shapes alone.

The figures are nanoseconds, fitted to profiles of ONNX Runtime on one x86 core with AVX2. Only their ratios matter.
They are constants, so no timing on the building machine can change an artifact.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.nodes import escapes, float_inputs, kind, source
from stages.lib.graph.walk import shape_of, typical_shape
from stages.lib.int8.auto.placement import gives_integers
from stages.lib.int8.auto.runtimes import Runtime

# The quick Conv kernel takes input channels by fours, and 16 or more outputs by eights. The depthwise one takes 16s.
INPUT_STEP, OUTPUT_STEP, FEWEST_OUTPUTS, DEPTHWISE_STEP = 4, 8, 16, 16

# For each multiplication, each result, and each place that a window reads.
_FLOAT_DENSE, _FLOAT_DEPTHWISE, _FLOAT_FIRST = (0.025, 0.15, 0.3), (0.06, 0.2, 0.5), (0.045, 0.2, 0.3)
_QUICK_DENSE, _QUICK_DEPTHWISE = (0.01, 0.25, 2.0), (0.075, 0.1, 1.5)
_SLOW_DENSE, _SLOW_DEPTHWISE = (0.022, 1.5, 5.0), (0.13, 0.1, 1.5)
# For each result: in float, then in integers.
_PER_RESULT = {"Sigmoid": (0.3, 0.33), "Mul": (0.3, 0.3), "Transpose": (0.37, 0.1), "MaxPool": (0.6, 0.6)}
_PER_OTHER_RESULT = (0.33, 0.18)
_FREE = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Relu", "Clip")
# Rounding a value or widening it again, with the change of layout that goes with it.
_PER_CONVERSION = 0.9
_PER_NODE = 1500
# A close call goes to integers, which are smaller, and quicker on CPUs with VNNI.
_WITH_VNNI = 0.9
# Under this, a model's time is mostly the runtime's own, and these figures cannot tell which nodes gain.
_SHORTEST = 300_000
# Where the kernels are not known, integers are taken to need this share of the time.
_USUAL_SHARE = 0.4


def elements(value: ir.Value) -> int:
    return math.prod(side or 1 for side in typical_shape(value))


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

    def time(self, integer: bool) -> float:
        if self.inputs == self.outputs == self.groups > 1:
            quick = self.groups % DEPTHWISE_STEP == 0
            rates = (_QUICK_DEPTHWISE if quick else _SLOW_DEPTHWISE) if integer else _FLOAT_DEPTHWISE
        elif integer:
            # An image's few channels are folded into blocks of pixels.
            quick = self.groups == 1 and (self.inputs % INPUT_STEP == 0 or self.inputs < INPUT_STEP)
            quick &= self.outputs % OUTPUT_STEP == 0 and self.outputs >= FEWEST_OUTPUTS
            rates = _QUICK_DENSE if quick else _SLOW_DENSE
        else:
            rates = _FLOAT_FIRST if self.inputs // self.groups < INPUT_STEP else _FLOAT_DENSE
        inputs = self.inputs // self.groups
        # The float kernel works on blocks of eight channels.
        products = self.outputs * (inputs + -inputs % 8 * (rates is _FLOAT_DENSE)) * self.taps
        return self.places * (products * rates[0] + self.outputs * rates[1] + self.taps * (self.taps > 1) * rates[2])


def node_time(node: ir.Node, integer: bool) -> float:
    results = sum(map(elements, node.outputs))
    if kind(node) in _FREE:
        return 0.0
    if (stem := node.meta.get("unfolded")) and not integer:
        return _PER_NODE + results * (stem.products * _FLOAT_FIRST[0] + _FLOAT_FIRST[1])
    if kind(node) == "Conv" and layers.has_weights(node):
        return _PER_NODE + ConvShape.of(node).time(integer)
    if layers.is_counted(node):
        rates = _QUICK_DENSE if integer else _FLOAT_DENSE
        return _PER_NODE + layers.multiplications(node) * rates[0] + results * rates[1]
    return _PER_NODE + results * _PER_RESULT.get(kind(node), _PER_OTHER_RESULT)[integer]


class Costs:
    def __init__(self, graph: ir.Graph, runtime: Runtime) -> None:
        self._in_float = {node: round(node_time(node, False)) for node in graph}
        self.float_time = max(sum(self._in_float.values()), 1)
        sized = all(None not in (shape_of(node.outputs[0]) or [])[2:] for node in graph if kind(node) == "Conv")
        self.knows_kernels = runtime.is_onnx_runtime and sized and self.float_time >= _SHORTEST
        """If not, no node is kept in float for the sake of speed."""

    def gain(self, node: ir.Node) -> int:
        """What running it in integers saves."""
        if not self.knows_kernels:
            return round(self._in_float[node] * (1 - _USUAL_SHARE))
        return self._in_float[node] - round(node_time(node, True) * _WITH_VNNI)

    def conversion(self, value: ir.Value) -> int:
        return round(_PER_NODE + elements(value) * _PER_CONVERSION if self.knows_kernels else elements(value) / 4)

    def of_unscaling(self, gates: Collection[ir.Node]) -> float:
        """A depthwise Conv before each, as a share of the float model's time."""
        return sum(elements(source(gate)) for gate in gates) * sum(_QUICK_DEPTHWISE[:2]) * 2 / self.float_time

    def share(self, integer: Collection[ir.Node]) -> float:
        """The time with these nodes in integers, over the float model's. It does not depend on their order."""
        converted: set[ir.Value] = set()
        for node in integer:
            converted.update(value for value in float_inputs(node) if not gives_integers(value.producer(), integer))
            if gives_integers(node, integer):
                converted.update(v for v in node.outputs if escapes(v) or any(r not in integer for r in v.consumers()))
        return 1 + (sum(map(self.conversion, converted)) - sum(map(self.gain, integer))) / self.float_time
