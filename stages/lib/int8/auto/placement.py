"""Which nodes run in integers: the layers, and what lies between two of them and has an integer kernel."""

from collections.abc import Collection

import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.nodes import attribute, float_inputs, is_activation, kind, operand, scalar, sole_reader, source

# These pick or move values, so their results lie on their input's grid.
MOVING = {
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Split", "Slice", "Gather", "Expand", "Tile"),
    *("MaxPool", "Resize", "DepthToSpace", "Pad"),
}
CLIPPING = {"Relu", "Clip"}
COMPUTING = {"Add", "Mul", "Sigmoid", "HardSigmoid", "LeakyRelu", "GlobalAveragePool", "AveragePool", "Concat"}


def place(graph: ir.Graph, excluded: Collection[str]) -> set[ir.Node]:
    integer: set[ir.Node] = set()
    for node in graph:
        if node.name in excluded:
            continue
        fed = any(gives_integers(value.producer(), integer) for value in float_inputs(node))
        if layers.has_weights(node) or (fed and _has_integer_form(node)):
            integer.add(node)
    # What no integer layer reads is left exact, and so decoders and other tails stay float.
    for node in reversed(graph):
        if kind(node) not in layers.LAYER_KINDS and integer.isdisjoint(node.successors()) and not ends_a_conv(node):
            integer.discard(node)
    return integer


def ends_a_conv(node: ir.Node) -> bool:
    """The Conv rounds its result in any case, and does so more finely over the clipped range."""
    return kind(node) in CLIPPING and kind(source(node).producer()) == "Conv" and sole_reader(source(node)) is node


def gives_integers(node: ir.Node | None, integer: Collection[ir.Node]) -> bool:
    """Gemm and MatMul have kernels that give floats, which spares their results a rounding."""
    return node in integer and kind(node) not in ("Gemm", "MatMul")


def _has_integer_form(node: ir.Node) -> bool:
    op, inputs = kind(node), float_inputs(node)
    if not all(is_activation(value) for value in node.outputs) or any(value.shape is None for value in inputs):
        return False
    if op in ("Add", "Mul"):
        return all(is_activation(value) or 0 < abs(scalar(value) or 0) < 1e30 for value in node.inputs)
    if op in ("Concat", "Max"):
        return len(inputs) == len(node.inputs)
    if inputs != [node.inputs[0]]:
        return False
    if op == "Clip":
        return all(bound is None or scalar(bound) is not None for bound in node.inputs[1:])
    if op == "Resize":
        cropped = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return attribute(node, "mode", "nearest") == "nearest" and not cropped
    if op == "Pad":
        return operand(node, 2) is None or scalar(node.inputs[2]) == 0
    if op == "HardSigmoid":
        return bool(attribute(node, "alpha", 0.2) > 0 and attribute(node, "beta", 0.5) != 0)
    if op == "AveragePool":
        return "dilations" not in node.attributes and not attribute(node, "ceil_mode")
    return op in MOVING | CLIPPING | COMPUTING
