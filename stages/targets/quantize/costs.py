"""The times of ONNX Runtime's integer kernels, in nanoseconds, fitted to its profiles on one x86 core with AVX2."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Note
from stages.lib.graph.nodes import elements, kind, shape, shape_of
from stages.lib.int8.costs import FLOAT_FIRST, FREE, PER_NODE, ConvShape, Costs
from stages.lib.rewrite.stems import StemFold

# The quick Conv kernel takes input channels by fours, and 16 or more outputs by eights. The depthwise one takes 16s.
INPUT_STEP, OUTPUT_STEP, FEWEST_OUTPUTS, DEPTHWISE_STEP = 4, 8, 16, 16

_QUICK_DENSE, _QUICK_DEPTHWISE = (0.01, 0.25, 2.0), (0.075, 0.1, 1.5)
_SLOW_DENSE, _SLOW_DEPTHWISE = (0.022, 1.5, 5.0), (0.13, 0.1, 1.5)
_PER_RESULT, _PER_OTHER_RESULT = {"Sigmoid": 0.33, "Mul": 0.3, "Transpose": 0.1, "MaxPool": 0.6}, 0.18
# For each value, with the change of layout that goes with it.
_PER_CONVERSION = 0.9
# A close call goes to integers, which are smaller, and quicker on CPUs with VNNI.
_WITH_VNNI = 0.9
# Under this, a model's time is mostly the runtime's own, and these figures cannot tell which nodes gain.
_SHORTEST = 300_000


@dataclass(frozen=True)
class Folded:
    """What a folded first Conv was. It runs as that again if it stays float."""

    fold: StemFold
    image: ir.Value
    attributes: dict[str, Any]


FOLDED = Note[Folded]("folded")


def integer_conv_time(conv: ConvShape) -> float:
    if conv.is_depthwise:
        return conv.time(_QUICK_DEPTHWISE if conv.groups % DEPTHWISE_STEP == 0 else _SLOW_DEPTHWISE)
    # An image's few channels are folded into blocks of pixels.
    quick = conv.groups == 1 and (conv.inputs % INPUT_STEP == 0 or conv.inputs < INPUT_STEP)
    quick &= conv.outputs % OUTPUT_STEP == 0 and conv.outputs >= FEWEST_OUTPUTS
    return conv.time(_QUICK_DENSE if quick else _SLOW_DENSE)


def integer_time(node: ir.Node) -> float:
    results = sum(map(elements, node.outputs))
    if kind(node) in FREE:
        return 0.0
    if kind(node) == "Conv" and layers.has_weights(node):
        return PER_NODE + integer_conv_time(ConvShape.of(node))
    if layers.is_counted(node):
        return PER_NODE + layers.multiplications(node) * _QUICK_DENSE[0] + results * _QUICK_DENSE[1]
    return PER_NODE + results * _PER_RESULT.get(kind(node), _PER_OTHER_RESULT)


class OnnxRuntimeCosts(Costs):
    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph)
        sized = all(None not in (shape_of(node.outputs[0]) or [])[2:] for node in graph if kind(node) == "Conv")
        self.knows_kernels = sized and self.float_time >= _SHORTEST

    def time_in_float(self, node: ir.Node) -> float:
        if (stem := FOLDED.of(node)) is None:
            return super().time_in_float(node)
        products = shape(stem.image)[1] * int(stem.fold.kernel.prod())
        return PER_NODE + elements(node.outputs[0]) * (products * FLOAT_FIRST[0] + FLOAT_FIRST[1])

    def gain(self, node: ir.Node) -> int:
        if not self.knows_kernels:
            return super().gain(node)
        return self._in_float[node] - round(integer_time(node) * _WITH_VNNI)

    def conversion(self, value: ir.Value) -> int:
        return round(PER_NODE + elements(value) * _PER_CONVERSION) if self.knows_kernels else super().conversion(value)
