"""The forms of PRelu that Core ML has no op for."""

import onnx_ir as ir

from stages.lib.graph.builder import Builder, Patch
from stages.lib.graph.nodes import constant, operands, shape


def prelu(node: ir.Node, build: Builder) -> ir.Value | None:
    """Core ML's prelu takes an image and one constant slope a channel."""
    x, slope = operands(node)
    content, dims = constant(slope), shape(x)
    if content is not None and content.size == 1:
        return build("LeakyRelu", x, alpha=float(content.item()))
    if content is not None and len(dims) == 4 and shape(slope) in ([dims[1], 1, 1], [1, dims[1], 1, 1]):
        return None
    return build("Add", build("Relu", x), build("Mul", build("Min", x, 0.0), slope))


PATCHES: dict[str, Patch] = {"PRelu": prelu}
