"""The pools and transposed convolutions that LiteRT's own operators cannot express."""

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Builder, Patch
from stages.lib.graph.decompose import windows
from stages.lib.graph.decompose.windows import Window
from stages.lib.graph.editing import set_attributes
from stages.lib.graph.nodes import attribute, constant
from stages.targets.litert.lowering.layers import padding_mode, transposed_padding_mode


def pool(node: ir.Node, build: Builder) -> ir.Value | None:
    """LiteRT's average leaves the padding out of its count."""
    window, is_maximum = Window.of(node), node.op_type == "MaxPool"
    if (window.span != window.kernel).any():
        before, _ = windows.window_pads(node, window.overhang)
        return windows.dilated_maximum(node, window, before, build) if is_maximum and len(node.outputs) == 1 else None
    mode = padding_mode(node)
    if is_maximum or mode == "VALID" or (mode == "SAME" and not attribute(node, "count_include_pad", 0)):
        return None
    return windows.padded_pool(node, build)


def conv_transpose(node: ir.Node, build: Builder) -> ir.Value | None:
    """Groups and dilation are written into the weights, as zeros."""
    if (weights := constant(node.inputs[1])) is None:
        return None
    window, groups = Window.of(node), layers.groups(node)
    if groups > 1 or (window.span != window.kernel).any():
        inputs, outputs = len(weights) // groups, weights.shape[1]
        dense = np.zeros((len(weights), outputs * groups, *window.span), weights.dtype)
        taps = [slice(None, None, step) for step in attribute(node, "dilations", [1] * len(window.span))]
        for group in range(groups):
            rows, columns = slice(group * inputs, (group + 1) * inputs), slice(group * outputs, (group + 1) * outputs)
            dense[(rows, columns, *taps)] = weights[rows]
        node.replace_input_with(1, build.constant(dense))
        set_attributes(node, group=None, dilations=None, kernel_shape=None)
    return None if transposed_padding_mode(node) else windows.cropped_conv_transpose(node, build)


PATCHES: dict[str, Patch] = {"AveragePool": pool, "MaxPool": pool, "ConvTranspose": conv_transpose}
