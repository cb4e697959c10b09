"""Rewrites what PyTorch's dynamo exporter writes into the older forms that Hailo's parser is known to read.

The parser fails on a Conv with no `kernel_shape`. The other three forms are those that its users' work-arounds remove.
"""

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder, set_attributes
from stages.lib.graph.nodes import attribute, constant, dims, operand
from stages.lib.rewrite.passes import Rule, each_node


def _state_kernel_shape(node: ir.Node, build: Builder) -> None:
    weights = dims(node.inputs[1])
    if "kernel_shape" in node.attributes or weights is None:
        return
    set_attributes(node, kernel_shape=list(weights[2:]))


def _resize_by_scales(node: ir.Node, build: Builder) -> None:
    before, after = dims(node.inputs[0]), dims(node.outputs[0])
    by_sizes = operand(node, 3) is not None and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    if not (before and after and by_sizes) or attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return
    scales = np.array(after, np.float32) / np.array(before, np.float32)
    if tuple(np.floor(scales * np.array(before, np.float32))) != after:
        return
    node.resize_inputs(3)
    node.replace_input_with(2, build.editor.store(scales, f"{node.name}/scales"))
    set_attributes(node, axes=None, keep_aspect_ratio_policy=None)


def _state_split_sizes(node: ir.Node, build: Builder) -> None:
    parts = [dims(value) for value in node.outputs]
    if operand(node, 1) is not None or None in parts:
        return
    sizes = np.array([part[attribute(node, "axis", 0)] for part in parts if part], np.int64)
    node.resize_inputs(2)
    node.replace_input_with(1, build.editor.store(sizes, f"{node.name}/sizes"))
    set_attributes(node, num_outputs=None)


def _drop_allowzero(node: ir.Node, build: Builder) -> None:
    """The attribute only matters where the new shape holds a 0."""
    allowzero, shape = attribute(node, "allowzero"), constant(node.inputs[1])
    if allowzero is None or (allowzero and (shape is None or not shape.all())):
        return
    set_attributes(node, allowzero=None)


_RULES: dict[str, Rule] = {
    "Conv": _state_kernel_shape,
    "ConvTranspose": _state_kernel_shape,
    "Reshape": _drop_allowzero,
    "Resize": _resize_by_scales,
    "Split": _state_split_sizes,
}


@each_node(*_RULES)
def use_older_forms(node: ir.Node, build: Builder) -> None:
    _RULES[node.op_type](node, build)
