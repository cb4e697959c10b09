"""The pools, transposed convolutions and resizes that LiteRT's own operators cannot express as they stand."""

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Builder, set_attributes
from stages.lib.graph.nodes import attribute, constant, dtype, has_constants, shape, source
from stages.lib.rewrite import windows
from stages.lib.rewrite.passes import Rule
from stages.lib.rewrite.sampling import SAME_WEIGHT, apply_maps, axis_maps
from stages.lib.rewrite.windows import Window
from stages.targets.litert.lowering.layers import padding_mode, transposed_padding_mode
from stages.targets.litert.lowering.views import RESIZE

_SAMPLINGS: tuple[dict[str, bool], ...] = ({}, {"halfPixelCenters": True}, {"alignCorners": True})


def pool(node: ir.Node, build: Builder) -> ir.Value | list[ir.Value] | None:
    """LiteRT's average leaves the padding out of its count."""
    if len(node.outputs) > 1:
        return windows.maximum_with_indices(node, build)
    window, is_maximum = Window.of(node), node.op_type == "MaxPool"
    if (window.span != window.kernel).any():
        before, _ = windows.window_pads(node, window.overhang)
        return windows.dilated_maximum(node, window, before, build) if is_maximum else None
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


def resize(node: ir.Node, build: Builder) -> ir.Value | None:
    """LiteRT's own operator where that samples at the same points, and otherwise a gather or a matrix product."""
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize" or not has_constants(node):
        return None
    x, maps = source(node), axis_maps(node)
    orders = [axes for axes in ((0, 2, 3, 1), (0, 1, 2, 3)) if set(maps) <= set(axes[1:3])]
    if maps and orders and len(shape(x)) == 4 and dtype(x).kind == "f":
        for code, weights_of in (("RESIZE_NEAREST_NEIGHBOR", _nearest), ("RESIZE_BILINEAR", _linear)):
            for options in _SAMPLINGS:
                pairs = ((wanted, weights_of(len(wanted), wanted.shape[1], options)) for wanted in maps.values())
                if all(np.allclose(wanted, given, rtol=0, atol=SAME_WEIGHT) for wanted, given in pairs):
                    RESIZE.set(node, (code, orders[0], {"alignCorners": False, **options}))
                    return None
    return apply_maps(maps, x, build)


def _scale(result: int, length: int, options: dict[str, bool]) -> np.float32:
    corners = "alignCorners" in options and result > 1
    return np.float32(length - corners) / np.float32(result - corners)


def _nearest(result: int, length: int, options: dict[str, bool]) -> np.ndarray:
    """In float32, as LiteRT's kernel works it out."""
    points = (np.arange(result, dtype=np.float32) + ("halfPixelCenters" in options) / 2) * _scale(
        result, length, options
    )
    picked = np.floor(points + ("alignCorners" in options) / 2).astype(int)
    return np.eye(length)[np.minimum(picked, length - 1)]


def _linear(result: int, length: int, options: dict[str, bool]) -> np.ndarray:
    offset = ("halfPixelCenters" in options) / 2
    points = (np.arange(result) + offset) * _scale(result, length, options) - offset
    return np.maximum(1 - np.abs(np.clip(points, 0, length - 1)[:, None] - np.arange(length)), 0)


RULES: dict[str, Rule] = {"AveragePool": pool, "MaxPool": pool, "ConvTranspose": conv_transpose, "Resize": resize}
