"""Ops that only move data, in the forms that both converters read correctly."""

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder, Patch
from stages.lib.graph.nodes import attribute, operands, shape, source


def where(node: ir.Node, build: Builder) -> ir.Value | None:
    """coremltools works out the result's shape without the condition's."""
    condition, chosen, other = operands(node)
    dims = shape(node.outputs[0])
    if list(np.broadcast_shapes(shape(chosen), shape(other))) == dims:
        return None
    return build("Where", condition, chosen, build("Expand", other, dims))


def depth_to_space(node: ir.Node, build: Builder) -> ir.Value | None:
    """Both routes have the order CRD, which is PyTorch's pixel shuffle."""
    if attribute(node, "mode", "DCR") == "CRD":
        return None
    x, block = source(node), attribute(node, "blocksize")
    batch, channels, height, width = shape(x)
    swapped = build.transpose(build.reshape(x, [batch, block**2, channels // block**2, height, width]), [0, 2, 1, 3, 4])
    return build("DepthToSpace", build.reshape(swapped, shape(x)), blocksize=block, mode="CRD")


PATCHES: dict[str, Patch] = {"DepthToSpace": depth_to_space, "Where": where}
