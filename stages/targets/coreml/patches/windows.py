"""Convolutions and pools: padding is made explicit, and uneven padding moves to a separate pad or crop."""

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder, Patch
from stages.lib.graph.decompose.windows import (
    Window,
    cropped_conv_transpose,
    dilated_maximum,
    padded_pool,
    transposed_crops,
    window_pads,
)
from stages.lib.graph.editing import set_attributes


def conv(node: ir.Node, build: Builder) -> None:
    before, after = window_pads(node, Window.of(node).overhang)
    set_attributes(node, auto_pad=None, pads=[*before.tolist(), *after.tolist()])


def conv_transpose(node: ir.Node, build: Builder) -> ir.Value | None:
    before, after = transposed_crops(node)
    if (before == after).all():
        set_attributes(node, auto_pad=None, output_shape=None, output_padding=None, pads=before.tolist() * 2)
        return None
    return cropped_conv_transpose(node, build)


def pool(node: ir.Node, build: Builder) -> ir.Value | None:
    """Leaves only even padding of at most half a window, and no `ceil_mode`, which runtimes read differently."""
    window = Window.of(node)
    if len(node.outputs) > 1:
        return None
    before, declared = window_pads(node, window.overhang)
    needed = np.maximum(window.overhang - before, 0)
    if (window.span != window.kernel).any():
        return dilated_maximum(node, window, before, build) if node.op_type == "MaxPool" else None
    same_size = (window.source + 2 * before - window.kernel) // window.strides + 1 == window.result
    if (same_size & (before <= window.kernel // 2) & (needed <= np.minimum(before, declared))).all():
        set_attributes(node, auto_pad=None, ceil_mode=None, dilations=None, storage_order=None)
        set_attributes(node, pads=before.tolist() * 2)
        return None
    return padded_pool(node, build)


PATCHES: dict[str, Patch] = {"AveragePool": pool, "MaxPool": pool, "Conv": conv, "ConvTranspose": conv_transpose}
