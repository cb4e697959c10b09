"""Layers: the nodes that multiply matrices, where a model's arithmetic lies."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from stages.lib.graph.nodes import attribute, constant, dims, is_activation, kind, operand, typical_shape

LAYER_KINDS = ("Conv", "ConvTranspose", "Gemm", "MatMul")

# These multiply matrices too, but the default recipe has no integer form for them.
_RECURRENT = ("LSTM", "GRU", "RNN")
_OTHER_LAYER_KINDS = ("DeformConv", "Einsum", "Attention", *_RECURRENT)


def is_counted(node: ir.Node) -> bool:
    """Whether it is a layer of any kind, ONNX Runtime's own fused operators included."""
    if kind(node):
        return kind(node) in (*LAYER_KINDS, *_OTHER_LAYER_KINDS) and len(node.inputs) > 1
    named = any(word in node.op_type for word in ("Conv", "Gemm", "MatMul", "Attention", "Linear", *_RECURRENT))
    return named or any(array is not None and array.ndim > 1 for array in map(constant, node.inputs))


def layers(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if kind(node) in LAYER_KINDS]


def multiplications(node: ir.Node) -> int:
    """How many multiplications the node does in one run. A size that depends on the data counts as 1."""
    first, second, output = _known(operand(node, 0)), _known(operand(node, 1)), _known(node.outputs[0])
    if "ConvTranspose" in node.op_type:
        return math.prod(first) * math.prod(second[1:])
    if "Conv" in node.op_type:
        return math.prod(output) * math.prod(second[1:])
    if kind(node) in _RECURRENT:
        return math.prod(first[:2]) * (math.prod(second) + math.prod(_known(operand(node, 2))))
    if kind(node) == "Einsum":
        return _einsum_multiplications(node)
    if "Attention" in node.op_type:
        if constant(operand(node, 1)) is not None:
            return math.prod(first[:-1]) * math.prod(second) + 2 * math.prod(output) * [1, *first][-2]
        return (math.prod(first) + math.prod(output)) * [1, *second][-2]
    return math.prod(output) * first[0 if attribute(node, "transA") else -1]


def _einsum_multiplications(node: ir.Node) -> int:
    """The product of the sizes of all its indices."""
    sizes: dict[str, int] = {}
    terms = attribute(node, "equation").replace(" ", "").partition("->")[0].split(",")
    for term, value in zip(terms, node.inputs, strict=False):
        (start, _, end), sides = term.partition("..."), _known(value)
        rest = len(sides) - len(end)
        named = [*zip(start + end, sides[: len(start)] + sides[rest:], strict=False)]
        for index, size in (*named, ("...", math.prod(sides[len(start) : rest]))):
            sizes[index] = max(size, sizes.get(index, 1))
    return math.prod(sizes.values())


def work(nodes: Iterable[ir.Node]) -> int:
    return sum(map(multiplications, nodes))


def _known(value: ir.Value | None) -> list[int]:
    return typical_shape(value) if value is not None and value.shape else [1]


def has_weights(node: ir.Node | None) -> bool:
    """Whether it applies constant weights, and at most a constant bias, to a float activation."""
    if node is None or kind(node) not in ("Conv", "Gemm", "MatMul") or not is_activation(node.inputs[0]):
        return False
    weight, bias = constant(node.inputs[1]), operand(node, 2)
    if weight is None or not weight.size or (bias is not None and constant(bias) is None):
        return False
    if kind(node) == "Conv":
        return True
    plain = (attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0), attribute(node, "transA", 0)) == (1, 1, 0)
    return weight.ndim == 2 and plain and (bias is None or dims(bias) == (weight.shape[output_axis(node)],))


def output_axis(node: ir.Node) -> int:
    """The axis of the weights that counts output channels."""
    return 0 if kind(node) == "Conv" or attribute(node, "transB") else 1


def weights(node: ir.Node) -> np.ndarray:
    """The weights with their output channels first, whatever the operator."""
    array = constant(node.inputs[1])
    assert array is not None
    return array.T if output_axis(node) else array


def bias(node: ir.Node) -> np.ndarray:
    array = constant(operand(node, 2))
    return np.zeros(len(weights(node)), np.float32) if array is None else array


def groups(node: ir.Node) -> int:
    return int(attribute(node, "group", 1))


def is_depthwise(node: ir.Node) -> bool:
    return kind(node) == "Conv" and groups(node) > 1 and weights(node).shape[:2] == (groups(node), 1)


def by_row(factors: np.ndarray, array: np.ndarray) -> np.ndarray:
    """`factors`, shaped to broadcast along the first axis of `array`."""
    return factors.reshape(-1, *[1] * (array.ndim - 1))


def padding(node: ir.Node, sizes: Sequence[int]) -> list[int]:
    """A Conv's `pads` for an input of these spatial sizes, with `auto_pad` worked out."""
    rank, mode = len(sizes), attribute(node, "auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return list(attribute(node, "pads", [0] * 2 * rank))
    strides, dilations = (np.array(attribute(node, name, [1] * rank)) for name in ("strides", "dilations"))
    spans = (np.array(weights(node).shape[2:]) - 1) * dilations + 1
    total = np.maximum((np.array(sizes) - 1) // strides * strides + spans - sizes, 0)
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return [*before.tolist(), *(total - before).tolist()]
